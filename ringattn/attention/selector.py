"""Gives every rank a summary of each block, and has it choose blocks for its own queries."""

import torch
from torch import Tensor

from ringattn.attention import sparse
from ringattn.attention.backends.contract import SparseAttend
from ringattn.attention.layout import Layout
from ringattn.attention.ring import Fetch, Ring


class Selector:
    """For one sparse step, whose `new` positions are whole blocks and end the layout."""

    def __init__(
        self,
        layout: Layout,
        new: range,
        ring: Ring,
        kernel: SparseAttend,
        kv_heads: int,
        parcel: int,
        threshold: float,
        gradual: bool,
    ) -> None:
        self._ring, self._kernel, self._kv_heads = ring, kernel, kv_heads
        self._threshold, self._gradual = threshold, gradual
        self._size, self._total = layout.block_size, len(layout.owners)
        rows = range(layout.size(ring.transport.rank))
        self._parcels = [rows[first : first + parcel] for first in rows[::parcel]]
        self._held = torch.from_numpy(layout.blocks[ring.transport.rank])
        self._own = self._held[self._held >= new.start // self._size]  # this rank's blocks of queries
        self._visible = int((self._own + 1).sum()) * kv_heads
        self._kept: list[Tensor] = []

    def select(self, q: Tensor, fetch: Fetch, scale: float) -> sparse.Selection | None:
        """All ranks call this together. It gives None to one that has no queries."""
        self._held, self._own = self._held.to(q.device), self._own.to(q.device)
        slots = 1 + sparse.outliers_in(self._size)
        summaries = q.new_zeros(self._total, slots, 2, self._kv_heads, q.shape[2])
        if self._parcels:
            decoded = map(self._ring.encoding.decode, fetch(self._parcels))
            summaries[self._held] = torch.cat([sparse.summarize(kv, self._size) for kv in decoded])
        summaries = self._ring.transport.all_reduce(summaries)
        if not len(q):
            return None
        blocks = sparse.choose(q, self._own, summaries[:, 0, 0], self._threshold, scale, self._gradual)
        self._kept.append((blocks.since < self._size).sum())
        return sparse.Selection(blocks, self._own, summaries[:, 1:].flatten(0, 1), self._kernel)

    def counts(self) -> tuple[int, int]:
        """The pairs of blocks that this rank kept, and those that it could have."""
        return int(sum(self._kept)), self._visible * len(self._kept)
