"""One request's deltas, in the shapes of OpenAI's two protocols."""

from abc import ABC, abstractmethod
from typing import Any

from ringattn.engine.logprobs import Score
from ringattn.engine.outputs import Delta, RequestOutput, Stats
from ringattn.engine.request import Request
from ringattn.tokenizer.detokenizer import Detokenizer
from ringattn.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index, self.request, self._tokenizer = index, request, tokenizer
        self.stats, self.finished = Stats(), False
        self._unsent, self._begun = RequestOutput(request), False

    def add(self, delta: Delta) -> None:
        """Raises the request's error."""
        self._unsent.add(delta)
        self.stats, self.finished = delta.stats, delta.finish_reason is not None

    def news(self, streamed: bool) -> Json | None:
        """What has come since the last call, if anything."""
        new = self._unsent
        if not new.token_ids and not new.finish_reason:
            return None
        fields = self._fields(new, streamed)
        self._unsent, self._begun = RequestOutput(self.request), True
        return {"index": self.index, **fields, "finish_reason": new.finish_reason}

    @abstractmethod
    def _fields(self, new: RequestOutput, streamed: bool) -> Json: ...

    def _spell(self, token: int) -> str | None:
        """None for a token that is no text by itself."""
        text = self._tokenizer.spell(token) if self._tokenizer else ""
        return text if text and "\ufffd" not in text else None

    def _name(self, token: int) -> str:
        return self._spell(token) or f"token_id:{token}"


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, echo: str | None) -> None:
        super().__init__(index, request, tokenizer)
        self._echo = echo
        previous = request.prompt.last if echo is None else None
        self._reader = Detokenizer(tokenizer, previous, []) if tokenizer else None

    def _fields(self, new: RequestOutput, streamed: bool) -> Json:
        echoes = self._echo is not None and not self._begun
        text = f"{self._echo}{new.text}" if echoes else new.text
        if self.request.top_logprobs is None:
            return {"text": text, "logprobs": None}

        tokens = self.request.prompt.tolist() + new.token_ids if echoes else new.token_ids
        scores: list[Score | None] = [None, *new.prompt_scores, *new.scores] if echoes else [*new.scores]
        logprobs = {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [found.logprob if found else None for found in scores],
            "top_logprobs": [
                self._alternatives(token, found) if found else None
                for token, found in zip(tokens, scores, strict=True)
            ],
            "text_offset": [self._offset(token) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, chosen: int, score: Score) -> dict[str, float]:
        return {self._name(token): logprob for token, logprob in [*score.top, (chosen, score.logprob)]}

    def _offset(self, next_token: int) -> int:
        if not self._reader:
            return 0
        offset = self._reader.length
        self._reader.add(next_token)
        return offset


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _fields(self, new: RequestOutput, streamed: bool) -> Json:
        message = {"content": new.text} | ({} if self._begun else {"role": "assistant"})
        content = [
            self._entry(token, found.logprob) | {"top_logprobs": [self._entry(*other) for other in found.top]}
            for token, found in zip(new.token_ids, new.scores, strict=False)
        ]
        logprobs = None if self.request.top_logprobs is None else {"content": content}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": list(text.encode()) if text else None,
        }
