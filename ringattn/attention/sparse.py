"""What a block of queries reads in sparse prefill: some key blocks whole, and the outliers of the others.

The choice is made against summaries of the whole sequence, so it does not depend on the ranks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringattn.attention.backends.contract import OWN_BLOCK, Blocks, SparseAttend

SCORES_AT_ONCE = 2**24
_NEAREST = 9  # blocks that are always kept, a query's own included. So is the first
_STRIDE = 4  # every so many queries vote


def outliers_in(size: int) -> int:
    return max(1, size // 32)


def summarize(kv: Tensor, size: int) -> Tensor:
    """[blocks, 1 + outliers, 2, kv_heads, dim]: each block's mean key, then the KV of its outliers.

    Those are the keys least like the mean. They draw much of the attention that a distant block gets.
    """
    blocks = kv.unflatten(0, (-1, size))
    keys = blocks[:, :, :1]
    mean = keys.mean(1, keepdim=True)
    picks = (keys * mean).sum(-1, keepdim=True).topk(outliers_in(size), 1, largest=False).indices
    outliers = blocks.gather(1, picks.expand(-1, -1, 2, -1, kv.shape[-1]))
    return torch.cat((mean.expand(-1, -1, 2, -1, -1), outliers), 1)


def choose(q: Tensor, own: Tensor, means: Tensor, threshold: float, scale: float, gradual: bool) -> Blocks:
    """For queries that fill the blocks `own`, given each block's mean key: [blocks, kv_heads, dim].

    A block is kept once its share of a KV group's attention to the means, averaged over the queries so far,
    reaches `threshold`. With `gradual`, only the queries from there on see it, so none gains from later text.
    """
    size, (total, kv_heads, dim) = len(q) // len(own), means.shape
    voters = (
        (q.unflatten(0, (-1, size))[:, ::_STRIDE] * scale).unflatten(2, (kv_heads, -1)).permute(2, 0, 1, 3, 4)
    )
    votes = voters.shape[2]
    # The first few votes count as a quarter of all, or one query alone could keep any block.
    needed = threshold * torch.arange(1, votes + 1, device=q.device).clamp(min=votes // 4)[:, None]
    distance = own[:, None] - torch.arange(total, device=q.device)
    at_once, firsts = max(1, SCORES_AT_ONCE // (votes * q.shape[1] * total)), []
    for rows, earlier in zip(voters.split(at_once, 1), (distance > 0).split(at_once), strict=True):
        scores = torch.bmm(rows.reshape(kv_heads, -1, dim), means.permute(1, 2, 0)).view(
            *rows.shape[:4], total
        )
        shares = (scores + earlier.log().to(q.dtype)[:, None, None]).softmax(-1, dtype=torch.float32).mean(3)
        reached, first = (shares.cumsum(2) >= needed).max(2)
        firsts.append(torch.where(reached, first * _STRIDE if gradual else 0, size))
    since = torch.cat(firsts, 1).masked_fill(distance < _NEAREST, 0).masked_fill(distance < 0, size)
    since[..., 0] = 0
    return Blocks(since.masked_fill(distance == 0, OWN_BLOCK), size, gradual)


@dataclass(frozen=True)
class Selection:
    blocks: Blocks  # this rank's blocks of queries against every block of the sequence
    own: Tensor
    outliers: Tensor  # [blocks x outliers, 2, kv_heads, dim]
    kernel: SparseAttend

    def attend_outliers(self, q: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Those of the earlier blocks that a query does not see whole."""
        since = self.blocks.since
        later = torch.arange(since.shape[2], device=q.device) >= self.own[:, None]
        blocks = self.blocks._replace(
            since=since.masked_fill(later, 0), outliers=outliers_in(self.blocks.size)
        )
        return self.kernel(q, self.outliers[:, 0], self.outliers[:, 1], scale, blocks)

    def attend(self, q: Tensor, kv: Tensor, positions: list[range], scale: float) -> tuple[Tensor, Tensor]:
        """The blocks that were chosen among those of `kv`, which holds these `positions`."""
        size = self.blocks.size
        since = torch.cat(
            [self.blocks.since[..., run.start // size : run.stop // size] for run in positions], 2
        )
        return self.kernel(q, kv[:, 0], kv[:, 1], scale, self.blocks._replace(since=since))
