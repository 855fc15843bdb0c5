"""Tokenizes a text of any length in overlapping windows, since the library needs 200 bytes a character.

A tokenizer's choice at one place depends only on the text around it. So where two windows that overlap give
the same tokens, far from the ends of both, those are the whole text's, and the next window can take over.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from ringattn.errors import InputError

_WINDOW, _MARGIN = 2**16, 2**9  # characters
_WIDEST_WINDOW = 2**20  # bytes
# Put before a window. SentencePiece adds a space to the first word, which would shift a run of letters.
_LEADS = ("", "\n")


class _Window:
    """Its methods take and give places in the whole text."""

    def __init__(self, backend: Any, text: str, start: int, size: int, lead: str = "") -> None:
        self.start, self.size, self.lead = start, size, lead
        self.stop = min(start + size, len(text))
        _require_unicode(own := text[start : self.stop], start)
        self._encoding = backend.encode_batch([lead + own], add_special_tokens=False)[0]
        self._ids: list[int] = self._encoding.ids

    def ids(self, start: int, stop: int) -> list[int]:
        """Of the tokens that begin from `start` up to `stop`."""
        return self._ids[self._index(start) : self._index(stop)]

    def next_token_start(self, place: int) -> int:
        index = self._index(place)
        return self._token_start(index) if index < len(self._ids) else self.stop

    def _index(self, place: int) -> int:
        return bisect_left(range(len(self._ids)), place, key=self._token_start)

    def _token_start(self, index: int) -> int:
        return self._encoding.token_to_chars(index)[0] + self.start - len(self.lead)


def encode_in_windows(backend: Any, text: str) -> Iterator[tuple[list[int], int]]:
    """The tokens in pieces, each with the number of characters that have been read by then."""
    if len(text) <= _WINDOW:
        _require_unicode(text, 0)
        # The batch calls release the GIL. This one computes no offsets.
        yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, len(text)
        return
    window, done = _Window(backend, text, 0, _WINDOW), 0
    while window.stop < len(text):
        # How blank space is split depends on where it ends, so only what comes before it counts.
        seam = window.start + len(text[window.start : window.stop].rstrip()) - 2 * _MARGIN
        if seam > max(done, _MARGIN) and (following := _following(backend, text, window, seam)):
            yield window.ids(done, seam), seam
            window, done = following, seam
        elif len(text[window.start : window.stop + window.size].encode(errors="replace")) <= _WIDEST_WINDOW:
            window = _Window(backend, text, window.start, 2 * window.size, window.lead)
        else:
            raise InputError(
                f"From about character {done:,} on, the text has a run of over {window.size:,} characters, "
                "such as blank space, that can only be tokenized as a whole. Shorten it."
            )
    yield window.ids(done, len(text) + 1), len(text)


def _following(backend: Any, text: str, window: _Window, seam: int) -> _Window | None:
    """A window that agrees with this one for a margin's length after the seam, if there is one."""
    start, expected = window.next_token_start(seam - _MARGIN), window.ids(seam, seam + _MARGIN)
    for lead in _LEADS:
        following = _Window(backend, text, start, _WINDOW, lead)
        in_step = following.next_token_start(seam) == window.next_token_start(seam)
        if expected and in_step and following.ids(seam, seam + _MARGIN) == expected:
            return following
    return None


def _require_unicode(text: str, start: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: character {start + error.start} is a lone surrogate."
        ) from None
