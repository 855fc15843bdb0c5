"""A checkpoint's tokenizer."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ringattn.errors import InputError
from ringattn.tokenizer.chat_template import ChatTemplate, Message, plain_messages
from ringattn.tokenizer.controls import Controls
from ringattn.tokenizer.windows import encode_in_windows

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Limit(NamedTuple):
    """Tokenizing stops soon after this many tokens."""

    tokens: int
    refusal: Callable[[int], InputError]  # from an estimate of the whole text's tokens


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._wrapper = _load(folder)
            self.backend = self._wrapper.backend_tokenizer
        except Exception as error:  # a damaged file can surface as nearly anything
            raise InputError(f"Cannot load the tokenizer in {folder}: {str(error).strip()}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._template = ChatTemplate(self._wrapper)
        added = self.backend.get_added_tokens_decoder().values()
        self._special = {token.content for token in added if token.special}
        sample = self.backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        own = own or [len(sample)]  # the word may have no token
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]  # such as BOS
        self._word = sample.ids[own[0] : own[-1] + 1]
        self._word_text = self.decode(self._word)

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in _FILES)

    @property
    def has_template(self) -> bool:
        return bool(self._template.source)

    @property
    def eos_token(self) -> int | None:
        return self._wrapper.eos_token_id

    @cached_property
    def controls(self) -> Controls:
        return Controls(self.backend, self._template)

    def encode(self, text: str, add_special_tokens: bool = True, limit: Limit | None = None) -> list[int]:
        """A raw prompt, in which control tokens count as such. It begins with one BOS at most."""
        tokens, bos = _encode(self.backend, text, limit), self._wrapper.bos_token
        if add_special_tokens and not (bos and text.startswith(bos)):
            return self._opening + tokens + self._closing
        return tokens

    def encode_plain(self, text: str) -> Iterator[int]:
        """Text alone, as far as it is asked for. What spells a control token stays text."""
        backend = self.controls.twin[0] if self.controls.pattern.search(text) else self.backend
        return (token for piece, _ in encode_in_windows(backend, text) for token in piece)

    def encode_chat(
        self,
        messages: Sequence[Message],
        template_options: dict[str, Any],
        limit: Limit,
        today: datetime | None = None,
    ) -> list[int]:
        """Only the template can write a control token; one that a message spells stays text."""
        try:
            rendered = self._template.render(
                *self.controls.hide(plain_messages(messages), template_options), today
            )
        except InputError as error:  # it may quote a message
            raise InputError(self.controls.reveal(error.message)) from None
        text, for_twin = self.controls.prompt(rendered)
        if not for_twin:
            return _encode(self.backend, text, limit)
        twin, real_ids = self.controls.twin
        return [real_ids.get(token, token) for token in _encode(twin, text, limit)]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens)

    def decode_long(self, tokens: list[int]) -> str:
        """As `decode`, while other threads go on."""
        return self.backend.decode_batch([tokens])[0]

    def decode_after_text(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        """As these tokens read after a word. At the start, some tokenizers would drop a space."""
        return self.decode([*self._word, *tokens], skip_special_tokens).removeprefix(self._word_text)

    def spell(self, token: int) -> str:
        return self.decode_after_text([token], skip_special_tokens=False)

    def is_text(self, token: int) -> bool:
        """False for what `decode` skips: special tokens, and ids that only pad the model's vocabulary."""
        piece = self.backend.id_to_token(token)
        return piece is not None and piece not in self._special

    def fallback_byte(self, token: int) -> bytes | None:
        """The byte of one of SentencePiece's fallback tokens, such as <0x0A>."""
        match = _BYTE_TOKEN.fullmatch(self.backend.id_to_token(token))
        return bytes.fromhex(match[1]) if match else None


def _load(folder: Path) -> Any:
    """Always on the tokenizers library. With mistral-common installed, transformers would prefer that."""
    from transformers import AutoTokenizer

    if [name for name in _FILES if (folder / name).exists()] != ["tekken.json"]:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    from transformers.integrations.mistral import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(str(folder / "tekken.json"))
    converted.add_bos_token = True  # as mistral-common does
    return converted


def _encode(backend: Any, text: str, limit: Limit | None) -> list[int]:
    tokens: list[int] = []
    for piece, read in encode_in_windows(backend, text):
        tokens += piece
        if limit and len(tokens) > limit.tokens and read < len(text):
            raise limit.refusal(len(tokens) * len(text) // read)
    return tokens
