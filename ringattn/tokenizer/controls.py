"""Keeps text that spells a control token, such as <|im_end|>, from becoming that token.

The chat template gets the messages with a secret in place of each sign, such as <, that a control token
needs. So however it cuts and joins them, the control tokens in its output are its own. If the messages spell
any once their signs are back, the template's get secret aliases, and only those are tokens to a twin of the
tokenizer.
"""

import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any

import regex  # unlike re, it releases the GIL while it searches

from ringattn.errors import InputError
from ringattn.tokenizer.chat_template import ChatTemplate, Message

_SIGN = regex.compile(r"[^\w\s]")
_TAG = regex.compile(r"[<\[][^\s<>\[\]'\"]*\p{L}[^\s<>\[\]'\"]*[>\]]")
_MOST_SIGNS = 2**22  # in one chat


class Controls:
    """The special tokens, and the other added ones with which the template marks the turns."""

    def __init__(self, backend: Any, template: ChatTemplate) -> None:
        self._backend, self._secret = backend, _secret()
        added = {token.content: (index, token) for index, token in backend.get_added_tokens_decoder().items()}
        special = {name for name, (_, token) in added.items() if token.special}
        # No word, blank space or single sign is a marker.
        candidates = [name for name in added.keys() - special if len(name) > 1 and _SIGN.search(name)]
        history, opening = template.markup(generation_prompt=False), template.markup(generation_prompt=True)
        markers = {name for name in candidates if name in history + opening}
        self._tokens = {name: added[name] for name in special | markers}
        self.pattern = regex.compile(f"({_any_of(self._tokens)})")
        self._secrets = {(_SIGN.search(name) or [name])[0]: _secret() for name in self._tokens}

        # The template may look for other tags, such as </think>. An answer may also hold what the model
        # writes: a marker that only opens the coming answer, or one that the template acts on.
        tags = {tag for tag in _TAG.findall(template.source) if not self.pattern.search(tag)}
        own = {name for name in markers if name not in history or template.edits_answers_with(name)}
        self._shown, self._shown_in_answers = (
            {self._with_secrets(tag): tag for tag in each} for each in (tags, tags | own)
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

    def hide(self, chat: list[Message], options: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """What the template gets."""
        signs = 0

        def hidden(value: Any, shown: dict[str, str]) -> Any:
            nonlocal signs
            if isinstance(value, dict):
                return {hidden(key, shown): hidden(item, shown) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(item, shown) for item in value]
            if not isinstance(value, str) or not (count := sum(map(value.count, self._secrets))):
                return value
            if (signs := signs + count) > _MOST_SIGNS:
                listed = " ".join(sorted(self._secrets))
                raise InputError(f"A chat may hold at most {_MOST_SIGNS:,} of these signs: {listed:.50}")
            return _replaced(self._with_secrets(value), shown)

        messages = [
            hidden(message, self._shown_in_answers if message["role"] == "assistant" else self._shown)
            for message in chat
        ]
        return messages, hidden(options, self._shown)

    def reveal(self, text: str) -> str:
        return _replaced(text, {secret: sign for sign, secret in self._secrets.items()})

    def prompt(self, rendered: str) -> tuple[str, bool]:
        """The text to tokenize, and whether it is for the twin."""
        if not any(secret in rendered for secret in self._secrets.values()):
            return rendered, False
        pieces = self.pattern.split(rendered)  # the odd ones are the template's control tokens
        pieces[::2] = map(self.reveal, pieces[::2])
        if for_twin := any(map(self.pattern.search, pieces[::2])):
            pieces[1::2] = map(self._alias, pieces[1::2])
        return "".join(pieces), for_twin

    def _with_secrets(self, text: str) -> str:
        return _replaced(text, self._secrets)

    def _alias(self, control: str) -> str:
        return f"<{self._secret}{self._tokens[control][0]}>"


def _secret() -> str:
    """Digits, which a template's escaping and changes of case leave alone."""
    return f"{secrets.randbelow(10**18):018}"


def _replaced(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _any_of(words: Collection[str]) -> str:
    """Matches the longest. It branches by character, so that a thousand words cost no more than a few."""
    if set(words) == {""}:
        return ""
    branches = [
        regex.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(sorted(filter(None, words)), key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' if '' in words else ''}"
