"""The attention loop: start the transfer, attend, merge in fp32, wait."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ringattn.attention.backends.contract import Kernel
from ringattn.attention.plans import Hop, Mask
from ringattn.attention.sparse import Selection
from ringattn.distributed.transport import Transport
from ringattn.ops.encoding import Encoding
from ringattn.ops.pointwise import Pointwise

Fetch = Callable[[list[range]], Iterator[Tensor]]  # rows of this rank's KV: [tokens, 2, kv_heads, width]
Partial = tuple[Tensor, Tensor]  # output [queries, heads, dim] and log-sum-exp [queries, heads]


def fetch_from(kv: Tensor) -> Fetch:
    return lambda parcels: (kv[rows.start : rows.stop] for rows in parcels)


class Ring:
    def __init__(
        self, transport: Transport, kernel: Kernel, pointwise: Pointwise, encoding: Encoding
    ) -> None:
        self.transport, self.kernel, self.encoding = transport, kernel, encoding
        self._pointwise = pointwise
        self._buffers: Tensor | None = None  # two parcels: one is read while the other fills

    def attend(
        self, q: Tensor, plan: list[Hop], fetch: Fetch, scale: float, selection: Selection | None = None
    ) -> Tensor:
        """Attention of this rank's queries [tokens, heads, dim] over the KV of all ranks, which rotates."""
        partial: Partial | None = None
        if selection:
            partial = self._merged(None, q, slice(None), *selection.attend_outliers(q, scale))
        own = fetch([hop.own_rows for hop in plan if hop.own_rows is not None])
        largest = max((hop.receive for hop in plan), default=0)
        for index, hop in enumerate(plan):
            if hop.own_rows is not None:
                kv = next(own)
            if hop.exchanges:
                incoming = self._buffer(index % 2, kv, largest)[: hop.receive]
                wait = self.transport.pass_on(kv[: hop.send], incoming)
            for rows, out, lse in self._compute(q, kv, hop, scale, selection):
                partial = self._merged(partial, q, rows, out, lse)
            if hop.exchanges:
                wait()
                kv = incoming
        out, _ = partial or _nothing_seen(q)
        return out.to(q.dtype)

    def join(self, partials: Tensor, dtype: torch.dtype) -> Tensor:
        """The output of queries that all ranks hold, from each one's [tokens, heads, dim + 1] over its KV."""
        return self._pointwise.merge_ranks(self.transport.all_gather(partials), dtype)

    def _buffer(self, which: int, like: Tensor, tokens: int) -> Tensor:
        if self._buffers is None or self._buffers.shape[1] < tokens:
            self._buffers = None  # freed before its successor is made
            self._buffers = like.new_empty(2, tokens, *like.shape[1:])
        return self._buffers[which]

    def _compute(
        self, q: Tensor, stored: Tensor, hop: Hop, scale: float, selection: Selection | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Rows of the queries, with their output and log-sum-exp over some of the hop's keys."""
        if not hop.tiles:
            return
        kv = self.encoding.decode(stored)
        if selection:
            yield slice(None), *selection.attend(q, kv, hop.keys, scale)
            return
        for queries, keys, mask in hop.tiles:
            rows, (k, v) = slice(queries.start, queries.stop), kv[keys.start : keys.stop].unbind(1)
            if mask is Mask.MIRRORED:  # read backwards, it is a causal square
                out, lse = self.kernel.attend(q[rows].flip(0), k.flip(0), v.flip(0), True, scale)
                yield rows, out.flip(0), lse.flip(0)
            else:
                yield rows, *self.kernel.attend(q[rows], k, v, mask is Mask.CAUSAL, scale)

    def _merged(self, partial: Partial | None, q: Tensor, rows: slice, out: Tensor, lse: Tensor) -> Partial:
        if partial is None and len(out) == len(q):
            return out, lse.contiguous()
        total, total_lse = partial or _nothing_seen(q)
        total = total.float()
        self._pointwise.merge(total[rows], total_lse[rows], out.contiguous(), lse.contiguous())
        return total, total_lse


def _nothing_seen(q: Tensor) -> Partial:
    return q.new_zeros(q.shape, dtype=torch.float32), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
