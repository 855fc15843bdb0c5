"""What is known of a model before its weights load: its shape, its limit, and which prompts it takes."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import Any

from ringattn.config.architecture import read_architecture
from ringattn.config.checkpoint import Checkpoint
from ringattn.config.engine import EngineOptions
from ringattn.errors import InputError
from ringattn.tokenizer.tokenizer import Message, Tokenizer

Prompt = str | Sequence[int]

_MOST_POSITIONS = 2**24  # fp32 cannot tell later positions from their neighbours


class InputProcessor:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.checkpoint = Checkpoint(options.model, options.revision)
        self.arch = read_architecture(self.checkpoint.config, options.rope_parameters)
        if options.kv_cache_dtype == "int8" and self.arch.head_dim % 4:
            raise InputError(f"int8 KV needs a head size that 4 divides, not {self.arch.head_dim}.")
        longest = _MOST_POSITIONS if options.allow_extrapolation else self.arch.rope.valid_length
        self.max_model_len = min(options.max_model_len or longest, _MOST_POSITIONS)
        if self.max_model_len > longest:
            raise self.arch.rope.refusal("max_model_len is", self.max_model_len)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.checkpoint.folder) if Tokenizer.exists_in(self.checkpoint.folder) else None

    @cached_property
    def eos_tokens(self) -> set[int]:
        listed = self.checkpoint.eos_tokens
        return listed or ({self.tokenizer.eos_token} - {None} if self.tokenizer else set())  # type: ignore[return-value]

    def require_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise InputError(f"The model {self.options.model} has no tokenizer, so it takes token ids only.")
        return self.tokenizer

    def tokens(self, prompt: Prompt) -> list[int]:
        """A raw prompt as checked token ids."""
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self._checked(self.require_tokenizer().encode(prompt) if prompt else [])
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple | range) or not all(
            issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids))
        ):
            raise InputError("A prompt must be one string or one list of token ids.")
        return self._checked(list(map(int, ids)))

    def chat_tokens(
        self,
        messages: Sequence[Message],
        template_options: dict[str, Any] | None = None,
        today: datetime | None = None,
    ) -> list[int]:
        tokenizer = self.require_tokenizer()
        return self._checked(
            tokenizer.encode_chat(messages, template_options or {}, self._check_characters, today)
        )

    def check_length(self, length: int, subject: str = "The prompt has") -> None:
        if length <= self.max_model_len:
            return
        if length > self.arch.rope.valid_length and not self.options.allow_extrapolation:
            raise self.arch.rope.refusal(subject, length)
        raise InputError(f"{subject} {length:,} tokens, but max_model_len is {self.max_model_len:,}.")

    def _check_characters(self, count: int) -> None:
        """Refuses a hopeless text without the time and memory that tokenizing it would take."""
        if count > 2**22:
            self.check_length(count // self.require_tokenizer().longest_token, "The prompt has at least")

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("The prompt is empty.")
        self.check_length(len(tokens))
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.arch.vocab_size:
                raise InputError(
                    f"Token id {token} is outside the vocabulary, 0 to {self.arch.vocab_size - 1}."
                )
        return tokens
