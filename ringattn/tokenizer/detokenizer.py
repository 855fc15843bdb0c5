"""From an answer's tokens to its text, piece by piece."""

from collections.abc import Sequence

from ringattn.tokenizer.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Detokenizer:
    """Turns tokens into text that is safe to show: what no later token changes, and no part of a stop string.

    A tokenizer with byte fallback decodes a run of byte tokens as a whole, and one stray byte turns all of
    the run into U+FFFD. So a run is held back until it ends, as is a character that is still incomplete.
    """

    def __init__(self, tokenizer: Tokenizer, previous: int | None, stops: Sequence[str]) -> None:
        """`previous` is the prompt's last token, if the text follows one."""
        self._tokenizer, self._stops = tokenizer, stops
        # At the start of a text, some tokenizers drop a word's space.
        self._after_text = previous is not None and tokenizer.is_text(previous)
        self._pending: list[int] = []  # tokens whose text may still change
        self._pending_text = ""
        self._held = ""  # settled text that may be the start of a stop string
        self._settled_length = 0
        self.stopped = False

    @property
    def length(self) -> int:
        """Whole characters so far, released or not."""
        return self._settled_length + len(self._pending_text.rstrip(_REPLACEMENT))

    def add(self, token: int) -> str:
        """The text that this token releases."""
        if not self._tokenizer.is_text(token):
            return ""
        self._pending.append(token)
        decode = self._tokenizer.decode_after_text if self._after_text else self._tokenizer.decode
        self._pending_text = decode(self._pending)
        if not self._pending_text.endswith(_REPLACEMENT) and not self._tokenizer.is_byte(token):
            self._settle()

        text = self._held + self._pending_text.rstrip(_REPLACEMENT)
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, self._held, self._pending_text = True, "", ""
            return text[: min(found)]
        return self._release()

    def finish(self) -> str:
        """All that was held back, now that no token follows."""
        return self._held + self._pending_text

    def _settle(self) -> None:
        self._held += self._pending_text
        self._settled_length += len(self._pending_text)
        self._pending, self._pending_text, self._after_text = [], "", True

    def _release(self) -> str:
        text = self._held
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
