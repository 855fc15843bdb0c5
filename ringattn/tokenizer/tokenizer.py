"""A checkpoint's tokenizer and chat template."""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from ringattn.errors import InputError

Message = dict[str, Any]

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TEMPLATE_SWITCHES = {"add_generation_prompt", "continue_final_message", "tools", "documents"}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._wrapper = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self._wrapper.backend_tokenizer
        except Exception as error:  # a damaged file can surface as nearly anything
            raise InputError(f"Cannot load the tokenizer in {folder}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self._controls = {token.content: (index, token) for index, token in added.items() if token.special}
        spellings = sorted(map(re.escape, self._controls), key=len, reverse=True)
        self._control_pattern = "|".join(spellings) or "(?!)"
        self._secret = secrets.token_hex(16)
        self._word = _encode(self.backend, "a", False)
        self._word_text = self.decode(self._word)

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    @property
    def has_template(self) -> bool:
        return bool(self._wrapper.chat_template)

    @property
    def eos_token(self) -> int | None:
        return self._wrapper.eos_token_id

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which control tokens count as such. It begins with one BOS at most."""
        bos = self._wrapper.bos_token
        return _encode(self.backend, text, add_special_tokens and not (bos and text.startswith(bos)))

    def encode_plain(self, text: str) -> list[int]:
        """Text alone: nothing is added, and what spells a control token stays text."""
        return _encode(self._twin[0] if re.search(self._control_pattern, text) else self.backend, text, False)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens)

    def decode_after_text(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        """As these tokens read after a word. At the start, some tokenizers would drop a space."""
        return self.decode([*self._word, *tokens], skip_special_tokens).removeprefix(self._word_text)

    def spell(self, token: int) -> str:
        return self.decode_after_text([token], skip_special_tokens=False)

    def is_text(self, token: int) -> bool:
        """False for what `decode` skips: control tokens, and ids that only pad the model's vocabulary."""
        piece = self.backend.id_to_token(token)
        return piece is not None and piece not in self._controls

    def is_byte(self, token: int) -> bool:
        """Whether it is one of SentencePiece's fallback tokens, such as <0x0A>."""
        return bool(_BYTE_TOKEN.fullmatch(self.backend.id_to_token(token)))

    def encode_chat(
        self,
        messages: Sequence[Message],
        template_options: dict[str, Any],
        check_size: Callable[[int], None],
        today: datetime | None = None,
    ) -> list[int]:
        """Only the template can write a control token; one that a message spells stays text."""
        if not self.has_template:
            raise InputError("This model has no chat template. Give it a plain prompt instead.")
        # These are arguments of transformers, not variables of the template. `chat_template` would run code.
        reserved = set(inspect.signature(self._wrapper.apply_chat_template).parameters) - _TEMPLATE_SWITCHES
        if refused := sorted(reserved & template_options.keys()):
            raise InputError(f"chat_template_kwargs cannot set {refused[0]}.")
        # Break each such spelling with a secret, so that those left after rendering are the template's.
        opening = re.compile(f"(?={self._control_pattern}).", re.DOTALL)
        chat, options = _map_strings(
            [plain_messages(messages), template_options],
            lambda text: opening.sub(rf"\g<0>{self._secret}", text),
        )
        try:
            options = {"add_generation_prompt": not options.get("continue_final_message")} | options
            template = self._wrapper.get_chat_template(tools=options.get("tools"))
            if today:  # transformers offers no other way to hold its clock
                template = _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), template)
            text = self._wrapper.apply_chat_template(chat, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise InputError(f"The chat template refuses these messages: {error}") from None
        check_size(len(text) - text.count(self._secret) * len(self._secret))
        if self._secret not in text:
            return _encode(self.backend, text, False)

        twin, real_ids = self._twin
        text = re.sub(self._control_pattern, lambda match: self._alias(match[0]), text).replace(
            self._secret, ""
        )
        return [real_ids.get(token, token) for token in _encode(twin, text, False)]

    def _alias(self, control: str) -> str:
        return f"<{self._secret[::-1]}{self._controls[control][0]}>"

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens by secret aliases only, and the real id of each alias."""
        from tokenizers import AddedToken

        twin = self.backend.from_str(self.backend.to_str())
        twin.encode_special_tokens = True
        twin.add_tokens(
            [
                AddedToken(
                    self._alias(name), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for name, (_, token) in self._controls.items()
            ]
        )
        return twin, {
            twin.token_to_id(self._alias(name)): index for name, (index, _) in self._controls.items()
        }


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: character {error.start} is a lone surrogate."
        ) from None
    # The batch call releases the GIL and computes no offsets.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    """The chat, checked, with each content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a non-empty list of {'role': ..., 'content': ...}.")
    return [_with_plain_content(message) for message in messages]


def _with_plain_content(message: Any) -> Message:
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str):
            return message
        if isinstance(content, list) and all(
            isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
            for part in content
        ):
            return message | {"content": "\n".join(part["text"] for part in content)}
    raise InputError("Each message needs a role, and content that is text or a list of text parts.")


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
