"""Drafts: where an answer's last tokens stand earlier in its sequence, it may well go on as they did."""

from typing import NamedTuple

import numpy as np

from ringattn.tokenizer.token_ids import TokenIds, Tokens

_CHANCE_MATCH = 2  # so many equal tokens say too little about the next
_MOST_PLACES = 1024  # that are compared further, once they match by more than chance


class Drafting(NamedTuple):
    tokens: int  # most in one draft
    step_tokens: int  # drafts fill a step up to this many


class PromptLookup:
    """One sequence's. A longer match earns a longer draft, and each miss raises the match that is needed."""

    def __init__(self, prompt: TokenIds) -> None:
        self._tokens, self._prompt_length = prompt, len(prompt)
        self._needed = _CHANCE_MATCH
        self._draft: list[int] = []  # the last one
        self._source = 0  # the position from which it was copied

    def draft(self, generated: list[int], most: int) -> list[int]:
        """At most `most` tokens that may follow the answer so far."""
        new = generated[len(self._tokens) - self._prompt_length :]
        self._tokens = tokens = self._tokens.extended(new)
        if self._draft and new:
            self._needed = max(_CHANCE_MATCH, self._needed + (-1 if new[0] == self._draft[0] else 1))

        longest = min(self._needed + most, len(tokens))
        suffix, source = tokens.between(len(tokens) - longest, len(tokens)), self._source + len(new)
        # A quotation that goes on needs no search.
        goes_on = self._draft and longest <= source < len(tokens)
        if goes_on and np.array_equal(tokens.between(source - longest, source), suffix):
            length = longest
        else:
            length, source = _longest_match(tokens.head, suffix)
            in_tail, tail_source = _longest_match(tokens.tail, suffix)
            if in_tail >= length:
                length, source = in_tail, len(tokens.head) + tail_source
        count = max(0, length - self._needed)
        # A copy that reaches the sequence's end goes on with what it has copied.
        self._draft, self._source = np.resize(tokens.between(source, source + count), count).tolist(), source
        return self._draft


def _longest_match(tokens: Tokens, suffix: Tokens) -> tuple[int, int]:
    """How much of the end of `suffix` stands before some place in `tokens`, and the last such place."""
    places, length = np.flatnonzero(tokens[:-1] == suffix[-1]) + 1, 1
    if not len(places):
        return 0, 0
    while length < len(suffix):
        longer = places[places > length]
        longer = longer[tokens[longer - length - 1] == suffix[-length - 1]]
        if not len(longer):
            break
        length += 1
        places = longer[-_MOST_PLACES:] if length > _CHANCE_MATCH else longer
    return length, int(places[-1])
