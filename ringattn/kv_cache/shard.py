"""A sequence's page table, as one rank of the ring sees it."""

from ringattn.attention.layout import Layout
from ringattn.attention.work_list import Ints
from ringattn.kv_cache.allocator import Pages


class Shard:
    def __init__(self, table: Pages, length: int, page_size: int, rank: int, ranks: int) -> None:
        self._numbers, owners = divmod(table, ranks)
        self.rank, self.layout = rank, Layout(length, page_size, ranks, owners)

    @property
    def pages(self) -> Ints:
        """This rank's, by their numbers in its pool."""
        return self._numbers[self.layout.blocks[self.rank]]

    def slots(self, positions: Ints) -> tuple[Ints, Ints]:
        """The page and the offset of each of these positions, which must be this rank's."""
        blocks, offsets = divmod(positions, self.layout.block_size)
        return self._numbers[blocks], offsets
