"""Which pages hold the KV of which tokens: a radix tree whose edges are runs of pages.

A page table that uses a page also uses all pages before it. So the unused pages are whole subtrees,
and eviction takes them from the leaves inwards, least recently used first.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringattn.kv_cache.allocator import PageAllocator, Pages
from ringattn.tokenizer.token_ids import TokenIds, Tokens, common_length

_BY_KEY = attrgetter("key")


class Fidelity(IntEnum):
    """Which attention made a page's KV."""

    EXACT = 0
    SPARSE = 1
    SPARSE_SCORED = 2  # no query gained from later text, so its KV differs a little


class Kind(NamedTuple):
    """Besides the tokens, all that KV depends on."""

    rope_length: int
    fidelity: Fidelity


@dataclass(eq=False)
class Node:
    """Whole pages, or else one page that is not full, which is always a leaf."""

    parent: "Node | None"
    kind: Kind
    start: int
    tokens: Tokens
    pages: Pages
    key: tuple[Kind, bytes]  # with the first page's tokens
    children: list["Node"] = field(default_factory=list)  # sorted by key
    ends_sequence: bool = False  # a finished request ended just here, so these pages are not only a path

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> Iterator["Node"]:
        """From this node up to the root, which is left out."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class Match(NamedTuple):
    """A cached prefix of `length` tokens, which ends within `node`."""

    node: Node
    length: int

    def pages(self, page_size: int) -> Pages:
        """All that hold any of it. The last may go on with other tokens."""
        runs = [node.pages for node in self.node.path()][::-1] or [self.node.pages]
        return np.concatenate(runs)[: -(-self.length // page_size)]


class PrefixCache:
    def __init__(self, allocator: PageAllocator, page_size: int) -> None:
        self._allocator, self._page_size = allocator, page_size
        nothing, kind = np.empty(0, np.int32), Kind(0, Fidelity.EXACT)
        self.root = Node(None, kind, 0, nothing, nothing, (kind, b""))
        # Least recently used first, and a node before its parent. Nodes in use may be missing.
        self._by_age: OrderedDict[Node, None] = OrderedDict()

    def match(self, tokens: TokenIds, limits: dict[Kind, int]) -> Match:
        """The longest cached prefix. `limits` are the kinds that may serve, and up to which position."""
        best, open_nodes = Match(self.root, 0), [self.root]
        while open_nodes:
            parent = open_nodes.pop()
            for kind, limit in limits.items():
                first_page = tokens.between(parent.stop, min(parent.stop + self._page_size, limit))
                for node in self._nearest(parent, kind, first_page):
                    wanted = tokens.between(node.start, min(node.stop, limit))
                    stop = node.start + common_length(node.tokens, wanted)
                    if stop > max(best.length, node.start):
                        best = Match(node, stop)
                    if stop == node.stop and node.children:
                        open_nodes.append(node)
        return best

    def end_of(self, match: Match) -> Node:
        """The node that ends with the match's last whole page. It is split off if need be."""
        node, stop = match.node, match.length // self._page_size * self._page_size
        if stop == node.start:
            return node.parent or node
        return node if stop == node.stop else self._split(node, stop)

    def insert(self, parent: Node, kind: Kind, tokens: Tokens, pages: Pages) -> tuple[Node, Pages]:
        """Adds used pages under `parent`: whole ones, or one that is not full.

        Returns the node that they end, and the pages that now stand for these tokens. Those differ
        from `pages` where the same KV was cached already.
        """
        size, found = self._page_size, []
        while len(tokens):
            key = (kind, tokens[:size].tobytes())
            index = bisect_left(parent.children, key, key=_BY_KEY)
            if index < len(parent.children) and parent.children[index].key == key:
                node = parent.children[index]
                same = common_length(node.tokens, tokens)
                if same < len(node.tokens):
                    node = self._split(node, node.start + same // size * size)
            else:
                node = Node(parent, kind, parent.stop, tokens.copy(), pages.copy(), key)
                parent.children.insert(index, node)
                self._allocator.cached[pages] = True
            found.append(node.pages)
            parent, tokens, pages = node, tokens[len(node.tokens) :], pages[len(node.pages) :]
        return parent, np.concatenate(found)

    def touch(self, last: Node) -> None:
        """Marks a path as just used. A page table that lets go of its pages must call this."""
        for node in last.path():
            self._by_age[node] = None
            self._by_age.move_to_end(node)

    def make_room(self, needed: NDArray[np.int64]) -> None:
        """Evicts until each rank has this many pages free. They must be available."""
        while (missing := int((needed - self._allocator.free).clip(0).sum())) > 0:
            node = next(iter(self._by_age))
            if self._is_used(node):
                del self._by_age[node]
            elif missing >= len(node.pages):
                self._remove(node)
            else:
                self._allocator.evict(node.pages[-missing:])
                node.pages, node.ends_sequence = node.pages[:-missing], False
                node.tokens = node.tokens[: len(node.pages) * self._page_size]

    def clear(self) -> None:
        """Evicts all that is not in use."""
        self.make_room(self._allocator.available)

    def discard(self, tokens: TokenIds, limits: dict[Kind, int]) -> None:
        """Evicts the unused sequences that begin with `tokens`, but no page that another sequence has."""
        last = self.end_of(self.match(tokens, limits))
        rest = tokens.between(last.stop, len(tokens))
        if len(rest) < self._page_size:
            for child in list(last.children):
                continues = child.kind in limits and child.key[1].startswith(rest.tobytes())
                if continues and not self._is_used(child):
                    self._remove(child)
        if not len(rest):
            last.ends_sequence = False
        for node in list(last.path()):
            if node.children or node.ends_sequence or self._is_used(node):
                break
            self._remove(node)

    def _nearest(self, parent: Node, kind: Kind, first_page: Tokens) -> list[Node]:
        """In sorted order, the child with the longest common start is a neighbour."""
        if not len(first_page):
            return []
        index = bisect_left(parent.children, (kind, first_page.tobytes()), key=_BY_KEY)
        return [node for node in parent.children[max(index - 1, 0) : index + 1] if node.kind == kind]

    def _is_used(self, node: Node) -> bool:
        """A page table uses all of a node or none, since nodes are split where tables end."""
        return bool(self._allocator.references[node.pages[0]])

    def _split(self, node: Node, position: int) -> Node:
        """Returns the new upper part. `node` stays the lower, so that all who point at its end still do."""
        assert node.parent
        tokens = position - node.start
        pages = tokens // self._page_size
        upper = Node(node.parent, node.kind, node.start, node.tokens[:tokens], node.pages[:pages], node.key)
        self._detach(node)
        insort(node.parent.children, upper, key=_BY_KEY)
        upper.children.append(node)
        node.parent, node.start, node.tokens, node.pages = (
            upper,
            position,
            node.tokens[tokens:],
            node.pages[pages:],
        )
        node.key = (node.kind, node.tokens[: self._page_size].tobytes())
        self.touch(upper)
        return upper

    def _remove(self, top: Node) -> None:
        """An unused node, with its descendants."""
        self._detach(top)
        subtree = [top]
        for node in subtree:
            subtree += node.children
            self._by_age.pop(node, None)
            self._allocator.evict(node.pages)

    def _detach(self, node: Node) -> None:
        assert node.parent
        del node.parent.children[bisect_left(node.parent.children, node.key, key=_BY_KEY)]
