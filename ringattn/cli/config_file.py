"""--config: a YAML file whose values mean what the same flags mean.

YAML's own types would make 0100 an octal number, 12:30 one of base 60 and No a boolean. So a value reaches
its flag as the text that was written.
"""

import json
import re
from pathlib import Path
from typing import Any

import typer
import yaml

from ringattn.cli.files import read_text
from ringattn.config.options import without_repeats
from ringattn.errors import InputError, unknown

# What --help shows for the flags whose value may be written as a mapping, or as a list.
JSON, JSON_OR_FILE, NUMBERS = "JSON", "JSON|FILE", "N,N,..."

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def apply_config(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    flags = {flag.name: flag for flag in context.command.params if flag.name != "config"}
    flags |= {flag.opts[0].lstrip("-").replace("-", "_"): flag for flag in flags.values()}  # as --json
    context.default_map = {}
    for name, node in read_config(path).items():
        if name not in flags:
            raise unknown(f"option in {path}:", name, map(str, flags))
        if is_null(node):
            continue
        flag = flags[name]
        nodes = node.value if flag.multiple and isinstance(node, yaml.SequenceNode) else [node]
        try:
            texts = [_text(each, flag, path) for each in nodes]
        except (RecursionError, ValueError) as error:
            raise InputError(f"Cannot read {name} in {path}: {error}") from None
        context.default_map[str(flag.name)] = texts if flag.multiple else texts[0]


def read_config(path: Path) -> dict[str, yaml.Node]:
    """The file's options, under their Python names."""
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None or is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of `option: value`.")
    return {key.replace("-", "_"): node for key, node in _entries(root, path).items()}


def is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _entries(mapping: yaml.Node, path: Path) -> dict[str, yaml.Node]:
    return without_repeats([(str(key.value), node) for key, node in mapping.value], path)


def _text(node: yaml.Node, flag: Any, path: Path) -> str:
    if node.tag.startswith("!"):
        raise InputError("put a text that begins with ! between quotes.")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.MappingNode) and flag.metavar in (JSON, JSON_OR_FILE):
        return json.dumps(_as_json(node, path))
    if isinstance(node, yaml.SequenceNode) and flag.metavar == NUMBERS:
        return ",".join(_text(item, flag, path) for item in node.value)
    raise InputError("it takes one value. Put a text that has brackets or a colon between quotes.")


def _as_json(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: _as_json(item, path) for key, item in _entries(node, path).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item, path) for item in node.value]
    if is_null(node):
        return None
    text = node.value
    if isinstance(node, yaml.ScalarNode) and node.style:  # it has quotes
        return text
    if _NUMBER.fullmatch(text):
        return float(text) if set(text) & set(".eE") else int(text)
    return _SWITCHES.get(text.lower(), text)
