"""What comes back from the engine core: a delta for each token or step of prefill, and their sum."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ringattn.engine.logprobs import Score
from ringattn.engine.request import Request
from ringattn.errors import RingattnError


class Stats(NamedTuple):
    """A request's totals so far."""

    prefilled_tokens: int = 0  # of the prompt, reused or computed
    cached_tokens: int = 0
    generated_tokens: int = 0
    blocks_kept: int = 0  # pairs of blocks that sparse prefill read
    blocks_visible: int = 0  # and those that it chose from
    first_token_at: float | None = None
    finished_at: float | None = None

    @property
    def kept_share(self) -> float | None:
        return self.blocks_kept / self.blocks_visible if self.blocks_visible else None


class Delta(NamedTuple):
    request: Request
    stats: Stats
    token_ids: tuple[int, ...] = ()
    text: str = ""
    scores: tuple[Score, ...] = ()  # of `token_ids`, if the request asks for them
    prompt_scores: tuple[Score, ...] = ()
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"; no delta follows
    error: RingattnError | None = None

    @classmethod
    def failed(cls, request: Request, error: RingattnError) -> "Delta":
        """For a request that the core cannot end itself, since it refused it or has lost it."""
        return cls(request, Stats(), finish_reason="error", error=error)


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


@dataclass
class RequestOutput:
    """Deltas added up, by whoever receives them."""

    request: Request
    stats: Stats = field(default_factory=Stats)
    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, delta: Delta) -> None:
        """Raises the request's error."""
        if delta.error:
            raise delta.error
        self.stats, self.finish_reason = delta.stats, delta.finish_reason
        self.token_ids += delta.token_ids
        self.pieces.append(delta.text)
        self.scores += delta.scores
        self.prompt_scores += delta.prompt_scores

    def completion(self) -> Completion:
        stats, arrived_at = self.stats, self.request.arrived_at
        assert self.finish_reason and stats.finished_at
        return Completion(
            text=self.text,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=stats.cached_tokens,
            ttft_s=(stats.first_token_at or stats.finished_at) - arrived_at,
            total_s=stats.finished_at - arrived_at,
            blocks_kept=stats.kept_share,
        )
