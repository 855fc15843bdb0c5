"""Gives every rank a summary of each block, and has it choose blocks for its own queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn.attention import sparse
from ringattn.attention.backends.contract import SparseAttend
from ringattn.attention.plans import Source, Span
from ringattn.attention.ring import Fetch, Ring
from ringattn.engine.sizing import Sizing


class Selector:
    """For one sparse step. Its spans, and this rank's `runs` of new positions, are whole blocks."""

    def __init__(
        self,
        spans: Sequence[Span],
        runs: list[range],
        ring: Ring,
        sizing: Sizing,
        kernel: SparseAttend,
        gradual: bool,
    ) -> None:
        self._ring, self._sizing, self._kernel, self._gradual = ring, sizing, kernel, gradual
        self._size, rank = sizing.chunking.block_size, ring.transport.rank
        self._total = spans[-1].stop // self._size
        self._sources, held = [], []
        for segment, layout, stop in spans:
            rows = range(layout.row(rank, stop))
            self._sources += [
                Source(segment, rows[first : first + sizing.parcel]) for first in rows[:: sizing.parcel]
            ]
            held += layout.runs(rank, rows)
        self._held, self._own = (
            torch.tensor(
                [position // self._size for run in which for position in run[:: self._size]], dtype=torch.long
            )
            for which in (held, runs)
        )
        self._visible = int((self._own + 1).sum()) * sizing.local.kv_heads
        self._kept: list[Tensor] = []

    def select(self, q: Tensor, fetch: Fetch, scale: float) -> sparse.Selection | None:
        """All ranks call this together. It gives None to one that has no queries."""
        self._held, self._own = self._held.to(q.device), self._own.to(q.device)
        slots = 1 + sparse.outliers_in(self._size)
        summaries = q.new_zeros(self._total, slots, 2, self._sizing.local.kv_heads, q.shape[2])
        if self._sources:
            decoded = map(self._ring.encoding.decode, fetch(self._sources))
            summaries[self._held] = torch.cat([sparse.summarize(kv, self._size) for kv in decoded])
        summaries = self._ring.transport.all_reduce(summaries)
        if not len(q):
            return None
        threshold = self._sizing.options.sparsity or 0
        blocks = sparse.choose(q, self._own, summaries[:, 0, 0], threshold, scale, self._gradual)
        self._kept.append((blocks.since < self._size).sum())
        return sparse.Selection(blocks, self._own, summaries[:, 1:].flatten(0, 1), self._kernel)

    def counts(self) -> list[int]:
        return [int(sum(self._kept)), self._visible * len(self._kept)]
