"""One prompt on its way to an answer."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from torch import Tensor

from ringattn.config.sampling import SamplingOptions
from ringattn.engine.sampler import Score, sample, score
from ringattn.errors import InputError
from ringattn.tokenizer.detokenizer import Detokenizer
from ringattn.tokenizer.inputs import InputProcessor


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end-of-sequence token, if one ended the answer
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those whose KV was reused
    ttft_s: float  # seconds from submission to the first token
    total_s: float
    blocks_kept: float | None = None  # the share, within the part of the prompt that was prefilled sparsely


@dataclass(eq=False)
class Request:
    """Written by the scheduler alone, which calls `notify` after each change. Anyone may `cancel`."""

    processor: InputProcessor
    prompt: list[int]
    options: SamplingOptions
    top_logprobs: int | None = None  # with a number, tokens are scored, and that many alternatives listed
    score_from: int | None = None  # the first prompt token to score, at least 1
    pin: str | None = None  # the name under which the prompt's KV is kept from eviction
    notify: Callable[[], None] = lambda: None

    generated: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # the text that each token released, then any rest
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    prefilled: int = 0
    cached_tokens: int = 0
    block_counts: tuple[int, int] = (0, 0)  # kept, and in all
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: Exception | None = None
    cancelled: bool = False
    submitted_at: float = 0.0
    first_token_at: float | None = None
    finished_at: float | None = None

    def __post_init__(self) -> None:
        # An answer ends at the limit. A prompt that fills it still has a valid next token.
        self.max_tokens = min(
            self.options.max_tokens, max(1, self.processor.max_model_len - len(self.prompt))
        )
        self._random = Random(self.options.seed)
        tokenizer = self.processor.require_tokenizer() if self.options.stops else self.processor.tokenizer
        self._text = Detokenizer(tokenizer, self.prompt, self.options.stops) if tokenizer else None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def final_length(self) -> int:
        """The most tokens that need KV. The answer's last token is never run."""
        return len(self.prompt) + max(self.max_tokens - 1, 0)

    @property
    def blocks_kept(self) -> float | None:
        kept, total = self.block_counts
        return kept / total if total else None

    def tokens(self, positions: range) -> list[int]:
        first, stop = (max(0, position - len(self.prompt)) for position in (positions.start, positions.stop))
        return self.prompt[positions.start : positions.stop] + self.generated[first:stop]

    def start_clock(self) -> None:
        self.submitted_at = time.perf_counter()

    def cancel(self) -> None:
        self.cancelled = True

    def add_prompt_scores(self, scores: list[Score]) -> None:
        self._require_numbers(sum(found.logprob for found in scores))
        self.prompt_scores += scores

    def add_token(self, logits: Tensor) -> str | None:
        """Samples the next token. Returns the finish reason if that ends the answer."""
        self._require_numbers(float(logits.max()))
        token = sample(logits, self.options, self._random)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.top_logprobs is not None:
            self.scores += score(logits[None], [token], self.top_logprobs)
        self.generated.append(token)

        ended = token in self.processor.eos_tokens and not self.options.ignore_eos
        piece = self._text.add(token) if self._text and not ended else ""
        stopped = ended or (self._text and self._text.stopped)
        reason = "stop" if stopped else "length" if len(self.generated) >= self.max_tokens else None
        self.pieces.append(piece + self._text.finish() if reason and self._text else piece)
        return reason

    def end_early(self) -> None:
        """The answer stands as it is, since the cache has no room for more."""
        self.pieces.append(self._text.finish() if self._text else "")
        self.finish("length")

    def finish(self, reason: str, error: Exception | None = None) -> None:
        self.finished_at, self.error = time.perf_counter(), error
        self.finish_reason = reason
        self.notify()

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason and self.finished_at
        return Completion(
            text="".join(self.pieces),
            token_ids=self.generated,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            ttft_s=(self.first_token_at or self.finished_at) - self.submitted_at,
            total_s=self.finished_at - self.submitted_at,
            blocks_kept=self.blocks_kept,
        )

    def _require_numbers(self, value: float) -> None:
        if not math.isfinite(value):
            raise InputError(
                "The model's output is not finite. float16 overflows on some models: try --dtype bfloat16 "
                "or float32. Otherwise the weights are damaged."
            )
