"""A document's text, and the tokens with which every question about it begins."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ringattn.errors import InputError
from ringattn.tokenizer.chat_template import Message, plain_messages
from ringattn.tokenizer.inputs import InputProcessor, Prompt
from ringattn.tokenizer.token_ids import TokenIds, Tokens, as_tokens, common_length

_ENDING = 2048  # characters that stand in for the whole text while a question is tokenized
_MARGIN = 4  # tokens before the text's end that may still merge with what follows
_OVERLAP = 16  # tokens before the margin on which the whole text and its ending must agree
_SAMPLE_QUESTIONS = ("a", "\n\n1", " the", "'s")  # each may merge with the text's end in another way
_LATER_TURNS = ({"role": "assistant", "content": "a"}, {"role": "user", "content": "b"})


@dataclass(frozen=True, eq=False)
class DocumentPrefix:
    """Naming a document gives the same tokens as sending its text in place, only sooner."""

    text: str | None  # None for a document of token ids
    system: str | None
    raw: bool  # whether `tokens` begin a raw prompt or a chat
    created: int  # also the chat template's date
    tokens: Tokens
    stand_in: list[int]  # what `tokens` would be if the text were only its ending; empty if that is no guide

    @classmethod
    def of(
        cls, processor: InputProcessor, source: Prompt, system: str | None = None, raw: bool = False
    ) -> "DocumentPrefix":
        if not isinstance(source, str) or not processor.require_tokenizer().has_template:
            raw = True
        if raw and system is not None:
            raise InputError("A system message needs a chat template, and cannot go with a raw document.")
        created = int(time.time())
        if not isinstance(source, str):
            return cls(None, None, raw, created, as_tokens(processor.tokens(source)), [])
        if not source.strip():
            raise InputError("The document is empty.")
        return cls(source, system, raw, created, as_tokens([]), [])._tokenized(processor, source)

    def prompt_tokens(self, processor: InputProcessor, prompt: Prompt) -> TokenIds:
        """The document, continued by a raw prompt."""
        if self.text is not None and isinstance(prompt, str):
            tokens = self._render(self.text, lambda text: processor.tokens(f"{text}{prompt}"))
        else:
            if isinstance(prompt, str):
                prompt = processor.require_tokenizer().encode(
                    prompt, add_special_tokens=False, limit=processor.limit
                )
            document = (
                TokenIds.of(self.tokens) if self.text is None else self._render(self.text, processor.tokens)
            )
            tokens = document.extended(processor.tokens(prompt) if len(prompt) else [])
        processor.config.check_length(len(tokens))
        return tokens

    def chat_tokens(
        self, processor: InputProcessor, messages: Sequence[Message], options: dict[str, Any] | None
    ) -> TokenIds:
        """A chat whose first user message begins with the document."""
        if self.text is None:
            raise InputError("A document of token ids cannot go into a chat. Give its text instead.")
        tokens = self._render(self.text, lambda text: self._chat(processor, text, messages, options or {}))
        processor.config.check_length(len(tokens))
        return tokens

    def begins(self, prompt: TokenIds) -> bool:
        return prompt.common_length(TokenIds.of(self.tokens)) == len(self.tokens)

    @property
    def ending(self) -> "DocumentPrefix":
        """A small document that `begins` a prompt if this one can tokenize it without its whole text."""
        return replace(self, text=self.text and self.text[-_ENDING:], tokens=as_tokens(self.stand_in or [-1]))

    def for_raw_prompts(self, processor: InputProcessor) -> "DocumentPrefix":
        """It gives the same tokens, and has read the whole text once for all of them."""
        if self.raw or self.text is None:
            return self
        return replace(self, system=None, raw=True)._tokenized(processor, self.text)

    def forms(self, processor: InputProcessor) -> list["DocumentPrefix"]:
        """Two, where a template moves the system message to the last turn: for first and later turns."""
        if self.text is None or self.system is None:
            return [self]
        turns = ((), _LATER_TURNS)
        first, later = (self._tokenized(processor, self.text[-_ENDING:], one) for one in turns)
        if np.array_equal(first.tokens, later.tokens):
            return [self]
        return [self._tokenized(processor, self.text, one) for one in turns]

    def _tokenized(
        self, processor: InputProcessor, text: str, later_turns: Sequence[Message] = ()
    ) -> "DocumentPrefix":
        """With the tokens that no question changes, found by asking a few about the text's ending."""

        def ask(document: str, question: str) -> list[int]:
            if self.raw:
                return processor.tokens(document + question)
            return self._chat(processor, document, [{"role": "user", "content": question}, *later_turns], {})

        whole = ask(text, _SAMPLE_QUESTIONS[0])
        ending, *others = (ask(text[-_ENDING:], question) for question in _SAMPLE_QUESTIONS)
        common = min(common_length(ending, other) for other in others)
        stable = max(1, common - _MARGIN)
        unstable = len(ending) - stable

        compared = unstable + _OVERLAP
        ending_is_a_guide = whole[-compared:] == ending[-compared:]
        tokens = as_tokens(whole[: max(1, len(whole) - unstable)])
        return replace(self, tokens=tokens, stand_in=ending[:stable] if ending_is_a_guide else [])

    def _render(self, text: str, tokenize: Callable[[str], list[int]]) -> TokenIds:
        """`tokenize(text)`, with the document's own array as its head. It reads only the ending if it can."""
        short = tokenize(text[-_ENDING:])
        if self.stand_in and short[: len(self.stand_in)] == self.stand_in:
            return TokenIds.of(self.tokens, short[len(self.stand_in) :])
        whole = as_tokens(tokenize(text))
        shared = common_length(self.tokens, whole)
        return TokenIds(self.tokens[:shared], whole[shared:].copy())

    def _chat(
        self, processor: InputProcessor, text: str, messages: Sequence[Message], options: dict[str, Any]
    ) -> list[int]:
        chat = plain_messages(messages)
        first = next((index for index, message in enumerate(chat) if message["role"] == "user"), None)
        if first is None:
            raise InputError("A chat about a document needs a user message.")
        chat[first] = chat[first] | {"content": f"{text}\n\n{chat[first]['content']}"}
        if self.system is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self.system})
        return processor.chat_tokens(chat, options, datetime.fromtimestamp(self.created, UTC))


def prompt_tokens(processor: InputProcessor, prompt: Prompt, document: DocumentPrefix | None) -> TokenIds:
    return document.prompt_tokens(processor, prompt) if document else TokenIds.of(processor.tokens(prompt))


def chat_tokens(
    processor: InputProcessor,
    messages: Sequence[Message],
    options: dict[str, Any] | None,
    document: DocumentPrefix | None,
) -> TokenIds:
    if document:
        return document.chat_tokens(processor, messages, options)
    return TokenIds.of(processor.chat_tokens(messages, options))
