"""From a body's bytes to its checked fields. The parser holds the GIL, so its work is bounded beforehand."""

import json
from typing import Any

from pydantic import BaseModel, ValidationError

from ringattn.server.errors import ApiError

_MOST_VALUES = 250_000  # strings, lists and objects
_MOST_DIGITS = 400  # of a number, whose cost grows with their square
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)

NOT_JSON = "The body must be a JSON object, sent with Content-Type: application/json."


def parse[B: BaseModel](data: bytes, kind: type[B], most_tokens: int) -> B:
    _check_size(data, most_tokens)
    try:
        fields = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, NOT_JSON, "invalid_json")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explained(error.errors(include_input=False, include_url=False)) from None


def _check_size(data: bytes, most_tokens: int) -> None:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * _MOST_VALUES + 2)
    structure = b" ".join(pieces[::2])  # all that is outside of strings
    if len(pieces) // 2 + structure.count(b"[") + structure.count(b"{") > _MOST_VALUES:
        raise ApiError(413, f"A body may have at most {_MOST_VALUES:,} strings, lists and objects.")
    if structure.count(b",") > most_tokens + _MOST_VALUES:
        raise ApiError(413, f"A body may have at most {most_tokens:,} numbers.")
    if b"0" * (_MOST_DIGITS + 1) in structure.translate(_DIGITS_AS_ZEROS):
        raise ApiError(400, f"A number may have at most {_MOST_DIGITS} digits.")


def _explained(errors: list[Any]) -> ApiError:
    """One of pydantic's errors: of a union's branches, the one that got furthest. It quotes no value."""
    error = max(errors, key=lambda error: (len(error["loc"]), not error["type"].endswith("_type")))
    steps = [f"{step:.100}" for step in map(str, error["loc"]) if step.isdigit() or step.isidentifier()]
    if error["type"] == "missing":
        code = "missing_required_parameter"
    else:
        code = "invalid_type" if error["type"].endswith("_type") else "invalid_value"
    return ApiError(400, f"{'.'.join(steps)}: {error['msg']}.", code, steps[0] if steps else None)
