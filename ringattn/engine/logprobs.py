"""Log-probabilities of tokens, with the likeliest alternatives."""

from typing import NamedTuple

import torch
from torch import Tensor


class Score(NamedTuple):
    logprob: float  # under the model itself, before processors, temperature and truncation
    top: list[tuple[int, float]]  # the likeliest tokens at this place, with theirs

    @classmethod
    def from_row(cls, row: list[float], top: int) -> "Score":
        """From a row of `score_table`, which may list more than `top` alternatives."""
        listed = len(row) // 2
        tokens, logprobs = row[1 : 1 + listed], row[1 + listed :]
        return cls(row[0], list(zip(map(int, tokens), logprobs, strict=True))[:top])


def score_table(logprobs: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row of `logprobs`: its token's, the `top` likeliest tokens, and theirs."""
    best, best_tokens = logprobs.topk(min(top, logprobs.shape[1]))
    return torch.cat((logprobs.gather(1, tokens[:, None]).double(), best_tokens.double(), best.double()), 1)
