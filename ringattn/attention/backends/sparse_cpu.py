"""Block-sparse attention on CPU. Each block of queries gathers its keys, so a skipped block costs nothing."""

import math

import torch
from torch import Tensor

from ringattn.attention.backends.contract import NO_KEYS, OWN_BLOCK, Blocks
from ringattn.attention.backends.cpu import HEADROOM, TRUSTED_SUMS, exp_scores, guess_shift, to_heads, to_rows
from ringattn.ops.dtypes import has_onednn

_LEAST_SUM = math.exp(-76)  # lower than for dense tiles, since the guess may come from a key that is not read


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """It works item by item: one block of one KV head's queries."""
    dtype = q.dtype if has_onednn(q.dtype) else torch.float32
    size, (count, heads, dim), kv_heads = blocks.size, q.shape, k.shape[1]
    group, since = heads // kv_heads, blocks.since.flatten(0, 1)
    rows, head_keys = to_rows(q.to(dtype), kv_heads, scale), k.transpose(0, 1).to(dtype).contiguous()
    queries = rows.view(len(since), -1, dim).unbind()
    minus_shift = guess_shift(rows, head_keys, group, causal=False).view(len(since), -1)
    # A column of ones beside the values makes their product give the weights' sum as well.
    head_values = head_keys.new_ones(kv_heads, len(k), dim + 1)
    head_values[..., :dim] = v.transpose(0, 1)
    keys, values = (x.view(kv_heads, since.shape[1], -1).unbind() for x in (head_keys, head_values))

    row_in_block = torch.arange(size).repeat_interleave(group)
    diagonal = (torch.arange(size)[:, None] <= row_in_block).to(dtype)
    if blocks.outliers:  # nearly all are read, so the others are zeroed instead
        read, sees = since > 0, since.amax(1, keepdim=True) > row_in_block
    else:
        read, sees = since < size, since.amin(1, keepdim=True) <= row_in_block
    picks = read.nonzero()[:, 1].split(read.sum(1).tolist())
    ends_in_own = (since == OWN_BLOCK).any(1).tolist()  # no later block is read
    totals = rows.new_zeros(len(since), dim + 1, size * group)

    def visible(item: int) -> Tensor:
        """[blocks that it takes, 1, rows]"""
        if blocks.outliers:
            return since[item, :, None, None] > row_in_block
        return since[item, picks[item], None, None] <= row_in_block

    def compute(item: int, exact_shift: bool = False) -> None:
        head = item * kv_heads // len(since)
        if blocks.outliers:
            taken, taken_values = keys[head], values[head] * read[item, :, None]
        else:
            taken, taken_values = (
                keys[head].index_select(0, picks[item]),
                values[head].index_select(0, picks[item]),
            )
        if exact_shift:
            scores = taken.view(len(taken), -1, dim).float() @ queries[item].float().T + visible(item).log()
            if ends_in_own[item]:
                scores[-1] += diagonal.log()
            minus_shift[item] = -HEADROOM - scores.amax((0, 1)).nan_to_num(neginf=0)
        weights = exp_scores(taken.view(-1, dim), queries[item], minus_shift[item])
        if ends_in_own[item]:
            weights[-size:] *= diagonal
        if blocks.gradual:
            weights.view(len(taken), -1, size * group).mul_(visible(item).to(dtype))
        torch.mm(taken_values.view(-1, dim + 1).T, weights, out=totals[item])

    for item in read.any(1).nonzero().flatten().tolist():
        compute(item)
    sums = totals[:, dim]
    for item in (sees & ((sums < _LEAST_SUM) | (sums > TRUSTED_SUMS[1]))).any(1).nonzero().flatten().tolist():
        compute(item, exact_shift=True)

    lse = torch.where(sees, sums.float().log() - minus_shift, NO_KEYS).view(kv_heads, -1)
    out = totals[:, :dim] / torch.where(sees, sums, 1)[:, None]
    out = torch.stack([item.T.contiguous() for item in out]).view(kv_heads, -1, dim)
    return to_heads(out, count), to_heads(lse, count)
