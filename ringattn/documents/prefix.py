"""A document's text, and the tokens with which every question about it begins."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ringattn.errors import InputError
from ringattn.tokenizer.inputs import InputProcessor, Prompt
from ringattn.tokenizer.tokenizer import Message, common_length, plain_messages

_ENDING = 2048  # characters that stand in for the whole text while a question is tokenized
_MARGIN = 4  # tokens before the text's end that may still merge with what follows


@dataclass(frozen=True)
class DocumentPrefix:
    """Naming a document gives the same tokens as sending its text in place, only sooner."""

    text: str | None  # None for a document of token ids
    system: str | None
    raw: bool  # whether `tokens` begin a raw prompt or a chat
    created: int  # also the chat template's date
    tokens: list[int]
    stand_in: list[int]  # what `tokens` would be if the text were only its ending; empty if that is no guide

    @classmethod
    def of(
        cls, processor: InputProcessor, source: Prompt, system: str | None = None, raw: bool = False
    ) -> "DocumentPrefix":
        raw = raw or not isinstance(source, str) or not processor.require_tokenizer().has_template
        if raw and system is not None:
            raise InputError("A system message needs a chat template, and cannot go with a raw document.")
        if not isinstance(source, str):
            return cls(None, None, True, int(time.time()), processor.tokens(source), [])
        if not source.strip():
            raise InputError("The document is empty.")
        draft = cls(source, system, raw, int(time.time()), [], [])

        def ask(text: str, question: str) -> list[int]:
            if raw:
                return processor.tokens(text + question)
            return draft._render_chat(processor, text, [{"role": "user", "content": question}], {})

        whole = ask(source, "a")
        probes = [ask(source[-_ENDING:], question) for question in ("a", "\n\n1", " the", "'s")]
        stable = max(1, min(common_length(probes[0], probe) for probe in probes) - _MARGIN)
        after = len(probes[0]) - stable
        in_step = whole[-after - 16 :] == probes[0][-after - 16 :]
        return replace(
            draft, tokens=whole[: max(1, len(whole) - after)], stand_in=probes[0][:stable] * in_step
        )

    def prompt_tokens(self, processor: InputProcessor, prompt: Prompt) -> list[int]:
        """The document, continued by a raw prompt."""
        if self.text is not None and isinstance(prompt, str):
            return self._quickly(processor, self.text, lambda text: processor.tokens(f"{text}{prompt}"))
        if isinstance(prompt, str):
            prompt = processor.require_tokenizer().encode(prompt, add_special_tokens=False)
        document = self.tokens if self.text is None else processor.tokens(self.text)
        return processor.tokens(document + (processor.tokens(prompt) if len(prompt) else []))

    def chat_tokens(
        self, processor: InputProcessor, messages: Sequence[Message], options: dict[str, Any] | None
    ) -> list[int]:
        """A chat whose first user message begins with the document."""
        if self.text is None:
            raise InputError("A document of token ids cannot go into a chat. Give its text instead.")
        return self._quickly(
            processor, self.text, lambda text: self._render_chat(processor, text, messages, options or {})
        )

    def _quickly(self, processor: InputProcessor, text: str, render: Callable[[str], list[int]]) -> list[int]:
        short = render(text[-_ENDING:])
        if not self.stand_in or short[: len(self.stand_in)] != self.stand_in:
            return render(text)
        tokens = self.tokens + short[len(self.stand_in) :]
        processor.check_length(len(tokens))
        return tokens

    def _render_chat(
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
