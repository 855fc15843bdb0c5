"""One request's deltas, in the shapes of OpenAI's two protocols."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from ringattn.engine.logprobs import Score
from ringattn.engine.outputs import Delta, Stats
from ringattn.engine.request import Request
from ringattn.server.encoded import Encoded, add_items, escaped
from ringattn.tokenizer.detokenizer import Detokenizer
from ringattn.tokenizer.token_ids import TokenIds
from ringattn.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]
Columns = defaultdict[str, bytearray]  # the lists within `logprobs`, by name

_SPELLED_AT_ONCE = 256  # tokens, between which other threads get their turn


class Speller:
    """How tokens are listed beside their scores."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.text = cache(self._text)

    def name(self, token: int) -> str:
        return self.text(token) or f"token_id:{token}"

    def _text(self, token: int) -> str | None:
        """None for a token that is no text by itself."""
        text = self.tokenizer.spell(token) if self.tokenizer else ""
        return text if text and "\ufffd" not in text else None


class _TextScores:
    """Lists the scored tokens of a completion's text, of which `offset` characters come before them."""

    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, speller: Speller, previous: int | None, offset: int, text: str = "") -> None:
        """`text` is a prompt as it was sent, in which control tokens may be spelled."""
        self._name, self._tokenizer, self._start, self._text = speller.name, speller.tokenizer, offset, text
        self._reader = Detokenizer(speller.tokenizer, previous, []) if speller.tokenizer else None

    def add(self, columns: Columns, tokens: Sequence[int], scores: Sequence[Score | None]) -> None:
        lists: tuple[list[Any], ...] = (
            [self._name(token) for token in tokens],
            [score and score.logprob for score in scores],
            [score and self._alternatives(token, score) for token, score in zip(tokens, scores, strict=True)],
            [self._offset(token) for token in tokens],
        )
        for name, items in zip(self.names, lists, strict=True):
            add_items(columns[name], items)

    def _alternatives(self, chosen: int, score: Score) -> dict[str, float]:
        return {self._name(token): logprob for token, logprob in [*score.top, (chosen, score.logprob)]}

    def _offset(self, next_token: int) -> int:
        if not self._reader or not self._tokenizer:
            return 0
        offset = self._start + self._reader.length
        self._reader.add(next_token)
        if not self._tokenizer.is_text(next_token) and self._text.startswith(self._name(next_token), offset):
            self._start += len(self._name(next_token))
        return offset


class Echo:
    """A prompt with which its `n` choices begin. One of them has it scored, for all."""

    def __init__(self, speller: Speller, prompt: TokenIds, text: str, scored: bool) -> None:
        self.text, self.characters = escaped(text), len(text)
        self.columns = Columns(bytearray)
        self._prompt, self._scores = prompt, _TextScores(speller, None, 0, text)
        self._listed = 0 if scored else len(prompt)
        if scored:
            self.add([None])  # nothing predicts the first token

    @property
    def complete(self) -> bool:
        return self._listed == len(self._prompt)

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.columns.values()))

    def add(self, scores: Sequence[Score | None]) -> None:
        """It may take long, and may run on another thread."""
        for first in range(0, len(scores), _SPELLED_AT_ONCE):
            some = scores[first : first + _SPELLED_AT_ONCE]
            tokens = self._prompt.between(self._listed, self._listed + len(some)).tolist()
            self._scores.add(self.columns, tokens, some)
            self._listed += len(some)


class Choice(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, request: Request, speller: Speller, echo: Echo | None = None) -> None:
        self.index, self.request, self.echo, self._speller = index, request, echo, speller
        self.stats = Stats()
        self.finish_reason: str | None = None
        self._begun = self._has_news = False
        self._text, self._columns = bytearray(), Columns(bytearray)  # of what is unsent

    @property
    def size(self) -> int:
        """Bytes that wait to be sent, without the echo."""
        return len(self._text) + sum(map(len, self._columns.values()))

    def add(self, delta: Delta) -> None:
        self.stats, self.finish_reason = delta.stats, delta.finish_reason
        self._has_news |= bool(delta.token_ids or delta.finish_reason)
        self._text += escaped(delta.text)
        if delta.scores:
            self._add_scores(delta)

    def news(self, streamed: bool) -> Json | None:
        """What has come since the last call, if anything."""
        if not self._has_news or (self.echo and not self.echo.complete):
            return None
        news = {"index": self.index, **self._fields(streamed), "finish_reason": self.finish_reason}
        self._text, self._columns = bytearray(), Columns(bytearray)
        self._begun, self._has_news = True, False
        return news

    @abstractmethod
    def _add_scores(self, delta: Delta) -> None: ...

    @abstractmethod
    def _fields(self, streamed: bool) -> Json: ...


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, speller: Speller, echo: Echo | None) -> None:
        super().__init__(index, request, speller, echo)
        self._scores = _TextScores(speller, request.prompt.last, echo.characters if echo else 0)

    def _add_scores(self, delta: Delta) -> None:
        self._scores.add(self._columns, delta.token_ids, delta.scores)

    def _fields(self, streamed: bool) -> Json:
        echo = None if self._begun else self.echo
        text = Encoded.string(echo.text if echo else b"", self._text)
        if self.request.top_logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            name: Encoded.array(echo.columns[name] if echo else b"", self._columns[name])
            for name in _TextScores.names
        }
        return {"text": text, "logprobs": logprobs}


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _add_scores(self, delta: Delta) -> None:
        entries = [
            self._entry(token, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for token, score in zip(delta.token_ids, delta.scores, strict=True)
        ]
        add_items(self._columns["content"], entries)

    def _fields(self, streamed: bool) -> Json:
        message = {"content": Encoded.string(self._text)} | ({} if self._begun else {"role": "assistant"})
        scored = self.request.top_logprobs is not None
        logprobs = {"content": Encoded.array(self._columns["content"])} if scored else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._speller.text(token)
        return {
            "token": self._speller.name(token),
            "logprob": logprob,
            "bytes": list(text.encode()) if text else None,
        }
