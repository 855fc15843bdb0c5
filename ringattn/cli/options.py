"""Turns the option classes into flags, and reads the same options from a YAML file."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
import yaml

from ringattn.cli.files import read_text
from ringattn.config.engine import EngineOptions
from ringattn.config.options import Options, without_repeats
from ringattn.errors import InputError, unknown

Encoding = Annotated[
    str | None, typer.Option(help="Encoding of the files. Default: UTF-8, or what a byte order mark says.")
]
System = Annotated[str | None, typer.Option(help="The chat's system message.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
Output = Annotated[
    Path | None, typer.Option(help="A new folder for the JSON and the plot. Default: one under results/.")
]


def expand_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """`command` with a flag for each field of each parameter that is an `Options`, and with --config.

    Where such a parameter has a default, its values become the flags' defaults.
    """
    parameters = inspect.signature(command).parameters.values()
    groups = [p for p in parameters if inspect.isclass(p.annotation) and issubclass(p.annotation, Options)]
    flags = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p not in groups]
    flags += [_flag(setting, group.default) for group in groups[::-1] for setting in fields(group.annotation)]
    config = typer.Option(
        help="YAML file of these options; a flag wins.", is_eager=True, callback=_apply_config
    )
    flags.append(_parameter("config", Annotated[Path | None, config], None))

    def run(config: Path | None, **values: Any) -> Any:
        for group in groups:
            given = {
                setting.name: _parse(setting, values.pop(setting.name))
                for setting in fields(group.annotation)
            }
            values[group.name] = group.annotation(**given)
        return command(**values)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _flag(setting: Field, defaults: Any) -> inspect.Parameter:
    kind = (get_args(setting.type) or (setting.type,))[0]
    metavar = "JSON" if kind is dict else "|".join(setting.metadata.get("choices", ())) or None
    names = [f"--{setting.name.replace('_', '-')}"] if setting.default is False else []
    option = typer.Option(*names, help=setting.metadata["help"], metavar=metavar)
    default = getattr(
        defaults, setting.name, inspect.Parameter.empty if setting.default is MISSING else setting.default
    )
    default = json.dumps(default) if isinstance(default, dict) else default
    parsed_as: Any = {dict: str, Sequence: list[str]}.get(kind, kind)
    return _parameter(setting.name, Annotated[parsed_as, option], default)


def _parse(setting: Field, value: Any) -> Any:
    return parse_json(value, setting.name) if dict in get_args(setting.type) and value is not None else value


def parse_numbers(text: str, name: str, kind: type = int, least: float = 1, most: float = 2**24) -> list[Any]:
    """A flag's comma-separated numbers. A config file's list arrives in brackets."""
    try:
        numbers = [kind(item) for item in text.strip("[]").split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(least <= number <= most for number in numbers):
        raise InputError(
            f"--{name} takes numbers from {least:,} to {most:,} with commas between, not {text!r}."
        )
    return list(dict.fromkeys(numbers))


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: without_repeats(pairs, name))
    except json.JSONDecodeError as error:
        raise InputError(f"--{name.replace('_', '-')} is not valid JSON ({error}): {text}") from None


def changed(engine: EngineOptions, changes: str, flag: str) -> tuple[str, EngineOptions]:
    """A short label for `changes`, which are JSON or a YAML file, and `engine` with them."""
    if changes.lstrip().startswith("{"):
        values = {key.replace("-", "_"): value for key, value in parse_json(changes, flag).items()}
        bare = re.sub('["{}]', "", json.dumps(values))
        label = re.sub("rope_parameters: |rope_type: |: true", "", bare) or "as given"
    else:
        label, values = changes, read_config(Path(changes))
    if values.get("ranks", engine.ranks) != engine.ranks:
        raise InputError(f"--{flag} cannot change ranks. Give --ranks for the whole run.")
    return label, EngineOptions.of(asdict(engine) | values)


def read_config(path: Path) -> dict[str, Any]:
    """The file's options, under their Python names."""

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            return without_repeats(self.construct_pairs(node, deep=True), path)

    # PyYAML follows YAML 1.1, in which 1e6 is a string.
    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^\d+\.?\d*[eE][-+]?\d+$"), "0123456789"
    )
    try:
        values = yaml.load(read_text(path), Loader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of `option: value`.")
    return {str(key).replace("-", "_"): value for key, value in values.items()}


def _apply_config(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    known = {parameter.name: parameter for parameter in context.command.params if parameter.name != "config"}
    context.default_map = {}
    for key, value in read_config(path).items():
        if key not in known:
            raise unknown(f"option in {path}:", key, map(str, known))
        if value is not None:  # as text, so that it is checked exactly as the flag would be
            items = value if isinstance(value, list) and known[key].multiple else [value]
            texts = [item if isinstance(item, str) else json.dumps(item, default=str) for item in items]
            context.default_map[key] = texts if known[key].multiple else texts[0]
