"""From an answer's tokens to its text, piece by piece."""

import codecs
from collections.abc import Sequence

from ringattn.tokenizer.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CHARACTER_TOKENS = 4  # the most that one character is split over


class Detokenizer:
    """Turns tokens into text that is safe to show: what no later token changes, and no part of a stop string.

    A character that may be incomplete is held back. So is a run of byte tokens until it ends: a tokenizer
    with byte fallback decodes it as a whole, and one stray byte turns all of it into U+FFFD. Whatever the
    tokens, the cost of one does not grow with their number.
    """

    def __init__(self, tokenizer: Tokenizer, previous: int | None, stops: Sequence[str]) -> None:
        """`previous` is the prompt's last token, if the text follows one."""
        self._tokenizer, self._stops = tokenizer, stops
        self._longest_stop = max(map(len, stops), default=0)
        # At the start of a text, some tokenizers drop a word's space.
        self._after_text = previous is not None and tokenizer.is_text(previous)
        self._pending: list[int] = []  # tokens whose text may still change
        self._pending_settled = 0  # characters of their text that cannot, and have been taken
        self._run: _ByteRun | None = None  # the pending tokens end in one
        self._held = ""  # settled text that may be the start of a stop string
        self._settled_length = 0
        self.stopped = False

    @property
    def length(self) -> int:
        """Whole characters so far, released or not."""
        return self._settled_length + (self._run.length if self._run else 0)

    def add(self, token: int) -> str:
        """The text that this token releases."""
        if not self._tokenizer.is_text(token):
            return ""
        self._pending.append(token)
        if byte := self._tokenizer.fallback_byte(token):
            self._run = self._run or _ByteRun(self._held, self._longest_stop)
            if not self._run.add(byte) or not any(stop in self._run.ending for stop in self._stops):
                return ""
            return self._before_stop(self._held + self._pending_text()) or ""
        self._run = None
        self._settle()
        before_stop = self._before_stop(self._held)
        return self._release() if before_stop is None else before_stop

    def finish(self) -> str:
        """All that was held back, now that no token follows."""
        return self._held + self._pending_text() if self._pending else self._held

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode_after_text if self._after_text else self._tokenizer.decode
        return decode(self._pending)[self._pending_settled :]

    def _settle(self) -> None:
        text = self._pending_text()
        self._after_text = True
        if text.endswith(_REPLACEMENT):  # only that character is open, and it lies within the last few tokens
            text, self._pending = text[:-1], self._pending[-_CHARACTER_TOKENS:]
            self._pending_settled = len(self._tokenizer.decode_after_text(self._pending)) - 1
        else:
            self._pending, self._pending_settled = [], 0
        self._held += text
        self._settled_length += len(text)

    def _before_stop(self, text: str) -> str | None:
        found = [index for stop in self._stops if (index := text.find(stop)) >= 0]
        if not found:
            return None
        self.stopped, self._held, self._pending = True, "", []
        return text[: min(found)]

    def _release(self) -> str:
        text = self._held
        starts = range(max(0, len(text) - self._longest_stop), len(text))
        undecided = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]


class _ByteRun:
    """How a run of byte tokens reads so far, until a stray byte spoils it."""

    def __init__(self, before: str, kept: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._spoiled = False
        self.length, self.ending, self._kept = 0, before, kept

    def add(self, byte: bytes) -> bool:
        """Whether it has completed a character."""
        try:
            new = "" if self._spoiled else self._decoder.decode(byte)
        except UnicodeDecodeError:
            new, self._spoiled = "", True
        self.length += len(new)
        self.ending = (self.ending + new)[-self._kept - 1 :]
        return bool(new)
