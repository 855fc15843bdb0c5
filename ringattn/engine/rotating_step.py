"""One step's view of the cache and the ring: which tokens this rank runs, and what they attend to."""

from functools import partial
from itertools import accumulate

from torch import Tensor

from ringattn.attention.backends.contract import SparseAttend
from ringattn.attention.plans import Plan, Source, Span, plan_in_place, plan_rotation
from ringattn.attention.ring import Ring
from ringattn.attention.selector import Selector
from ringattn.engine.commands import Append, Extend
from ringattn.engine.sizing import Sizing
from ringattn.kv_cache.pool import KVCache


class StepAttention:
    """The model's `Attention` for one command. Plans are made once, and serve every layer."""

    def __init__(
        self, command: Extend, cache: KVCache, ring: Ring, sizing: Sizing, sparse_kernel: SparseAttend | None
    ) -> None:
        self._command, self._cache, self._ring, self._sizing = command, cache, ring, sizing
        self._rank = ring.transport.rank
        # For each append, the positions that this rank runs. Their tokens stand in this order.
        self.runs = [
            self._owned(append, self._rank) if command.rotates else [append.positions]
            for append in command.appends
        ]
        self.first_rows = list(accumulate((sum(map(len, runs)) for runs in self.runs), initial=0))
        self._writes = self._plan_writes()
        self._selector = None
        if command.sparse and sparse_kernel:
            (append,) = command.appends
            self._selector = Selector(
                self._spans(append), self.runs[0], ring, sizing, sparse_kernel, gradual=bool(append.targets)
            )
        self._plans = {window: self._plan(window) for window in set(sizing.arch.windows)}

    def store(self, layer: int, kv: Tensor) -> None:
        for target, first in self._writes:
            self._cache.store(layer, target, kv[first : first + len(target.rows)])

    def attend(self, layer: int, q: Tensor) -> Tensor:
        arch = self._sizing.arch
        window, fetch, scale = arch.windows[layer], partial(self._cache.fetch, layer), arch.head_dim**-0.5
        selection = self._selector.select(q, fetch, scale) if self._selector and not window else None
        return self._ring.attend(q, self._plans[window], fetch, scale, selection)

    def block_counts(self) -> list[int]:
        """In a sparse step: the pairs of blocks that this rank kept, and those that it could have."""
        return self._selector.counts() if self._selector else [0, 0]

    def _spans(self, append: Append) -> list[Span]:
        return [Span(segment, self._cache.segments[segment].layout, stop) for segment, stop in append.path]

    def _owned(self, append: Append, rank: int) -> list[range]:
        layout = self._spans(append)[-1].layout
        return layout.runs(rank, layout.rows(rank, append.positions))

    def _plan_writes(self) -> list[tuple[Source, int]]:
        """Where the KV that this rank owns goes, and its first row among the step's tokens."""
        writes = []
        for append, first_row in zip(self._command.appends, self.first_rows, strict=False):
            segment, layout, _ = self._spans(append)[-1]
            for run in [append.positions] if self._command.rotates else self._owned(append, self._rank):
                target = Source(segment, layout.rows(self._rank, run))
                writes.append((target, first_row + run.start - append.positions.start))
        return writes

    def _plan(self, window: int | None) -> Plan:
        appends, sizing = self._command.appends, self._sizing
        if self._command.rotates:
            (append,) = appends
            queries = [self._owned(append, rank) for rank in range(sizing.ranks)]
            return plan_rotation(
                self._spans(append),
                queries,
                append.positions,
                self._rank,
                window,
                sizing.parcel,
                new_apart=bool(window or not self._selector),
            )
        sequences = [(self._spans(append), append.positions) for append in appends]
        return plan_in_place(sequences, self._rank, window, sizing.tokens_per_read)
