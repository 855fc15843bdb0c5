"""How a prefill is cut into steps, and how each step's blocks are dealt to the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from ringattn.attention.layout import zigzag

# With sparse prefill, these many blocks at a prompt's start and at its end stay exact.
_EXACT_FIRST, _EXACT_LAST = 32, 2


class Prefill(NamedTuple):
    """All that a sequence's steps depend on."""

    length: int  # the prompt's, and that of any answer so far
    sparse: range  # the positions whose attention is sparse


@dataclass(frozen=True)
class Chunking:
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

    def blocks(self, length: int) -> int:
        return -(-length // self.block_size)

    def prefill(self, prompt_length: int, generated: int = 0) -> Prefill:
        """Its sparse positions are whole blocks of the prompt, and the same on any ring."""
        first, stop = _EXACT_FIRST, self.blocks(prompt_length) - _EXACT_LAST
        if not self.sparse or stop < first + first // 4:  # too few to repay the choosing
            stop = first
        return Prefill(prompt_length + generated, range(first * self.block_size, stop * self.block_size))

    def next_stop(self, position: int, prefill: Prefill) -> int:
        """Where the step that starts at `position` ends.

        Chunks are counted back from an edge, which puts the ragged one first, where imbalance costs least.
        """
        if prefill.sparse and position < prefill.sparse.stop:
            edge = prefill.sparse.stop if position in prefill.sparse else prefill.sparse.start
        elif prefill.length - position <= self._last_step_tokens:
            return prefill.length
        else:
            # The end is a step of its own, as only that one needs the last layer's output. Every rank
            # runs its tokens, so they are few.
            unit = min(self.block_size, 64)
            edge = (prefill.length - 1) // unit * unit
        return edge - (edge - position - 1) // self.chunk_tokens * self.chunk_tokens

    @property
    def _last_step_tokens(self) -> int:
        """A rank that is alone has the last token wherever a step ends, so a short prompt is one step."""
        return max(self.batch_tokens, self.chunk_tokens) if self.ranks == 1 else self.batch_tokens

    def rotates(self, step: range, prefill: Prefill) -> bool:
        """Whether KV goes to the queries, through the dense kernels. Otherwise queries go to the pages."""
        if step.stop >= prefill.length:
            return len(step) > self.batch_tokens
        return len(step) > self.query_threshold or self.ranks == 1 or step.start in prefill.sparse

    def deal(self, start: int, prefill: Prefill, loads: list[float]) -> list[int]:
        """Owners of the blocks that begin from `start` on. `loads` are the blocks that each rank has."""
        owners: list[int] = []
        position = start
        while position < prefill.length:
            stop = self.next_stop(position, prefill)
            owners += zigzag(self.blocks(stop) - self.blocks(position), loads)
            position = stop
        return owners
