"""A user's own prompts, from JSON Lines."""

import json
from pathlib import Path
from typing import Any

from ringattn.cli.files import read_document
from ringattn.config.options import without_repeats
from ringattn.errors import InputError, unknown
from ringattn.tokenizer.chat_template import Message, plain_messages
from ringattn.tools.evals.cases import Case

_KEYS = ("prompt", "messages", "file", "expected", "id")


def read_cases(path: str, encoding: str | None) -> list[Case]:
    cases = []
    for number, line in enumerate(read_document(path, encoding).split("\n"), 1):
        try:
            if line.strip():
                fields = json.loads(line, object_pairs_hook=lambda pairs: without_repeats(pairs, "it"))
                cases.append(Case(path, number, *_checked(fields, number, Path(path).parent, encoding)))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not one JSON object ({error.msg}).") from None
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return cases


def _checked(
    fields: Any, number: int, folder: Path, encoding: str | None
) -> tuple[str, str | list[Message], list[str]]:
    if not isinstance(fields, dict):
        raise InputError('not an object like {"prompt": "...", "expected": "..."}.')
    for key in fields.keys() - _KEYS:
        raise unknown("key", key, _KEYS)
    prompt, messages, file, expected, name = (fields.get(key) for key in _KEYS)
    expected = [] if expected is None else expected if isinstance(expected, list) else [expected]
    if not all(type(item) in (str, int, float) and str(item).strip() for item in expected):
        raise InputError("expected must be a text or a number, or a list of them.")
    if messages is not None and prompt is None and file is None:
        prompt = plain_messages(messages)
    elif (
        messages is not None or not isinstance(prompt, str) or not prompt or not isinstance(file, str | None)
    ):
        raise InputError("it needs either messages, or a prompt text with an optional file name.")
    elif file:
        prompt = f"{read_document(str(folder / file), encoding)}\n\n{prompt}"
    return str(number if name is None else name), prompt, list(map(str, expected))
