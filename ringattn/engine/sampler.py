"""From logits to a token, and to log-probabilities."""

from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.config.sampling import SamplingOptions


class Score(NamedTuple):
    logprob: float  # under the model itself, before temperature and truncation
    top: list[tuple[int, float]]  # the likeliest tokens at this place, with theirs

    @classmethod
    def of(cls, logprob: float, top: list[list]) -> "Score":
        """From its JSON form."""
        return cls(logprob, [(token, value) for token, value in top])


def sample(logits: Tensor, options: SamplingOptions, random: Random) -> int:
    """One token from fp32 `logits` [vocabulary]. A request's own `random` keeps it apart from its batch."""
    if options.temperature < 1e-5:
        return int(logits.argmax())
    tokens = None
    if options.top_k > 0 or options.top_p < 1:
        logits, tokens = logits.topk(min(options.top_k, len(logits)) if options.top_k > 0 else len(logits))
    mass = (logits.double() / options.temperature).softmax(-1).cumsum(-1)
    if options.top_p < 1:
        mass = mass[: int(torch.searchsorted(mass, options.top_p)) + 1]
    index = int(torch.searchsorted(mass, mass[-1] * (1 - random.random())))
    return index if tokens is None else int(tokens[index])


def score(logits: Tensor, tokens: list[int], top: int) -> list[Score]:
    """Scores of `tokens` under fp32 `logits` [len(tokens), vocabulary]."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, indices = logprobs.topk(min(top, logits.shape[1]))
    return [
        Score(logprob, list(zip(best, best_logprobs, strict=True)))
        for logprob, best, best_logprobs in zip(chosen, indices.tolist(), values.tolist(), strict=True)
    ]
