"""One rank's pages. They are reserved once; which of them hold what is rank 0's business."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.work_list import Ints
from ringattn.kv_cache.offload import Stager, host_tensor
from ringattn.ops.encoding import Encoding

NO_PAGE = -1  # for a token whose KV belongs to another rank


class PageShape(NamedTuple):
    layers: int
    page_size: int
    kv_heads: range  # this rank's, among the model's
    head_dim: int


class Writes(NamedTuple):
    """Where a step's new tokens go."""

    pages: Tensor  # [tokens], on the device
    offsets: Tensor
    offloaded: list[tuple[slice, slice]]  # runs of tokens that go to host memory, with their slots there


class PageList(NamedTuple):
    """A rank's pages of one sequence, in order."""

    numbers: Ints
    on_device: Tensor


def empty_pages(count: int, shape: PageShape, encoding: Encoding, device: torch.device) -> Tensor:
    """One layer's [pages, page size, 2, kv_heads, width]. On CPU, a head's tokens in a page lie together."""
    size = (count, shape.page_size, 2, len(shape.kv_heads), encoding.width(shape.head_dim))
    order = (0, 2, 3, 1, 4) if device.type == "cpu" else (0, 1, 2, 3, 4)
    return torch.empty_permuted(size, order, dtype=encoding.stored_dtype, device=device)


class PagePool:
    """The first `resident` pages are on the device, and any further ones in host memory."""

    def __init__(
        self,
        shape: PageShape,
        encoding: Encoding,
        device: torch.device,
        resident: int,
        offloaded: int,
        parcel: int,
    ) -> None:
        self.shape, self.encoding, self.device, self.resident = shape, encoding, device, resident
        self.pages = resident + offloaded
        # One page more takes the writes that this rank does not keep, so that all steps write alike.
        self.spare_page = resident
        self.layers = [empty_pages(resident + 1, shape, encoding, device) for _ in range(shape.layers)]
        page, dtype = self.layers[0].shape[1:], encoding.stored_dtype
        self._host = [host_tensor((offloaded, *page), dtype, device) for _ in range(shape.layers)]
        self.parcel_pages = parcel // shape.page_size + 1  # a parcel may begin within a page
        self._stager = Stager((self.parcel_pages if offloaded else 0, *page), dtype, device)

    def plan_writes(self, pages: Ints, offsets: Ints) -> tuple[Ints, list[tuple[slice, slice]]]:
        """Each token's page on the device, and the runs of `Writes.offloaded`."""
        tokens = np.flatnonzero(pages >= self.resident)
        slots = (pages[tokens] - self.resident) * self.shape.page_size + offsets[tokens]
        runs = [
            (slice(tokens[first], tokens[stop - 1] + 1), slice(slots[first], slots[stop - 1] + 1))
            for first, stop in _runs(tokens, slots)
        ]
        return np.where((pages == NO_PAGE) | (pages >= self.resident), self.spare_page, pages), runs

    def store(self, layer: int, writes: Writes, kv: Tensor) -> None:
        stored = self.encoding.encode(kv)
        self.layers[layer].index_put_((writes.pages, writes.offsets), stored)
        for tokens, slots in writes.offloaded:
            self._host[layer].flatten(0, 1)[slots].copy_(stored[tokens], non_blocking=True)

    def copy_page(self, source: int, target: int) -> None:
        for layer in range(self.shape.layers):
            self._pages(layer, target, 1).copy_(self._pages(layer, source, 1))

    def gather(self, layer: int, pages: PageList, parcels: list[range]) -> Iterator[Tensor]:
        """Each parcel of a sequence's rows, as [tokens, 2, kv_heads, width] on the device."""
        size = self.shape.page_size
        spans = [slice(rows.start // size, -(-rows.stop // size)) for rows in parcels]
        if pages.numbers.max(initial=-1) >= self.resident:
            gathered = self.stage(layer, [pages.numbers[span] for span in spans])
        else:
            gathered = (self.layers[layer].index_select(0, pages.on_device[span]) for span in spans)
        for rows, whole_pages in zip(parcels, gathered, strict=True):
            yield whole_pages.flatten(0, 1)[rows.start % size :][: len(rows)]

    def stage(self, layer: int, parcels: list[Ints]) -> Iterator[Tensor]:
        """Each list of at most `parcel_pages` pages, from either memory, as a small pool on the device."""

        def pieces(pages: Ints) -> list[Tensor]:
            apart = pages + (pages >= self.resident).astype(pages.dtype)  # no run crosses between memories
            return [self._pages(layer, int(pages[first]), stop - first) for first, stop in _runs(apart)]

        return self._stager.stream(map(pieces, parcels))

    def read(self, pages: Ints, offsets: Ints) -> Tensor:
        """These tokens as they are stored, in host memory: [layers, tokens, 2, kv_heads, width]."""
        kv = self._host[0].new_empty(self.shape.layers, len(pages), *self.layers[0].shape[2:])
        for memory, tokens, slots in self._by_memory(pages, offsets):
            for layer, stored in enumerate(memory):
                kv[layer, tokens] = stored[slots].cpu()
        return kv

    def write(self, pages: Ints, offsets: Ints, kv_heads: range, kv: Tensor) -> None:
        """The reverse of `read`, for some of this rank's heads."""
        first = kv_heads.start - self.shape.kv_heads.start
        for memory, tokens, slots in self._by_memory(pages, offsets):
            for layer, stored in enumerate(memory):
                stored[:, :, :, first : first + len(kv_heads)][slots] = kv[layer, tokens].to(stored.device)

    def _pages(self, layer: int, first: int, count: int) -> Tensor:
        if first < self.resident:
            return self.layers[layer][first : first + count]
        return self._host[layer][first - self.resident :][:count]

    def _by_memory(
        self, pages: Ints, offsets: Ints
    ) -> Iterator[tuple[list[Tensor], Tensor, tuple[Tensor, ...]]]:
        """Each memory's layers, which of the tokens lie there, and their pages and offsets within it."""
        offloaded = pages >= self.resident
        for memory, here, first in ((self.layers, ~offloaded, 0), (self._host, offloaded, self.resident)):
            if here.any():
                slots = np.stack((pages[here] - first, offsets[here]))
                on_device = torch.from_numpy(slots).to(memory[0].device, torch.long)
                yield memory, torch.from_numpy(np.flatnonzero(here)), on_device.unbind()


def _runs(*arrays: Ints) -> list[tuple[int, int]]:
    """The stretches of indices over which all of `arrays` count up by one."""
    if not len(arrays[0]):
        return []
    breaks = np.flatnonzero((np.diff(arrays) != 1).any(0)) + 1
    return list(pairwise([0, *breaks.tolist(), len(arrays[0])]))
