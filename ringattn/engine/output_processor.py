"""From one request's steps to its deltas: its text, when it ends, and its figures."""

import logging
import math
import time
from collections import deque
from random import Random

from torch import Tensor

from ringattn.engine.logprobs import Score
from ringattn.engine.outputs import Delta, Stats
from ringattn.engine.sampler import Draw, SamplerRow, not_finite
from ringattn.engine.sequence import Sequence
from ringattn.errors import InputError, RequestError
from ringattn.tokenizer.detokenizer import Detokenizer
from ringattn.tokenizer.inputs import InputProcessor

log = logging.getLogger(__name__)


class OutputProcessor:
    """Whatever fails in here ends this request, and no other."""

    def __init__(self, sequence: Sequence, processor: InputProcessor) -> None:
        self.sequence, request = sequence, sequence.request
        self._random = _generator(request.sampling.seed, request.choice)
        self._uniforms: deque[float] = deque()  # one for each coming token, whichever step draws it
        self._seen: Tensor | None = None
        self._eos_tokens = set() if request.sampling.ignore_eos else processor.eos_tokens
        self._detokenizer = None
        if processor.tokenizer:
            self._detokenizer = Detokenizer(processor.tokenizer, request.prompt.last, request.sampling.stops)
        self._prefilled = self._blocks_kept = self._blocks_visible = 0
        self._first_token_at: float | None = None

    def sampler_rows(self, draft: tuple[int, ...]) -> list[SamplerRow]:
        """For the next token, and for the one after each token of the draft."""
        while len(self._uniforms) <= len(draft):
            self._uniforms.append(1 - self._random.random())
        request, generated = self.sequence.request, self.sequence.generated
        return [
            SamplerRow(request, generated, self._uniforms[count], self._seen, draft[:count])
            for count in range(len(draft) + 1)
        ]

    def record(
        self, stop: int, scores: list[Score], blocks: tuple[int, int], draw: Draw | Exception | None
    ) -> Delta:
        """A step has run the sequence's tokens up to position `stop`."""
        sequence = self.sequence
        self._prefilled = max(self._prefilled, min(stop, sequence.prompt_length))
        self._blocks_kept += blocks[0]
        self._blocks_visible += blocks[1]
        sequence.scored_tokens += len(scores)
        if not all(math.isfinite(score.logprob) for score in scores):
            return self.fail(not_finite())
        if isinstance(draw, Exception):
            return self.fail(draw)
        if draw is None:
            reason = "length" if stop == sequence.length else None  # it asks for no tokens
            return Delta(
                sequence.request, self._stats(reason), prompt_scores=tuple(scores), finish_reason=reason
            )
        try:
            text, reason = self._add_token(draw)
        except Exception as error:
            return self.fail(error)
        own_scores = (draw.score,) if draw.score else ()
        return Delta(
            sequence.request, self._stats(reason), (draw.token,), text, own_scores, tuple(scores), reason
        )

    def end(self, reason: str) -> Delta:
        """The answer stands as it is."""
        text = self._detokenizer.finish() if self._detokenizer else ""
        return Delta(self.sequence.request, self._stats(reason), text=text, finish_reason=reason)

    def fail(self, error: Exception) -> Delta:
        if not isinstance(error, InputError | RequestError):
            log.error("A request has failed. The others go on.", exc_info=error)
            failure = RequestError(f"This request has failed with {type(error).__name__}: {error}")
            failure.__cause__ = error
            return self.fail(failure)
        return Delta(self.sequence.request, self._stats("error"), finish_reason="error", error=error)

    def _add_token(self, draw: Draw) -> tuple[str, str | None]:
        """The text that it releases, and the finish reason if it ends the answer."""
        sequence, detokenizer, token = self.sequence, self._detokenizer, draw.token
        sequence.generated.append(token)
        self._uniforms.popleft()
        self._seen = draw.seen
        self._first_token_at = self._first_token_at or time.perf_counter()
        is_eos = token in self._eos_tokens
        text = detokenizer.add(token) if detokenizer and not is_eos else ""
        if is_eos or (detokenizer and detokenizer.stopped):
            reason = "stop"
        elif len(sequence.generated) >= sequence.max_tokens:
            reason = "length"
        else:
            return text, None
        return text + detokenizer.finish() if detokenizer else text, reason

    def _stats(self, finish_reason: str | None) -> Stats:
        cached = self.sequence.cached_tokens or 0
        return Stats(
            prefilled_tokens=max(self._prefilled, cached),
            cached_tokens=cached,
            generated_tokens=len(self.sequence.generated),
            blocks_kept=self._blocks_kept,
            blocks_visible=self._blocks_visible,
            first_token_at=self._first_token_at,
            finished_at=time.perf_counter() if finish_reason else None,
        )


def _generator(seed: int | None, choice: int) -> Random:
    """Another one for each seed and choice. `Random` would drop a number's sign."""
    return Random(seed if seed is None or (seed >= 0 and choice == 0) else f"{seed:x} {choice}")
