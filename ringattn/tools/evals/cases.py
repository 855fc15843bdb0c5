"""One of a user's own prompts, and whether an answer to it is correct."""

import re
import unicodedata
from dataclasses import dataclass

from ringattn.errors import InputError
from ringattn.tokenizer.chat_template import Message
from ringattn.tokenizer.inputs import InputProcessor


@dataclass(frozen=True)
class Case:
    origin: str
    line: int
    name: str
    prompt: str | list[Message]
    expected: list[str]

    def tokens(self, processor: InputProcessor, raw: bool) -> list[int]:
        try:
            if not isinstance(self.prompt, str):
                return processor.chat_tokens(self.prompt)
            if raw or not processor.require_tokenizer().has_template:
                return processor.tokens(self.prompt)
            return processor.chat_tokens([{"role": "user", "content": self.prompt}])
        except InputError as error:
            raise InputError(f"{self.origin}, line {self.line}: {error}") from None

    def is_correct(self, answer: str) -> bool | None:
        """Whether the answer holds an expected text, in any case, and not as part of a word or a number."""
        if not self.expected:
            return None
        edge = "[a-z0-9]"
        patterns = (
            rf"(?<!{edge})(?<!\d[.,]){re.escape(_folded(text))}(?!{edge})(?![.,]\d)" for text in self.expected
        )
        return any(re.search(pattern, _folded(answer)) for pattern in patterns)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
