"""One request's progress, in the shapes of OpenAI's two protocols."""

from abc import ABC, abstractmethod
from typing import Any

from ringattn.engine.request import Request
from ringattn.engine.sampler import Score
from ringattn.tokenizer.detokenizer import Detokenizer

Json = dict[str, Any]


class Choice(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, request: Request) -> None:
        self.index, self.request = index, request
        self._sent = 0
        self.done = False

    def news(self, streamed: bool) -> Json | None:
        """What has come since the last call, if anything. Raises the request's error."""
        request = self.request
        reason = request.finish_reason  # before the pieces: the scheduler sets it last
        new = slice(self._sent, len(request.pieces))
        if request.error:
            raise request.error
        if self.done or (not reason and new.start == new.stop):
            return None
        self._sent, self.done = new.stop, bool(reason)
        return {"index": self.index, **self._fields(new, streamed), "finish_reason": reason}

    @abstractmethod
    def _fields(self, new: slice, streamed: bool) -> Json: ...

    def _spell(self, token: int) -> str | None:
        """None for a token that is no text by itself."""
        tokenizer = self.request.processor.tokenizer
        text = tokenizer.spell(token) if tokenizer else ""
        return text if text and "\ufffd" not in text else None

    def _name(self, token: int) -> str:
        return self._spell(token) or f"token_id:{token}"


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, echo: str | None) -> None:
        super().__init__(index, request)
        self._echo, tokenizer = echo, request.processor.tokenizer
        self._reader = (
            Detokenizer(tokenizer, request.prompt if echo is None else [], []) if tokenizer else None
        )

    def _fields(self, new: slice, streamed: bool) -> Json:
        request, text = self.request, "".join(self.request.pieces[new])
        tokens = request.generated[new]
        scores: list[Score | None] = list(request.scores[new])
        if self._echo is not None and not new.start:
            text, tokens, scores = (
                self._echo + text,
                request.prompt + tokens,
                [None, *request.prompt_scores, *scores],
            )
        if request.top_logprobs is None:
            return {"text": text, "logprobs": None}

        offsets = []
        for token in tokens:
            offsets.append(self._reader.length if self._reader else 0)
            if self._reader:
                self._reader.add(token)
        return {
            "text": text,
            "logprobs": {
                "tokens": [self._name(token) for token in tokens],
                "token_logprobs": [found and found.logprob for found in scores],
                "top_logprobs": [
                    found
                    and {self._name(token): value for token, value in [*found.top, (chosen, found.logprob)]}
                    for chosen, found in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            },
        }


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _fields(self, new: slice, streamed: bool) -> Json:
        request = self.request
        message = {"content": "".join(request.pieces[new])} | ({} if new.start else {"role": "assistant"})
        content = [
            self._entry(token, found.logprob) | {"top_logprobs": [self._entry(*other) for other in found.top]}
            for token, found in zip(request.generated[new], request.scores[new], strict=False)
        ]
        logprobs = None if request.top_logprobs is None else {"content": content}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": list(text.encode()) if text else None,
        }
