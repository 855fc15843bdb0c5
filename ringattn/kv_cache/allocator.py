"""Rank 0's account of every rank's pages. It hands out numbers, and never touches KV.

Page `n` is page `n // ranks` in the pool of the ring's rank `n % ranks`.
"""

from collections.abc import Sequence
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int32]  # no number occurs twice


class PageAllocator:
    """A page is *used* while a page table refers to it, and *free* once it is neither used nor cached."""

    def __init__(self, ranks: int, pages_per_rank: int) -> None:
        self.ranks, self.pages_per_rank = ranks, pages_per_rank
        self.capacity = ranks * pages_per_rank
        self.references = np.zeros(self.capacity, np.int32)
        self.pins = np.zeros(self.capacity, np.int32)  # of the references, those of documents
        self.cached = np.zeros(self.capacity, np.bool_)
        self.used = np.zeros(ranks, np.int64)  # pages, by rank
        self.free = np.full(ranks, pages_per_rank)
        self.pinned = 0
        # Low numbers go first: they are the device's, and on CPU memory is committed only once it is written.
        self._returned: list[list[int]] = [[] for _ in range(ranks)]  # heaps
        self._untouched = list(range(ranks))

    @property
    def available(self) -> NDArray[np.int64]:
        """Pages that each rank has free, or could free by eviction."""
        return self.pages_per_rank - self.used

    def by_rank(self, pages: Pages) -> NDArray[np.int64]:
        return np.bincount(pages % self.ranks, minlength=self.ranks)

    def held(self, rank: int, resident: int) -> tuple[int, int]:
        """A rank's pages that are not free: in all, and past the first `resident` of its pool."""
        offloaded = slice(resident * self.ranks + rank, self._untouched[rank], self.ranks)
        held_there = self.cached[offloaded] | (self.references[offloaded] > 0)
        return self.pages_per_rank - int(self.free[rank]), int(held_there.sum())

    def allocate(self, owners: Sequence[int]) -> Pages:
        """A free page on each of these ranks, with one reference."""
        pages = np.array([self._take(rank) for rank in owners], np.int32)
        self.free -= self.by_rank(pages)
        assert self.free.min() >= 0, "a rank had no free page"
        self.share(pages)
        return pages

    def share(self, pages: Pages) -> None:
        self.used += self.by_rank(pages[self.references[pages] == 0])
        self.references[pages] += 1

    def release(self, pages: Pages) -> None:
        self.references[pages] -= 1
        unused = pages[self.references[pages] == 0]
        self.used -= self.by_rank(unused)
        self._return(unused[~self.cached[unused]])

    def pin(self, pages: Pages) -> None:
        self.pinned += int(np.count_nonzero(self.pins[pages] == 0))
        self.pins[pages] += 1

    def unpin(self, pages: Pages) -> None:
        self.pins[pages] -= 1
        self.pinned -= int(np.count_nonzero(self.pins[pages] == 0))

    def evict(self, pages: Pages) -> None:
        """Frees cached pages that nobody uses."""
        self.cached[pages] = False
        self._return(pages)

    def adopt(self, pages: Pages) -> None:
        """Tells a new allocator which pages hold KV already. They count as cached."""
        self.cached[pages] = True
        self.free -= self.by_rank(pages)
        rounds = int(pages.max(initial=-1)) // self.ranks + 1
        self._untouched = [rounds * self.ranks + rank for rank in range(self.ranks)]
        gaps = np.flatnonzero(~self.cached[: rounds * self.ranks])
        self._returned = [gaps[gaps % self.ranks == rank].tolist() for rank in range(self.ranks)]

    def _take(self, rank: int) -> int:
        if self._returned[rank]:
            return heappop(self._returned[rank])
        self._untouched[rank] += self.ranks
        return self._untouched[rank] - self.ranks

    def _return(self, pages: Pages) -> None:
        self.free += self.by_rank(pages)
        for page in pages.tolist():
            heappush(self._returned[page % self.ranks], page)
