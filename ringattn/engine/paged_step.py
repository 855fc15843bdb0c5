"""A step that moves queries: every rank runs all new tokens against its own pages, which stay put."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ringattn.attention.backends.paged import PagedKernel
from ringattn.attention.ring import Ring
from ringattn.attention.work_list import Entries, Ints, Readers, WorkList, build_work_list, expand
from ringattn.engine.commands import Append, pages_from
from ringattn.engine.step_inputs import OutputRows, StepInputs, StepModel, output_rows, writes_of
from ringattn.kv_cache.pool import NO_PAGE, Writes
from ringattn.ops.pointwise import merge
from ringattn.ops.transfer import upload

WorkLists = dict[int | None, WorkList[Tensor]]  # by window


class PagedPlan(NamedTuple):
    """One step, on the host."""

    arrays: list[Ints]  # the `StepInputs`, and then a `WorkList` of the resident pages for each window
    output_rows: OutputRows
    readers: Readers
    offloads: bool  # whether any rank has one of the step's pages in host memory
    offloaded_entries: Entries
    offloaded_writes: list[tuple[slice, slice]]


class PagedSteps:
    def __init__(self, model: StepModel, ring: Ring, kernel: PagedKernel) -> None:
        self.model, self.ring, self.kernel = model, ring, kernel
        self.windows = list(dict.fromkeys(model.decoder.arch.windows))

    def plan(self, appends: Sequence[Append]) -> PagedPlan:
        pool, rank, ranks = self.model.pool, self.ring.transport.rank, self.ring.transport.size
        size = pool.shape.page_size
        shared = np.array([append.shared_pages for append in appends])
        readers = Readers([append.positions for append in appends], shared.tolist(), size)

        # Each page of the step once, under the first sequence that reads it.
        own_pages = [pages_from(append.own_pages) for append in appends]
        counts = np.array([len(pages) for pages in own_pages])
        numbers, owners = divmod(np.concatenate(own_pages), ranks)
        first_readers, places = expand(counts)
        entries = Entries(first_readers, shared[first_readers] + places, numbers)
        mine, resident = owners == rank, numbers < pool.resident

        sequence, place = expand(np.array([len(append.tokens) for append in appends]))
        positions = np.array([append.start for append in appends])[sequence] + place
        written = (counts.cumsum() - counts - shared)[sequence] + positions // size  # each token's entry
        rows = output_rows(appends, [[new] for new in readers.positions])
        host = self.model.inputs(
            tokens=np.array([token for append in appends for token in append.tokens]),
            positions=positions,
            rope_lengths=np.array([append.rope_length for append in appends])[sequence],
            pages=np.where(mine[written], numbers[written], NO_PAGE),
            output_rows=rows.rows,
        )
        work = self._work_arrays(readers, entries.where(mine & resident))
        offloaded = entries.where(mine & ~resident)
        return PagedPlan(
            [*host.arrays, *work], rows, readers, not resident.all(), offloaded, host.offloaded_writes
        )

    def run(self, plan: PagedPlan) -> Tensor:
        """The final hidden states at the plan's output rows."""
        pool, entries, staged = self.model.pool, plan.offloaded_entries, []
        for first in range(0, len(entries.pages), pool.parcel_pages):
            parcel = entries.where(slice(first, first + pool.parcel_pages))
            arrays = self._work_arrays(plan.readers, parcel._replace(pages=np.arange(len(parcel.pages))))
            staged.append((parcel.pages, self._work_lists(upload(arrays, pool.device))))
        tensors = upload(plan.arrays, pool.device)
        return self.forward(tensors, bool(plan.output_rows.rows), plan.offloaded_writes, staged)

    def forward(
        self,
        tensors: list[Tensor],
        read: bool,
        offloaded_writes: list[tuple[slice, slice]],
        staged: list[tuple[Ints, WorkLists]],
    ) -> Tensor:
        """From a plan's arrays on the device. It reads nothing back, so a CUDA graph can hold it."""
        count = len(StepInputs._fields)
        inputs = StepInputs(*tensors[:count])
        attention = _PagedAttention(
            self, writes_of(inputs, offloaded_writes), self._work_lists(tensors[count:]), staged
        )
        return self.model.forward(inputs, attention, read, split=True)

    def _work_arrays(self, readers: Readers, entries: Entries) -> list[Ints]:
        lists = (build_work_list(readers, entries, window, self.kernel.split) for window in self.windows)
        return list(chain.from_iterable(lists))

    def _work_lists(self, tensors: list[Tensor]) -> WorkLists:
        count = len(WorkList._fields)
        return {
            window: WorkList(*tensors[index * count :][:count]) for index, window in enumerate(self.windows)
        }


class _PagedAttention(NamedTuple):
    """The decoder's `Attention`: one write and one kernel call a layer, and a call for each staged parcel."""

    steps: PagedSteps
    writes: Writes
    work: WorkLists
    staged: list[tuple[Ints, WorkLists]]  # parcels of offloaded pages

    def store(self, layer: int, kv: Tensor) -> None:
        self.steps.model.pool.store(layer, self.writes, kv)

    def attend(self, layer: int, q: Tensor) -> Tensor:
        pool, attend = self.steps.model.pool, self.steps.kernel.attend
        window, scale = self.steps.model.decoder.arch.windows[layer], q.shape[2] ** -0.5
        partials = attend(q, pool.layers[layer], self.work[window], window, scale)
        if staged := [(pages, work[window]) for pages, work in self.staged if len(work[window].items)]:
            parcels = pool.stage(layer, [pages for pages, _ in staged])
            for parcel, (_, work) in zip(parcels, staged, strict=True):
                more = attend(q, parcel, work, window, scale)
                merge(partials[..., :-1], partials[..., -1], more[..., :-1], more[..., -1])
        return self.steps.ring.join(partials, q.dtype)
