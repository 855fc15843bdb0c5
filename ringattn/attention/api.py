"""Ring attention alone, for people with their own model."""

from typing import Any

import torch
from torch import Tensor

from ringattn.attention.backends.choice import choose_kernel
from ringattn.attention.layout import Layout, one_chunk
from ringattn.attention.plans import plan_whole
from ringattn.attention.ring import Ring, fetch_from
from ringattn.distributed.transport import Transport
from ringattn.errors import InputError
from ringattn.ops.encoding import Encoding
from ringattn.ops.pointwise import pointwise_for

_PARCEL = 32768


def shard(x: Tensor, dim: int = 1, group: Any = None) -> Tensor:
    """This rank's part of a whole sequence. `shard(torch.arange(length), dim=0)` gives its positions."""
    transport = Transport.over(group)
    return x.index_select(
        dim, _positions(one_chunk(x.shape[dim], transport.size), transport.rank).to(x.device)
    )


def unshard(x: Tensor, dim: int = 1, group: Any = None) -> Tensor:
    """The whole sequence, on every rank, from each rank's part."""
    transport = Transport.over(group)
    rows = x.movedim(dim, 0)
    layout = _agreed_layout(rows, True, transport)
    padded = rows.new_zeros(max(map(layout.size, range(transport.size))), *rows.shape[1:])
    padded[: len(rows)] = rows
    whole = rows.new_empty(layout.stop, *rows.shape[1:])
    for rank, part in enumerate(transport.all_gather(padded)):
        whole[_positions(layout, rank)] = part[: layout.size(rank)]
    return whole.movedim(0, dim)


@torch.no_grad()
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    group: Any = None,
    backend: str = "auto",
) -> Tensor:
    """Exact attention over a sequence that `shard` spread over `group`. Inference only.

    `q` is [batch, tokens, heads, dim]; `k` and `v` are [batch, tokens, kv_heads, dim]. With `window`,
    a query sees that many keys, its own included. Returns this rank's output, shaped like `q`.
    """
    if window is not None and (window < 1 or not causal):
        raise InputError("window must be at least 1, and needs causal=True.")
    transport = Transport.over(group)
    fits = (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.dtype == k.dtype == v.dtype
        and (q.shape[:2], q.shape[3]) == (k.shape[:2], k.shape[3])
        and 0 not in (q.shape[0], *q.shape[2:], k.shape[2])
        and q.shape[2] % k.shape[2] == 0
    )
    # The batch joins the heads: [tokens, batch * heads, dim].
    kv = (
        torch.stack((k.transpose(0, 1), v.transpose(0, 1)), 1).flatten(2, 3).contiguous()
        if fits
        else q.flatten()
    )
    layout = _agreed_layout(kv, fits, transport)
    queries = q.detach().transpose(0, 1).flatten(1, 2).contiguous()

    plan = plan_whole(layout, transport.rank, _PARCEL, causal, window)
    kernel = choose_kernel(backend, q.device, q.dtype, q.shape[2], k.shape[2], q.shape[3])
    ring = Ring(transport, kernel, pointwise_for(q.device, q.dtype), Encoding(q.dtype))
    out = ring.attend(queries, plan, fetch_from(kv), scale or q.shape[3] ** -0.5)
    return out.contiguous().unflatten(1, (q.shape[0], q.shape[2])).transpose(0, 1)


def _positions(layout: Layout, rank: int) -> Tensor:
    return torch.tensor(layout.positions(rank), dtype=torch.long)


def _agreed_layout(rows: Tensor, fits: bool, transport: Transport) -> Layout:
    """The layout that the ranks' shards add up to. Any rank's mistake is raised on all of them."""
    facts = torch.tensor([len(rows), rows.shape[1:].numel() * rows.itemsize, fits], device=rows.device)
    counts, widths, fitting = transport.all_gather(facts).T.tolist()
    if not all(fitting):
        raise InputError(
            "q must be [batch, tokens, heads, dim], and k and v [batch, tokens, kv_heads, dim], "
            "all of one dtype, with heads a multiple of kv_heads. Only tokens may be 0."
        )
    layout = one_chunk(sum(counts), transport.size)
    if counts != [layout.size(rank) for rank in range(transport.size)] or len(set(widths)) > 1:
        raise InputError(
            f"Shards of {counts} tokens and {widths} bytes a token did not come from ringattn.shard."
        )
    return layout
