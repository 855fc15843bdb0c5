"""Which RoPE values are in effect, where each came from, and how long a context they are valid for."""

import json
import math
from dataclasses import dataclass
from typing import Any

from ringattn.errors import ContextLengthError, InputError, unknown

ORIGINAL = "original_max_position_embeddings"
_SHARED = {"rope_type", "rope_theta", "partial_rotary_factor", ORIGINAL}
# Keys of published configs that transformers ignores too.
_FOREIGN_KEYS = {"attn_factor", "extrapolation_factor", "short_mscale", "long_mscale"}
_YARN_KEYS = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
# For each type: the keys that it needs, and those that it may have.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "dynamic": ({"factor"}, set()),
    "yarn": ({"factor"}, _YARN_KEYS),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, set()),
    "longrope": ({"short_factor", "long_factor"}, {"factor", "attention_factor"}),
    "proportional": (set(), {"factor"}),
}


@dataclass(frozen=True)
class RopeConfig:
    values: dict[str, Any]
    sources: dict[str, str]  # "checkpoint", "override" or "default", by key
    head_dim: int
    max_position_embeddings: int
    trained_length: int  # before any scaling
    valid_length: int
    limit_note: str  # why the valid length is shorter than the config suggests, if it is
    warnings: list[str]

    @property
    def type(self) -> str:
        return self.values["rope_type"]

    @property
    def rotary_dim(self) -> int:
        if self.type == "proportional":
            return self.head_dim
        return int(self.head_dim * self.values["partial_rotary_factor"])

    def describe(self) -> str:
        return ", ".join(f"{key}={brief(value)}" for key, value in self.values.items())

    def refusal(self, subject: str, length: int, limit: int) -> ContextLengthError:
        """For a length past the valid one. `limit` is the one in effect, which may be lower."""
        factor = math.ceil(length / self.trained_length)
        extension = json.dumps({"rope_type": "yarn", "factor": float(factor), ORIGINAL: self.trained_length})
        advice = (
            f"It is valid up to {self.valid_length:,}. {self.limit_note}Extend it with --rope-parameters "
            f"'{extension}', or pass --allow-extrapolation to run it unreliably as it is."
        )
        return ContextLengthError.of(subject, length, limit, advice)


def brief(value: Any) -> str:
    return f"[{len(value)} values]" if isinstance(value, list) else str(value)


def resolve_rope(config: dict[str, Any], head_dim: int, override: dict[str, Any] | None) -> RopeConfig:
    """Merge `override` into what a config.json says, in any of its spellings."""
    longest = config["max_position_embeddings"]
    warnings: list[str] = []
    stored = _read_checkpoint(config, warnings)
    given = _with_one_type_key(override or {}, "--rope-parameters")
    new_type = given.get("rope_type", stored.get("rope_type")) != stored.get("rope_type")
    kept = {key: value for key, value in stored.items() if key in _SHARED or not new_type}

    dual_chunk = config.get("dual_chunk_attention_config") or {}
    native = dual_chunk.get(ORIGINAL, longest)
    values = _complete(kept | given, longest, native)
    sources = {
        key: "override" if key in given else "checkpoint" if key in kept else "default" for key in values
    }
    if values["rope_type"] == "yarn" and bool(values.get("mscale")) != bool(values.get("mscale_all_dim")):
        warnings.append("mscale and mscale_all_dim take effect only together; the one given has none.")

    if values["rope_type"] == "dynamic":
        warnings.append(f"dynamic scaling cannot reuse the KV of prompts past {longest:,} tokens; yarn can.")

    trained = values.get(ORIGINAL, native)
    scaled = int(values.get("factor", 1) * trained)
    if given and (new_type or values != _complete(stored, longest, native)):
        valid = scaled
    elif values["rope_type"] == "yarn":
        valid = max(native, scaled)
    elif values["rope_type"] == "dynamic":
        valid = int(values["factor"] * native)
    else:
        valid = native
    note = "Its longer window needs dual chunk attention, which ringattn does not implement. "
    rope = RopeConfig(
        values, sources, head_dim, longest, trained, valid, note if dual_chunk else "", warnings
    )
    _check_dimensions(rope)
    return rope


def _read_checkpoint(config: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    # Early Phi-3 configs call LongRoPE by other names.
    aliases = {"su": "longrope", "yarn": "longrope"} if config["model_type"] == "phi3" else {}
    old, new = (
        _with_one_type_key(config.get(name) or {}, name, aliases)
        for name in ("rope_scaling", "rope_parameters")
    )
    for key in sorted(old.keys() & new.keys()):
        if old[key] != new[key]:
            raise InputError(
                f"config.json sets {key} to {old[key]!r} in rope_scaling but to {new[key]!r} in "
                "rope_parameters. Keep one of the two."
            )
    stored = {"rope_type": "default"} | old | new
    for key in ("rope_theta", "partial_rotary_factor", ORIGINAL):
        if config.get(key) is None:
            continue
        inner = stored.get(key, config[key])
        stored[key] = config[key] if key == ORIGINAL else inner  # the precedence of transformers
        if inner != config[key]:
            warnings.append(
                f"config.json gives {key} as both {config[key]} and {inner}; using {stored[key]}."
            )
    unused = _unused_keys(stored, config["model_type"])
    if unused:
        warnings.append(f"config.json sets {', '.join(unused)}, which this model's RoPE does not read.")
    return {key: value for key, value in stored.items() if key not in unused}


def _unused_keys(stored: dict[str, Any], family: str) -> list[str]:
    """Keys that are no misspellings, but that have no effect in transformers either."""
    kind = stored["rope_type"]
    keys_of = {name: required | optional for name, (required, optional) in _KEYS.items()}
    unused = _FOREIGN_KEYS.union(*keys_of.values()) - keys_of.get(kind, set())
    if kind == "default" and stored.get("factor") not in (None, 1):
        unused.remove("factor")  # its type was forgotten, which is an error
    if kind == "default" and family != "phi3" and stored.get("partial_rotary_factor") != 1:
        unused.add("partial_rotary_factor")
    return sorted(unused & stored.keys())


def _with_one_type_key(raw: Any, origin: str, aliases: dict[str, str] | None = None) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise InputError(f"{origin} must be a JSON object, not {raw!r}.")
    values = {key: value for key, value in raw.items() if key != "finetuned"}
    names = [str(values.pop(key)) for key in ("rope_type", "type") if key in values]
    kinds = {(aliases or {}).get(name, name) for name in names}
    if len(kinds) > 1:
        raise InputError(f"{origin} has rope_type {names[0]!r} but type {names[1]!r}. Keep one of the two.")
    return {"rope_type": kinds.pop()} | values if kinds else values


def _complete(stated: dict[str, Any], longest: int, native: int) -> dict[str, Any]:
    """`stated` with its defaults filled in, after checking every key and value."""
    kind = stated["rope_type"]
    if kind not in _KEYS:
        raise unknown("rope_type", kind, _KEYS)
    required, optional = _KEYS[kind]
    for key, value in stated.items():
        if key == "factor" and kind == "default":
            raise InputError('The RoPE values have a factor but no rope_type that uses it, such as "yarn".')
        if key not in _SHARED | required | optional:
            raise unknown(f"key for {kind} RoPE:", key, _SHARED | required | optional)
        _check_value(key, value)

    defaults: dict[str, Any] = {"rope_type": kind, "rope_theta": 10000.0, "partial_rotary_factor": 1.0}
    if kind in ("yarn", "llama3", "longrope"):
        defaults[ORIGINAL] = native
    if kind == "longrope" or (kind == "yarn" and "factor" in stated):  # a null factor is the lengths' ratio
        defaults["factor"] = max(1.0, longest / (stated.get(ORIGINAL) or native))
    if kind == "yarn":
        defaults |= {"beta_fast": 32, "beta_slow": 1, "truncate": "truncate" not in stated}
    values = defaults | {key: value for key, value in stated.items() if value}  # null and 0 mean unset

    if missing := sorted(required - values.keys()):
        raise InputError(f"{kind} RoPE needs {', '.join(missing)}.")
    for low, high in (("beta_slow", "beta_fast"), ("low_freq_factor", "high_freq_factor")):
        if low in values and values[low] >= values[high]:
            raise InputError(f"RoPE's {high} ({values[high]}) must be above its {low} ({values[low]}).")
    return values


def _check_value(key: str, value: Any) -> None:
    def number(item: Any) -> bool:
        return type(item) in (int, float) and math.isfinite(item)

    if value is None or key == "rope_type":
        return
    if key == "truncate":
        fine, wanted = isinstance(value, bool), "true or false"
    elif key in ("short_factor", "long_factor"):
        fine = isinstance(value, list) and all(number(item) and item > 0 for item in value)
        wanted = "a list of positive numbers"
    elif key == "factor":
        fine, wanted = number(value) and value >= 1, "a number of at least 1"
    elif key == "partial_rotary_factor":
        fine, wanted = number(value) and 0 < value <= 1, "a number above 0 and at most 1"
    elif key == ORIGINAL:
        fine, wanted = type(value) is int and value > 1, "a whole number above 1"
    elif key == "rope_theta":
        fine, wanted = number(value) and value > 1, "a number above 1"
    else:
        zero_is_unset = key.startswith(("beta", "mscale"))
        fine, wanted = number(value) and (value > 0 or (value == 0 and zero_is_unset)), "a positive number"
    if not fine:
        raise InputError(f"RoPE's {key} must be {wanted}, not {value!r}.")


def _check_dimensions(rope: RopeConfig) -> None:
    if rope.rotary_dim % 2 or rope.rotary_dim < 4:
        raise InputError(
            f"head_dim and partial_rotary_factor leave {rope.rotary_dim} channels to rotate; "
            "RoPE needs an even number of at least 4."
        )
    for key in ("short_factor", "long_factor"):
        if key in rope.values and len(rope.values[key]) != rope.rotary_dim // 2:
            raise InputError(
                f"RoPE's {key} needs {rope.rotary_dim // 2} values, not {len(rope.values[key])}."
            )
