"""Which rank owns which positions. Pure arithmetic: every rank can work out every other's share."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby

# With sparse prefill, these many blocks at a prompt's start and at its end stay exact.
_EXACT_FIRST, _EXACT_LAST = 32, 2


@dataclass(frozen=True)
class Layout:
    """Positions [start, stop), owned in blocks that are aligned to position 0.

    A rank stores its positions in rising order; a *row* is an index into that order.
    """

    start: int
    stop: int
    block_size: int
    ranks: int
    owners: list[int]  # a rank for each block, from the one that holds `start`

    @cached_property
    def _runs(self) -> list[list[range]]:
        runs: list[list[range]] = [[] for _ in range(self.ranks)]
        position = self.start // self.block_size * self.block_size
        for owner, blocks in groupby(self.owners):
            end = position + len(list(blocks)) * self.block_size
            runs[owner].append(range(max(position, self.start), min(end, self.stop)))
            position = end
        return runs

    @cached_property
    def _first_rows(self) -> list[list[int]]:
        return [[0, *accumulate(map(len, runs))] for runs in self._runs]

    def size(self, rank: int) -> int:
        return self._first_rows[rank][-1]

    def owner(self, position: int) -> int:
        return self.owners[position // self.block_size - self.start // self.block_size]

    def row(self, rank: int, position: int) -> int:
        """How many of the rank's positions lie before `position`."""
        index = bisect_right(self._runs[rank], position, key=lambda run: run.start) - 1
        if index < 0:
            return 0
        run = self._runs[rank][index]
        return self._first_rows[rank][index] + min(position, run.stop) - run.start

    def rows(self, rank: int, positions: range) -> range:
        return range(self.row(rank, positions.start), self.row(rank, positions.stop))

    def runs(self, rank: int, rows: range) -> list[range]:
        """The positions stored in `rows`, as runs of neighbours."""
        pieces = (
            run[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            for run, first in zip(self._runs[rank], self._first_rows[rank], strict=False)
        )
        return [piece for piece in pieces if piece]

    def positions(self, rank: int) -> list[int]:
        return list(chain.from_iterable(self._runs[rank]))

    def until(self, stop: int) -> "Layout":
        blocks = -(-stop // self.block_size) - self.start // self.block_size if stop > self.start else 0
        return Layout(self.start, stop, self.block_size, self.ranks, self.owners[:blocks])

    def joined(self, rest: "Layout") -> "Layout":
        """This layout and the one that begins where it ends."""
        owners = self.owners + rest.owners[bool(self.stop % self.block_size) :]
        return Layout(self.start, rest.stop, self.block_size, self.ranks, owners)

    def as_list(self) -> list[object]:
        return [self.start, self.stop, self.block_size, self.ranks, self.owners]


@dataclass(frozen=True)
class Chunking:
    """How a prompt is cut into steps, and how each step's blocks are dealt to the ranks."""

    ranks: int
    block_size: int
    chunk_size: int  # tokens a rank
    query_threshold: int
    sparse: bool = False

    @property
    def chunk_tokens(self) -> int:
        """Tokens of a whole chunk: two equal runs of blocks for each rank."""
        pair = 2 * self.block_size
        return -(-self.chunk_size // pair) * pair * self.ranks

    @property
    def batch_tokens(self) -> int:
        """Most prompt tokens in a step that moves queries."""
        return max(self.query_threshold, self.block_size * (_EXACT_LAST if self.sparse else 1))

    def sparse_span(self, prompt_length: int) -> range:
        """The positions whose attention is sparse. They are whole blocks, and the same on any ring."""
        first, stop = _EXACT_FIRST, -(-prompt_length // self.block_size) - _EXACT_LAST
        if not self.sparse or stop < first + first // 4:  # too few to repay the choosing
            stop = first
        return range(first * self.block_size, stop * self.block_size)

    def next_stop(self, position: int, prompt_length: int) -> int:
        """Where the step that starts at `position` ends.

        The prompt's end is a step of its own, as only that one needs the last layer's output.
        Chunks are counted back from there, which puts the ragged one first, where imbalance costs least.
        """
        if span := self.sparse_span(prompt_length):
            edge = next((edge for edge in (span.start, span.stop) if position < edge), None)
        else:
            unit = min(self.block_size, 64)  # every rank runs the last step's tokens, so they are few
            edge = (prompt_length - 1) // unit * unit
            edge = edge if position < edge and prompt_length - position > self.query_threshold else None
        if edge is None:
            return prompt_length
        return edge - (edge - position - 1) // self.chunk_tokens * self.chunk_tokens

    def rotates(self, step: range, prompt_length: int) -> bool:
        large = len(step) > self.query_threshold or self.ranks == 1
        return step.stop < prompt_length and (large or step.start in self.sparse_span(prompt_length))

    def fullest(self, prompt_length: int, stop: int) -> int:
        """The most tokens that any rank holds of a cold sequence."""
        return max(map(self.lay_out([], prompt_length, stop).size, range(self.ranks)))

    def longest(self, capacity: int) -> int:
        """The longest cold sequence that fits when each rank holds `capacity` tokens."""
        return capacity if self.ranks == 1 else capacity // self.block_size * self.block_size * self.ranks

    def causal_work(self, length: int) -> list[int]:
        """Query-key pairs that each rank computes for a cold prompt."""
        layout = self.lay_out([], length, length)
        work, position = [0] * self.ranks, 0
        while position < length:
            step = range(position, position := self.next_stop(position, length))
            for rank in range(self.ranks):
                if self.rotates(step, length):  # the rank's queries, against every key before them
                    runs = layout.runs(rank, layout.rows(rank, step))
                    work[rank] += sum(len(run) * (run.start + run.stop + 1) // 2 for run in runs)
                else:  # every query, against the rank's keys
                    work[rank] += sum(layout.row(rank, query + 1) for query in step)
        return work

    def lay_out(self, prefix: Sequence[Layout], prompt_length: int, stop: int) -> Layout:
        """Owners from the end of `prefix` to `stop`: the rest of the prompt, then room for an answer."""
        start = prefix[-1].stop if prefix else 0
        # A block that the prefix began stays with its owner.
        owners = [prefix[-1].owner(start - 1)] if start % self.block_size else []
        loads = [-(-sum(part.size(rank) for part in prefix) // self.block_size) for rank in range(self.ranks)]
        position = start
        while position < stop:
            in_prompt = position < prompt_length
            position = self.next_stop(position, prompt_length) if in_prompt else position + self.block_size
            blocks = -(-min(position, stop) // self.block_size) - start // self.block_size
            owners += zigzag(blocks - len(owners), loads)
        return Layout(start, stop, self.block_size, self.ranks, owners)


def one_chunk(length: int, ranks: int) -> Layout:
    """A whole sequence in a single zigzag."""
    block_size = max(1, min(64, length // (16 * ranks)))
    return Layout(0, length, block_size, ranks, zigzag(-(-length // block_size), [0] * ranks))


def zigzag(blocks: int, loads: list[int]) -> list[int]:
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
