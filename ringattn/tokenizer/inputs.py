"""From what users send to checked token ids."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from numbers import Integral
from typing import Any

from ringattn.config.model import ModelConfig
from ringattn.errors import InputError
from ringattn.tokenizer.chat_template import Message
from ringattn.tokenizer.tokenizer import Limit, Tokenizer

Prompt = str | Sequence[int]


class InputProcessor:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.limit = Limit(config.max_model_len, partial(config.refusal, "The prompt has about"))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        folder = self.config.checkpoint.folder
        return Tokenizer(folder) if Tokenizer.exists_in(folder) else None

    @cached_property
    def eos_tokens(self) -> set[int]:
        own = self.tokenizer.eos_token if self.tokenizer else None
        return self.config.checkpoint.eos_tokens | (set() if own is None else {own})

    def require_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise InputError(
                f"The model {self.config.options.model} has no tokenizer, so it takes token ids only."
            )
        return self.tokenizer

    def tokens(self, prompt: Prompt) -> list[int]:
        """A raw prompt as checked token ids."""
        if isinstance(prompt, str):
            return self._checked(self.require_tokenizer().encode(prompt, limit=self.limit) if prompt else [])
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        kinds = set(map(type, ids)) if isinstance(ids, list | tuple | range) else None
        if kinds is None or bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise InputError("A prompt must be one string or one list of token ids.")
        return self._checked(list(ids if kinds == {int} else map(int, ids)))

    def chat_tokens(
        self,
        messages: Sequence[Message],
        template_options: dict[str, Any] | None = None,
        today: datetime | None = None,
    ) -> list[int]:
        tokenizer = self.require_tokenizer()
        return self._checked(tokenizer.encode_chat(messages, template_options or {}, self.limit, today))

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("The prompt is empty.")
        self.config.check_length(len(tokens))
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.config.arch.vocab_size:
                raise InputError(
                    f"Token id {token} is outside the vocabulary, 0 to {self.config.arch.vocab_size - 1}."
                )
        return tokens
