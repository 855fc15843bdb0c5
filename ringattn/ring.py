"""The attention loop: start the transfer, attend, merge in fp32, wait."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ringattn.kernels.contract import Kernel
from ringattn.kernels.encoding import Encoding
from ringattn.kernels.pointwise import Pointwise
from ringattn.schedule import Mask, Plan, Source, Tile
from ringattn.transport import Transport

Fetch = Callable[[list[Source]], Iterator[Tensor]]  # this rank's KV as stored: [tokens, 2, kv_heads, width]
Partial = tuple[Tensor, Tensor]  # output [queries, heads, dim] and log-sum-exp [queries, heads]


def fetch_from(kv: Tensor) -> Fetch:
    return lambda sources: (kv[rows.start : rows.stop] for _, rows in sources)


class Ring:
    def __init__(
        self, transport: Transport, kernel: Kernel, pointwise: Pointwise, encoding: Encoding
    ) -> None:
        self.transport, self.kernel, self.encoding = transport, kernel, encoding
        self._pointwise = pointwise
        self._buffers: Tensor | None = None  # two parcels: one is read while the other fills

    def attend(self, q: Tensor, plan: Plan, fetch: Fetch, scale: float) -> Tensor:
        """Attention of this rank's queries [tokens, heads, dim] over the KV of all ranks."""
        partial: Partial | None = None
        own = fetch([step.source for step in plan.steps if step.source])
        for index, step in enumerate(plan.steps):
            if step.source:
                kv = next(own)
            if step.exchanges:
                incoming = self._buffer(index % 2, kv, plan)[: step.receive]
                wait = self.transport.pass_on(kv[: step.send], incoming)
            readable = self.encoding.decode(kv) if step.tiles else kv
            for tile in step.tiles:
                partial = self._add_tile(partial, q, readable, tile, scale)
            if step.exchanges:
                wait()
                kv = incoming

        out, lse = partial or _nothing_seen(q)
        if plan.gathers and self.transport.size > 1:
            partials = self.transport.all_gather(torch.cat((out.float(), lse[..., None]), -1))
            out = self._pointwise.merge_ranks(partials)
        return out.to(q.dtype)

    def _buffer(self, which: int, like: Tensor, plan: Plan) -> Tensor:
        tokens = max(step.receive for step in plan.steps)
        if self._buffers is None or self._buffers.shape[1] < tokens:
            self._buffers = None  # freed before its successor is made
            self._buffers = like.new_empty(2, tokens, *like.shape[1:])
        return self._buffers[which]

    def _add_tile(
        self, partial: Partial | None, q: Tensor, kv: Tensor, tile: Tile, scale: float
    ) -> Partial | None:
        rows = slice(tile.queries.start, tile.queries.stop)
        for keys in self.kernel.cut(len(tile.queries), tile.keys) if tile.mask is Mask.FULL else [tile.keys]:
            queries, block = q[rows], kv[keys.start : keys.stop]
            if tile.mask is Mask.MIRRORED:  # read backwards, it is a causal square
                queries, block = queries.flip(0), block.flip(0)
            out, lse = self.kernel.attend(
                queries, block[:, 0], block[:, 1], tile.mask is not Mask.FULL, scale
            )
            if tile.mask is Mask.MIRRORED:
                out, lse = out.flip(0), lse.flip(0)

            if partial is None and len(out) == len(q):
                partial = out, lse.contiguous()
            else:
                total, total_lse = partial or _nothing_seen(q)
                partial = total.float(), total_lse
                self._pointwise.merge(partial[0][rows], total_lse[rows], out.contiguous(), lse.contiguous())
        return partial


def _nothing_seen(q: Tensor) -> Partial:
    return q.new_zeros(q.shape, dtype=torch.float32), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
