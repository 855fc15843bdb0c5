"""Which rank owns which positions. Pure arithmetic: every rank can work out every other's share."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from ringattn.attention.work_list import Ints


@dataclass(frozen=True, eq=False)
class Layout:
    """Positions from 0 to `stop`, owned in blocks.

    A rank keeps its positions in rising order; a *row* is an index into that order.
    """

    stop: int
    block_size: int
    ranks: int
    owners: Ints  # a rank for each block

    @cached_property
    def blocks(self) -> list[Ints]:
        """Each rank's."""
        return [np.flatnonzero(self.owners == rank) for rank in range(self.ranks)]

    def size(self, rank: int) -> int:
        return self.row(rank, self.stop)

    def row(self, rank: int, position: int) -> int:
        """How many of the rank's positions lie before `position`."""
        block, offset = divmod(min(max(position, 0), self.stop), self.block_size)
        earlier = int(self.blocks[rank].searchsorted(block)) * self.block_size
        return earlier + offset if offset and self.owners[block] == rank else earlier

    def rows(self, rank: int, positions: range) -> range:
        return range(self.row(rank, positions.start), self.row(rank, positions.stop))

    def runs(self, rank: int, rows: range) -> list[range]:
        """The positions kept in `rows`, as runs of neighbours."""
        if not rows:
            return []
        size = self.block_size
        blocks = self.blocks[rank][rows.start // size : rows[-1] // size + 1]
        gaps = np.flatnonzero(blocks[1:] - blocks[:-1] > 1)
        starts = [int(blocks[0]) * size + rows.start % size, *(blocks[gaps + 1] * size).tolist()]
        stops = [*((blocks[gaps] + 1) * size).tolist(), int(blocks[-1]) * size + rows[-1] % size + 1]
        return list(map(range, starts, stops))

    def owned(self, rank: int, positions: range) -> list[range]:
        """The rank's share of `positions`."""
        return self.runs(rank, self.rows(rank, positions))

    def positions(self, rank: int) -> list[int]:
        return list(chain.from_iterable(self.owned(rank, range(self.stop))))


def one_chunk(length: int, ranks: int) -> Layout:
    """A whole sequence in a single zigzag."""
    block_size = max(1, min(64, length // (16 * ranks)))
    return Layout(length, block_size, ranks, np.array(zigzag(-(-length // block_size), [0] * ranks)))


def zigzag(blocks: int, loads: list[float]) -> list[int]:
    """Owners of one chunk's blocks, such that causal work is even. Adds them to `loads`, blocks a rank.

    Each rank gets an early run and its mirror image among the late ones. The blocks that don't divide
    come first, where they see the fewest keys, and go to the emptiest ranks.
    """
    ranks = len(loads)
    run_blocks, spare = divmod(blocks, 2 * ranks)
    dealt = []
    for _ in range(spare):
        dealt.append(loads.index(min(loads)))
        loads[dealt[-1]] += 1
    outward = [rank for rank in range(ranks) for _ in range(run_blocks)]
    loads[:] = [load + 2 * run_blocks for load in loads]
    return dealt[:ranks] + dealt[ranks:][::-1] + outward + outward[::-1]
