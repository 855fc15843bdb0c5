"""What every attention kernel offers, and the plain reference that it must match."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# (q [n, heads, dim], k [m, kv_heads, dim], v, causal, scale) -> (out [n, heads, dim], lse [n, heads]).
# Neither side is empty, `causal` implies n == m, and the last dimension is dense.
# `lse` is the natural log-sum-exp of the scaled scores, in fp32.
Attend = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]

NO_KEYS = (
    -1e30
)  # the `lse` of a query that sees no key, whose `out` is 0. Finite, so that merging gives no NaN


OWN_BLOCK = -1


class Blocks(NamedTuple):
    """Which keys a query sees, when both come in blocks of `size`."""

    # [kv_heads, query blocks, key blocks]: the first query of its block that sees these keys.
    # `size` is for none, and OWN_BLOCK for the queries' own keys, which they see causally.
    since: Tensor
    size: int
    gradual: bool  # if not, `since` holds no other values than these two and 0
    outliers: int = 0  # if so, a block of keys has only this many, and the queries before `since` see them

    def sees(self, kv_head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """For indices that broadcast."""
        row, since = (
            query % self.size,
            self.since[kv_head, query // self.size, key // (self.outliers or self.size)],
        )
        if self.outliers:
            return row < since
        return row >= torch.where(since == OWN_BLOCK, key % self.size, since)


SparseAttend = Callable[[Tensor, Tensor, Tensor, float, Blocks], tuple[Tensor, Tensor]]  # as `Attend`


class Shape(NamedTuple):
    queries: int
    keys: int
    causal: bool


@dataclass(frozen=True)
class Kernel:
    name: str
    attend: Attend
    planned: tuple[Shape, ...] = ()  # to run at start-up, since the kernel makes a plan for each


def reference(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, blocks: Blocks | None = None
) -> tuple[Tensor, Tensor]:
    """The definition, in fp32 with a full score matrix. With `causal`, the last query sees the last key."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("nhd,mhd->hnm", q.float(), k) * scale
    if causal:
        hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    if blocks:
        heads, queries, keys = (torch.arange(count, device=q.device) for count in scores.shape)
        kv_heads = heads[:, None, None] * len(blocks.since) // len(heads)
        scores = scores.masked_fill(~blocks.sees(kv_heads, queries[:, None], keys), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    return torch.einsum("hnm,mhd->nhd", weights, v), scores.logsumexp(-1).T.clamp(min=NO_KEYS)


def tolerance(dtype: torch.dtype) -> float:
    """A kernel's results must differ from the reference by less."""
    return 1e-3 if dtype == torch.float32 else 5e-2


def heads_first(x: Tensor) -> Tensor:
    """[tokens, heads, dim] as the [1, heads, tokens, dim] that torch's kernels take."""
    return x[None].transpose(1, 2)
