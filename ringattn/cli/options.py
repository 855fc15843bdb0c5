"""Turns the option classes into flags, and reads the same options from a YAML file."""

import inspect
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from ringattn.cli.config_file import JSON, apply_config, is_null, read_config
from ringattn.config.engine import EngineOptions
from ringattn.config.options import Options, without_repeats
from ringattn.errors import InputError

log = logging.getLogger(__name__)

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
        help="YAML file of these options; a flag wins.", is_eager=True, callback=apply_config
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
    metavar = JSON if kind is dict else "|".join(setting.metadata.get("choices", ())) or None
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
    """A flag's comma-separated numbers."""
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
        options = EngineOptions.of(asdict(engine) | values)
    else:
        label, options = changes, configured(engine, Path(changes))
    if options.ranks != engine.ranks:
        raise InputError(f"--{flag} cannot change ranks. Give --ranks for the whole run.")
    return label, options


def configured(engine: EngineOptions, path: Path) -> EngineOptions:
    """`engine` with the options of a file, read as --config reads them. A null there unsets one."""
    unset = {name: None for name, node in read_config(path).items() if is_null(node)}
    defaults = EngineOptions.of(asdict(engine) | unset)

    def collect(options: EngineOptions = defaults) -> EngineOptions:
        return options

    app = typer.Typer(add_completion=False)
    app.command()(expand_options(collect))
    return app([f"--config={path}"], standalone_mode=False)


class Command(TyperCommand):
    """Refuses a repeated flag whose input would be dropped. A setting may be overridden, as scripts do."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        _, _, given = self.make_parser(context).parse_args(list(arguments))
        settings = {
            each.name for kind in Options.__subclasses__() for each in fields(kind) if _is_setting(each)
        }
        for flag, count in Counter[Any](given).items():
            if count > 1 and not flag.multiple:
                if flag.name not in settings and not flag.is_flag:
                    raise InputError(f"{flag.opts[0]} is given twice. Give it once.")
                log.warning("%s is given twice, and the last counts.", flag.opts[0])
        return super().parse_args(context, arguments)


def _is_setting(field: Field) -> bool:
    """A number, a size or a choice, rather than text."""
    return "choices" in field.metadata or not {int, float}.isdisjoint(get_args(field.type) or [field.type])
