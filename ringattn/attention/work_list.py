"""What a step that moves queries reads: items of (query rows, run of pages), planned once for all layers.

Rows that share pages stand in one item, so a document is read once for all its questions. A long run
is split over the device's cores. Each item gives a *partial*, an output and a log-sum-exp, for each of
its rows, and a row's partials are then merged.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

ITEM_FIELDS = 5
_LEAST_KEYS = 256  # a run is not split into shorter pieces, whose partials would cost more than their keys


class WorkList[Array](NamedTuple):
    """Of int32: numpy's on the host, tensors on the device. Any may be padded with zeros, for no work."""

    items: Array  # flat [items, ITEM_FIELDS]: first row, rows, first entry, entries, first partial
    pages: Array  # [entries]: a page's number in the pool
    page_starts: Array  # [entries]: the position of its first token
    positions: Array  # [rows]: each query's position
    partials: Array  # the partials' numbers, grouped by row
    partial_spans: Array  # flat [rows, 2]: where a row's group starts in `partials`, and its length


class Readers(NamedTuple):
    """The sequences of a step, in the order of their rows. Those that share pages are neighbours."""

    positions: Sequence[range]  # of each one's new tokens
    shared_blocks: Sequence[int]  # how many pages its table has in common with that of the one before
    block_size: int


class Entries(NamedTuple):
    """Pages that a rank can read now, each once, sorted by their first reader and then by block."""

    readers: Ints
    blocks: Ints
    pages: Ints

    def where(self, chosen: NDArray[np.bool_] | slice) -> "Entries":
        return Entries(self.readers[chosen], self.blocks[chosen], self.pages[chosen])


class Split(NamedTuple):
    """How a kernel wants its work cut."""

    rows: int  # most query rows in an item
    items: int  # about this many items of equal size keep the device busy

    def capacities(self, rows: int, pages: int) -> WorkList[int]:
        """The longest arrays that a step of this many rows can need, from a pool of this many pages."""
        # Each run of pages that a row reads has fewer readers than the run before it.
        unsplit = rows * (rows + 1) // 2 + rows
        items = 2 * rows + unsplit // self.rows + self.items
        partials = unsplit + self.items * min(rows, self.rows)
        return WorkList(items * ITEM_FIELDS, pages, pages, rows, partials, 2 * rows)


def build_work_list(readers: Readers, entries: Entries, window: int | None, split: Split) -> WorkList[Ints]:
    positions = [position for new in readers.positions for position in new]
    tiles = np.array(list(_tiles(readers, positions, window, split.rows)), np.int64).reshape(-1, 5)
    first_rows, row_counts, first_readers, first_blocks, stop_blocks = tiles.T

    # One sorted key for (reader, block) finds each tile's entries.
    keys = (entries.readers.astype(np.int64) << 32) + entries.blocks
    first_entries = keys.searchsorted((first_readers << 32) + first_blocks)
    entry_counts = keys.searchsorted((first_readers << 32) + stop_blocks) - first_entries

    longest = max(-(-int(entry_counts.sum()) // split.items), -(-_LEAST_KEYS // readers.block_size))
    piece_counts = -(-entry_counts // longest)
    tile, piece = expand(piece_counts)
    starts = piece * entry_counts[tile] // piece_counts[tile]
    stops = (piece + 1) * entry_counts[tile] // piece_counts[tile]
    rows = row_counts[tile]
    items = (first_rows[tile], rows, first_entries[tile] + starts, stops - starts, rows.cumsum() - rows)

    item, row_in_item = expand(rows)
    row_of_partial = first_rows[tile[item]] + row_in_item
    partial_counts = np.bincount(row_of_partial, minlength=len(positions))
    return WorkList(
        items=np.stack(items, 1).ravel(),
        pages=entries.pages,
        page_starts=entries.blocks * readers.block_size,
        positions=np.array(positions),
        partials=row_of_partial.argsort(kind="stable"),
        partial_spans=np.stack((partial_counts.cumsum() - partial_counts, partial_counts), 1).ravel(),
    )


def _tiles(
    readers: Readers, positions: list[int], window: int | None, most_rows: int
) -> Iterator[tuple[int, int, int, int, int]]:
    """Rows that read one run of blocks: first row, rows, first reader, first block and stop block."""
    first_rows = list(accumulate(map(len, readers.positions), initial=0))
    for group, blocks in _shared_runs(readers):
        stop_row = first_rows[group.stop]
        for first_row in range(first_rows[group.start], stop_row, most_rows):
            queries = positions[first_row : min(first_row + most_rows, stop_row)]
            oldest = min(queries) - window + 1 if window else 0
            first_block = max(blocks.start, oldest // readers.block_size)
            stop_block = min(blocks.stop, max(queries) // readers.block_size + 1)
            if first_block < stop_block:
                yield first_row, len(queries), group.start, first_block, stop_block


def _shared_runs(readers: Readers) -> Iterator[tuple[range, range]]:
    """Each group of sequences, with the blocks that all of them and no others read."""
    shared = [*readers.shared_blocks, 0]
    for first, new in enumerate(readers.positions):
        stop_block = new[-1] // readers.block_size + 1
        stop = first + 1
        while stop_block > shared[first]:  # earlier blocks belong to a group that begins further up
            first_block = max(shared[stop], shared[first])
            if first_block < stop_block:
                yield range(first, stop), range(first_block, stop_block)
                stop_block = first_block
            stop += 1


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 1], whose each element is, [0, 0, 1], and its place there, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
