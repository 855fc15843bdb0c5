"""What every attention kernel offers, and the plain reference that it must match."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# (q [n, heads, dim], k [m, kv_heads, dim], v, causal, scale) -> (out [n, heads, dim], lse [n, heads]).
# Neither side is empty, `causal` implies n == m, and the last dimension is dense.
# `lse` is the natural log-sum-exp of the scaled scores, in fp32.
Attend = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Kernel:
    name: str
    attend: Attend
    # Lengths for which the kernel keeps a plan, longest first. Rectangles are cut to fit them.
    planned_queries: tuple[int, ...] = ()
    planned_keys: tuple[int, ...] = ()

    def cut(self, queries: int, keys: range) -> list[range]:
        pieces = []
        if queries in self.planned_queries:
            for length in self.planned_keys:
                while len(keys) > length:
                    pieces.append(keys[:length])
                    keys = keys[length:]
                if len(keys) == length:
                    break
        return [*pieces, keys]


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The definition, in fp32 with a full score matrix. With `causal`, the last query sees the last key."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("nhd,mhd->hnm", q.float(), k) * scale
    if causal:
        hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("hnm,mhd->nhd", scores.softmax(-1), v), scores.logsumexp(-1).T


def heads_first(x: Tensor) -> Tensor:
    """[tokens, heads, dim] as the [1, heads, tokens, dim] that torch's kernels take."""
    return x[None].transpose(1, 2)
