"""Attention on CPU: torch's fused kernel, and a faster one built from oneDNN's matrix products."""

import math

import torch
from torch import Tensor

from ringattn.attention.backends.contract import Kernel, heads_first

_TILE_ROWS = 384
_TILE_KEYS = 4096
_FEW_ROWS = 128  # below this, transposing V costs more than it saves
HEADROOM = 60.0
TRUSTED_SUMS = (math.exp(-68), math.exp(-12))


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        heads_first(q), heads_first(k), heads_first(v), 0.0, causal, scale=scale
    )
    return out[0].transpose(0, 1), lse[0].T


def torch_cpu() -> Kernel:
    return Kernel("torch-cpu", _fused)


def to_rows(q: Tensor, kv_heads: int, scale: float) -> Tensor:
    """Scaled queries as [kv_heads, tokens x group, dim], so that a group's heads share each product."""
    return (q * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def to_heads(rows: Tensor, tokens: int) -> Tensor:
    """From [kv_heads, tokens x group, ...] back to [tokens, heads, ...]."""
    return rows.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def _plain(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """For a token or two and few keys, where the fixed cost of each oneDNN call outweighs its speed."""
    scores = torch.bmm(to_rows(q.float(), k.shape[1], scale), k.float().permute(1, 2, 0))
    weights = scores.softmax(-1)
    out, lse = torch.bmm(weights, v.float().transpose(0, 1)), scores.amax(-1) - weights.amax(-1).log()
    return to_heads(out, len(q)), to_heads(lse, len(q))


def guess_shift(rows: Tensor, head_keys: Tensor, group: int, causal: bool) -> Tensor:
    """What to add to each row's scores, going by a few of its keys, to bring the largest near -HEADROOM."""
    if not causal:
        return -HEADROOM - (head_keys[:, :: max(1, (head_keys.shape[1] - 1) // 15)] @ rows.mT).amax(1)
    # The first key and the row's own: both are visible.
    own = (rows.unflatten(1, (-1, group)) * head_keys[:, :, None]).sum(-1).flatten(1)
    return -HEADROOM - torch.maximum(own, (rows @ head_keys[:, :1].mT)[..., 0])


def exp_scores(k: Tensor, q: Tensor, minus_shift: Tensor) -> Tensor:
    """exp(k q^T - shift), [keys, rows], in one pass over fp32 accumulators.

    oneDNN can end a product with a sigmoid but not with an exponential. Below -12 the two agree
    to 6e-6, and they underflow only at -87, which leaves a wide window for a row's largest score.
    """
    if not torch.backends.mkldnn.is_available():
        return torch.addmm(minus_shift, k, q.T).sigmoid()
    return torch.ops.mkldnn._linear_pointwise.default(k, q, minus_shift, "sigmoid", [], "")


def _tiled(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Each row's shift is guessed from a few keys; the row's sum then proves the guess good."""
    (count, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    if not causal and count * group <= 32 and k.numel() < 2**17:
        return _plain(q, k, v, scale)
    if keys * max(count * group, 32) < 2**14:
        return _fused(q, k, v, causal, scale)
    rows, head_keys, head_values = to_rows(q, kv_heads, scale), k.transpose(0, 1), v.transpose(0, 1)
    minus_shift = guess_shift(rows, head_keys, group, causal)

    if count * group < _FEW_ROWS and not causal:
        weights = torch.stack(
            [exp_scores(*head).T for head in zip(head_keys, rows, minus_shift, strict=True)]
        )
        sums = weights.sum(-1, dtype=torch.float32)
        out = list(weights @ head_values / sums[..., None])
    else:
        totals = _weighted_sums(rows, head_keys, head_values, minus_shift, group, causal)
        sums = totals[:, dim]
        # torch transposes fastest in the narrow type, one matrix at a time.
        out = [head.T.contiguous() for head in (totals[:, :dim] / sums[:, None]).to(q.dtype)]

    least, most = sums.aminmax()
    if not TRUSTED_SUMS[0] < float(least) <= float(most) < TRUSTED_SUMS[1]:
        return _fused(q, k, v, causal, scale)
    return torch.cat([head.view(count, group, dim) for head in out], 1), to_heads(
        sums.log() - minus_shift, count
    )


def _weighted_sums(
    rows: Tensor, k: Tensor, v: Tensor, minus_shift: Tensor, group: int, causal: bool
) -> Tensor:
    """[kv_heads, dim + 1, rows] in fp32: the unnormalised output, and under it the sum of the weights."""
    kv_heads, keys, dim = k.shape
    strip = 128 if causal else _TILE_ROWS // group or 1  # tokens; a causal strip lies within one key tile
    visible = torch.ones(strip, strip, dtype=k.dtype).triu().repeat_interleave(group, 1) if causal else None
    totals = torch.zeros(kv_heads, dim + 1, rows.shape[1])
    for head in range(kv_heads):
        for first_key in range(0, keys, _TILE_KEYS):
            tile_keys = k[head, first_key : first_key + _TILE_KEYS].contiguous()
            tile_values = k.new_ones(dim + 1, len(tile_keys))
            tile_values[:dim] = v[head, first_key : first_key + _TILE_KEYS].contiguous().T
            for first in range(first_key if causal else 0, rows.shape[1] // group, strip):
                span = slice(first * group, (first + strip) * group)
                seen = first + strip - first_key if causal else _TILE_KEYS
                weights = exp_scores(tile_keys[:seen], rows[head, span], minus_shift[head, span])
                if visible is not None and seen <= _TILE_KEYS:
                    diagonal = weights[seen - strip :]
                    diagonal *= visible[: len(diagonal), : diagonal.shape[1]]
                totals[head, :, span] += tile_values[:, :seen] @ weights
    return totals


def onednn() -> Kernel:
    return Kernel("onednn", _tiled)
