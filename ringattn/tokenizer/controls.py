"""Keeps text that spells a control token, such as <|im_end|>, from becoming that token.

Such a spelling is put between two secret marks before the chat template sees it. Those that have no marks
after rendering are the template's own. They get secret aliases, and only these are tokens to a twin of the
tokenizer.
"""

import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any

import regex  # unlike re, it releases the GIL while it searches

from ringattn.errors import InputError

_MOST_QUOTES = 2**18  # in one chat


class Controls:
    def __init__(self, backend: Any, in_messages: Collection[str], in_answers: Collection[str]) -> None:
        """Spellings of added tokens. `in_answers` are those that stay text in the assistant's turns too."""
        self._backend = backend
        added = backend.get_added_tokens_decoder().items()
        self._tokens = {
            token.content: (index, token) for index, token in added if token.content in in_messages
        }
        self.in_messages, self.in_answers = (
            regex.compile(_any_of(each)) for each in (in_messages, in_answers)
        )
        # Digits, which a template's change of case leaves alone.
        self._open, self._close, self._secret = (f"{secrets.randbelow(10**24):024}" for _ in range(3))
        control = self.in_messages.pattern
        self._rendered = regex.compile(
            f"{self._open}(?P<quoted>{control}){self._close}|(?P<own>{control})|{self._open}|{self._close}"
        )

    @cached_property
    def twin(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer that knows control tokens by their aliases only, and the real id of each alias."""
        from tokenizers import AddedToken

        twin = self._backend.from_str(self._backend.to_str())
        twin.add_special_tokens(list(self._tokens))
        twin.encode_special_tokens = True
        aliases = [
            AddedToken(
                self._alias(name), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for name, (_, token) in self._tokens.items()
        ]
        twin.add_tokens(aliases)
        return twin, {twin.token_to_id(self._alias(name)): index for name, (index, _) in self._tokens.items()}

    def for_twin(self, rendered: str) -> str:
        return self._rendered.sub(
            lambda match: self._alias(match["own"]) if match["own"] else match["quoted"] or "", rendered
        )

    def marked(self, pattern: Any, text: str, most: int) -> tuple[str, int]:
        return pattern.subn(rf"{self._open}\g<0>{self._close}", text, count=most)

    def without_marks(self, text: str) -> str:
        return text.replace(self._open, "").replace(self._close, "")

    def _alias(self, control: str) -> str:
        return f"<{self._secret}{self._tokens[control][0]}>"


class Quoter:
    """Marks the spellings in one chat, and counts them."""

    def __init__(self, controls: Controls) -> None:
        self._controls, self.count = controls, 0

    def quote(self, value: Any, is_answer: bool = False) -> Any:
        """In a string, or in all strings of nested lists and dicts."""
        if isinstance(value, dict):
            return {self.quote(key, is_answer): self.quote(item, is_answer) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item, is_answer) for item in value]
        if not isinstance(value, str):
            return value
        pattern = self._controls.in_answers if is_answer else self._controls.in_messages
        marked, count = self._controls.marked(pattern, value, _MOST_QUOTES + 1 - self.count)
        self.count += count
        if self.count > _MOST_QUOTES:
            raise InputError(
                f"The messages spell the model's control tokens more than {_MOST_QUOTES:,} times."
            )
        return marked


def _any_of(words: Collection[str]) -> str:
    """Matches the longest. It branches by character, so that a thousand words cost no more than a few."""
    if set(words) == {""}:
        return ""
    branches = [
        regex.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(sorted(filter(None, words)), key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' if '' in words else ''}"
