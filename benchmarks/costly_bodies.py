"""For each route and field, the input that costs the service most. They suit a window of 1,048,576 tokens."""

import json
from typing import NamedTuple

WINDOW = 2**20
_SIZE = 31 * 10**6  # just within max_body_size
_COMPLETE, _CHAT, _DOCUMENTS = "/v1/completions", "/v1/chat/completions", "/v1/documents"


class Costly(NamedTuple):
    path: str
    body: bytes
    status: int
    named: str  # in the reply


def _filled(unit, size=_SIZE):
    return unit * (size // len(unit.encode()))


def _post(path, status, named, **fields):
    body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    return Costly(path, body, status, named)


def _listing(item, status, named, size=_SIZE):
    """A prompt that is a list of this JSON."""
    return Costly(_COMPLETE, f'{{"prompt":[{_filled(item + ",", size)}{item}]}}'.encode(), status, named)


def _user(content):
    return [{"role": "user", "content": content}]


_TOO_LONG = "context_length_exceeded"
# Each is made when it is needed, since together they take a gigabyte.
COSTLY = {
    "digits to count": lambda: _post("/tokenize", 400, "at most 4,194,304", prompt=_filled("1 2 3 4 ")),
    "most tokens to count": lambda: _post("/tokenize", 200, '"count"', prompt=_filled("1 2 3 4 ", 4 * 10**6)),
    "digits as a prompt": lambda: _post(_COMPLETE, 400, _TOO_LONG, prompt=_filled("1 2 3 4 ")),
    "one word as a document": lambda: _post(_DOCUMENTS, 400, _TOO_LONG, text=_filled("x") + "🙂"),
    "emoji in a chat": lambda: _post(_CHAT, 400, _TOO_LONG, messages=_user(_filled("🙂"))),
    "a long system message": lambda: _post(_DOCUMENTS, 400, _TOO_LONG, text="a", system=_filled("1 2 ")),
    "blank space": lambda: _post(_COMPLETE, 400, "as a whole", prompt=_filled(" ")),
    "control tokens": lambda: _post(_CHAT, 400, _TOO_LONG, messages=_user(_filled("<|im_end|>"))),
    "their beginnings": lambda: _post(_CHAT, 400, "signs", messages=_user(_filled("<|"))),
    "128 long prompts": lambda: _post(_COMPLETE, 400, "A call", prompt=[_filled("1 2 ", _SIZE // 128)] * 128),
    "empty messages": lambda: _post(_CHAT, 413, "250,000", messages=_user("") * 900_000),
    "most messages": lambda: _post("/tokenize", 200, '"count"', messages=_user("") * 20_000),
    "most parts": lambda: _post(
        "/tokenize", 200, '"count"', messages=_user([{"type": "text", "text": ""}] * 49_000)
    ),
    "empty lists": lambda: _listing("[]", 413, "250,000"),
    "token ids": lambda: _listing("1", 413, "numbers"),
    "most token ids": lambda: _listing("300", 400, _TOO_LONG, size=4 * 4 * WINDOW),
    "fractions": lambda: _listing("0.1e-9", 400, "prompt", size=7 * 4 * WINDOW),
    "long numbers": lambda: _listing("9" * 4000, 400, "digits"),
    "escapes": lambda: _post(_COMPLETE, 400, "empty", prompt="", user=_filled('\\"', _SIZE // 2)),
    "a template's variable": lambda: _post(
        _CHAT, 400, "eos_token", messages=_user("") * 20_000, chat_template_kwargs={"eos_token": "x" * 60_000}
    ),
    "128 scored echoes": lambda: _post(
        _COMPLETE, 400, "4,194,304", prompt=[5] * 20_000, echo=True, logprobs=20, n=128
    ),
    "128 scored answers": lambda: _post(
        _COMPLETE, 400, "4,194,304", prompt="a", max_tokens=20_000, logprobs=20, n=128
    ),
    "the largest reply": lambda: _post(
        _COMPLETE, 200, "usage", prompt=list(range(3, 103)) * 16, echo=True, logprobs=20, n=124, max_tokens=0
    ),
}
