"""Rank 0's record of the cache: a tree of segments that sequences share, and which of them to evict."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from ringattn.attention.layout import Chunking, Layout
from ringattn.engine.commands import Allocate, Command, Shrink
from ringattn.tokenizer.tokenizer import common_length

_MOST_SEGMENTS = 2048  # each admission looks at them all


@dataclass(eq=False)
class Node:
    """A cache segment. It branches off its parent at `layout.start`."""

    segment: int
    layout: Layout
    rope_length: int  # only sequences with this rope_length have these RoPE frequencies
    siblings: list["Node"]  # the list that holds it
    tokens: list[int]  # from `layout.start`; while it has a writer, also those still to be filled
    filled: int  # the position up to which it holds KV
    sparse_until: int  # KV from this position on was made by exact attention
    has_writer: bool = True
    used_at: int = 0
    children: list["Node"] = field(default_factory=list)

    def shared_until(self, tokens: list[int]) -> int:
        start = self.layout.start
        return min(start + common_length(self.tokens, tokens, start), self.rope_length)


class Link(NamedTuple):
    node: Node
    stop: int


Path = list[Link]  # a sequence's KV, from position 0


class PrefixCache:
    def __init__(self, run: Callable[[Command], None], chunking: Chunking, capacity: int) -> None:
        self._run, self._chunking, self.capacity = run, chunking, capacity
        # A stretch shorter than this is copied rather than shared: each segment costs a kernel call a layer.
        self._short = 4 * chunking.block_size
        self._roots: list[Node] = []
        self._nodes: list[Node] = []
        self._reserved = [0] * chunking.ranks
        self._clock = count(1)

    def match(self, tokens: list[int], rope_length: int) -> Path | None:
        """The longest cached prefix of `tokens`; None if a much longer one is being prefilled right now."""
        best: Path = []
        coming = 0
        branches: list[tuple[Path, Node]] = [
            ([], root) for root in self._roots if root.rope_length == rope_length
        ]
        while branches:
            above, node = branches.pop()
            shared = node.shared_until(tokens)
            coming, ready = max(coming, shared), min(shared, node.filled)
            if ready > length(best) and ready > node.layout.start:
                best = [*above, Link(node, ready)]
            branches += [
                ([*above, Link(node, child.layout.start)], child)
                for child in node.children
                if child.layout.start <= ready
            ]
        return None if coming - length(best) >= self._short else best

    def grow(
        self, prefix: Path, tokens: list[int], stop: int, rope_length: int, in_use: Iterable[Path]
    ) -> Path | None:
        """`prefix` and a new segment with room up to `stop`; None if what is `in_use` leaves no room."""
        layout = self._chunking.lay_out([node.layout.until(end) for node, end in prefix], len(tokens), stop)
        holds = _holds([*in_use, prefix])
        parents, copied = prefix, None
        if prefix and prefix[-1].stop - prefix[-1].node.layout.start < self._short:
            joined = prefix[-1].node.layout.until(prefix[-1].stop).joined(layout)
            if self._shortfall(joined, self._loads(holds)) <= 0:
                parents, copied, layout = prefix[:-1], (prefix[-1].node.segment, prefix[-1].stop), joined
        if self._shortfall(layout, self._loads(holds)) > 0:
            return None
        self._evict_for(layout, holds)

        segment = next(self._clock)
        self._run(Allocate(segment, layout, copied))
        siblings = parents[-1].node.children if parents else self._roots
        span = self._chunking.sparse_span(len(tokens))
        sparse = span.stop if span and span.stop > length(prefix) else sparse_until(prefix)
        node = Node(segment, layout, rope_length, siblings, tokens[layout.start :], length(prefix), sparse)
        siblings.append(node)
        self._nodes.append(node)
        self._reserve(layout, +1)
        return [*parents, Link(node, stop)]

    def release(self, path: Path, keep: bool) -> Path:
        """Ends the writing of the path's last segment, and returns the part of the path that holds KV."""
        node = path[-1].node
        node.has_writer = False
        del node.tokens[node.filled - node.layout.start :]
        self.touch(path)
        if keep and node.filled > node.layout.start:
            return [*path[:-1], Link(node, node.filled)]
        self._shrink(node, node.layout.start)
        return path[:-1]

    def touch(self, path: Path) -> None:
        for node, _ in reversed(path):  # a parent is always fresher than its children
            node.used_at = next(self._clock)

    def clear(self, in_use: Iterable[Path], under: Node | None = None) -> None:
        """Evicts all that is not in use: everywhere, or in one node and its descendants."""
        doomed = [under] if under else list(self._roots)
        for node in doomed:
            doomed += node.children
        for node, floor in self._evictable(_holds(in_use), doomed):
            self._shrink(node, floor)

    def tokens_by_rank(self, in_use: Iterable[Path] | None = None) -> list[int]:
        """Tokens that each rank has reserved: in all, or for these paths only."""
        return list(self._reserved) if in_use is None else self._loads(_holds(in_use))

    def _reserve(self, layout: Layout, sign: int) -> None:
        self._reserved = [tokens + sign * layout.size(rank) for rank, tokens in enumerate(self._reserved)]

    def _loads(self, holds: dict[Node, int]) -> list[int]:
        ranks = range(self._chunking.ranks)
        return [sum(node.layout.row(rank, stop) for node, stop in holds.items()) for rank in ranks]

    def _shortfall(self, layout: Layout, loads: list[int]) -> int:
        return max(load + layout.size(rank) for rank, load in enumerate(loads)) - self.capacity

    def _evict_for(self, layout: Layout, holds: dict[Node, int]) -> None:
        """Unused room for answers goes first, then the ends of the least recently used segments."""
        if len(self._nodes) >= _MOST_SEGMENTS:
            for node, floor in islice(self._evictable(holds, self._nodes), _MOST_SEGMENTS // 16):
                self._shrink(node, floor)
        if self._shortfall(layout, self._reserved) <= 0:
            return
        for node in self._nodes:
            if not node.has_writer and node.filled < node.layout.stop:
                self._shrink(node, node.filled)
        for node, floor in self._evictable(holds, self._nodes):
            while node.layout.stop > floor:
                if (missing := self._shortfall(layout, self._reserved)) <= 0:
                    return
                # At least an eighth, since shrinking copies what stays.
                cut = max(missing * self._chunking.ranks, (node.layout.stop - floor) // 8, self._short)
                self._shrink(node, max(floor, node.layout.stop - cut))

    def _evictable(self, holds: dict[Node, int], nodes: list[Node]) -> Iterator[tuple[Node, int]]:
        """Segments in the order of eviction, each with the position down to which nothing needs it."""
        for node in sorted(nodes, key=lambda node: (node.used_at, -node.layout.start)):
            floor = max(
                [holds.get(node, node.layout.start), *(child.layout.start for child in node.children)]
            )
            if floor < node.layout.stop:
                yield node, floor

    def _shrink(self, node: Node, stop: int) -> None:
        self._run(Shrink(node.segment, stop))
        self._reserve(node.layout, -1)
        node.layout, node.filled = node.layout.until(stop), min(node.filled, stop)
        self._reserve(node.layout, +1)
        del node.tokens[stop - node.layout.start :]
        if stop == node.layout.start:
            node.siblings.remove(node)
            self._nodes.remove(node)


def length(path: Path) -> int:
    return path[-1].stop if path else 0


def cut(path: Path, stop: int) -> Path:
    return [Link(node, min(end, stop)) for node, end in path if node.layout.start < stop]


def sparse_until(path: Path) -> int:
    return max((min(node.sparse_until, stop) for node, stop in path), default=0)


def _holds(paths: Iterable[Path]) -> dict[Node, int]:
    holds: dict[Node, int] = {}
    for path in paths:
        for node, stop in path:
            holds[node] = max(stop, holds.get(node, 0))
    return holds
