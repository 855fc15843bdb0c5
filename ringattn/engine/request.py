"""What an interface asks of the engine core."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ringattn.config.sampling import SamplingOptions
from ringattn.tokenizer.token_ids import TokenIds

# Changes one request's fp32 logits [vocabulary] in place, given the tokens of its answer so far.
# Those may end in a draft that proves wrong, so it must keep nothing from call to call.
LogitsProcessor = Callable[[Sequence[int], Tensor], None]


@dataclass(frozen=True, eq=False)
class Request:
    """It never changes, so any thread may hold it. The object itself identifies the request."""

    prompt: TokenIds
    sampling: SamplingOptions
    top_logprobs: int | None = None  # with a number, tokens are scored, and that many alternatives listed
    score_from: int | None = None  # the first prompt token to score, at least 1
    logits_processors: tuple[LogitsProcessor, ...] = ()
    pins: bool = False  # the prompt's KV stays after the request has finished, until it is aborted
    call: Hashable = field(default_factory=object)  # equal for the requests of one call, which share a turn
    choice: int = 0  # among the answers to one prompt, which draw independently from one seed
    arrived_at: float = field(default_factory=time.perf_counter)
