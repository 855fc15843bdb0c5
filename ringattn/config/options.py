"""How an option is declared and checked, once for Python, the command line and config files."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, get_args

from ringattn.errors import InputError, unknown


def option(default: Any, help: str, **rules: Any) -> Any:
    """A field with its help text. `rules` may hold `choices`, `least`, `above` and `most`."""
    return field(default=default, metadata={"help": help, **rules})


def parse_size(size: int | str) -> int:
    """Bytes in `4096`, `"512MiB"` or `"80GB"`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(size), re.IGNORECASE)
    if not match:
        raise InputError(f"{size!r} is not a size. Write it like 512MiB or 40GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper()))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def without_repeats(pairs: list[tuple[Any, Any]], origin: object) -> dict[Any, Any]:
    """A mapping from a file. Parsers would let the last of two equal keys win."""
    for key, count in Counter(str(key).replace("-", "_") for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{origin} sets {key} twice.")
    return dict(pairs)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its type and its rules."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(
                setting.name,
                getattr(self, setting.name),
                get_args(setting.type) or (setting.type,),
                setting.metadata,
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        names = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown("option", name, names)
        return cls(**values)


def _check(name: str, value: Any, types: tuple[Any, ...], rules: Mapping[str, Any]) -> None:
    accepted = (*types, int) if float in types else types
    if not isinstance(value, accepted) or (isinstance(value, bool) and bool not in types):
        raise InputError(f"{name} must be of type {types[0].__name__}, not {value!r}.")
    if value is None:
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}.")
    for item in value if isinstance(value, list) else [value]:
        if "choices" in rules and item not in rules["choices"]:
            raise unknown(name, item, rules["choices"])
    if "least" in rules and value < rules["least"]:
        raise InputError(f"{name} must be at least {rules['least']}, not {value}.")
    if "above" in rules and value <= rules["above"]:
        raise InputError(f"{name} must be above {rules['above']}, not {value}.")
    if "most" in rules and value > rules["most"]:
        raise InputError(f"{name} must be at most {rules['most']}, not {value}.")
