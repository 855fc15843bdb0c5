"""Page tables: which pages a sequence shares, which it takes, and what becomes of them afterwards."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ringattn.attention.chunking import Chunking, Prefill
from ringattn.engine.prefix_cache import Fidelity, Kind, Match, Node, PrefixCache
from ringattn.kv_cache.allocator import PageAllocator, Pages
from ringattn.tokenizer.token_ids import TokenIds, Tokens, common_length


class Demand(NamedTuple):
    """What a sequence needs of the cache when it enters."""

    tokens: TokenIds  # all that it has: the prompt, and any answer so far
    prefill: Prefill
    reusable: int  # tokens from this position on must run, whatever is cached
    rope_length: int
    fidelity: Fidelity  # of its sparse positions

    def limits(self, stop: int) -> dict[Kind, int]:
        """Exact KV serves anywhere. What should be exact cannot use sparse KV."""
        limits = {Kind(self.rope_length, Fidelity.EXACT): stop}
        if self.prefill.sparse:
            for fidelity in (Fidelity.SPARSE, self.fidelity):
                limits[Kind(self.rope_length, fidelity)] = min(stop, self.prefill.sparse.stop)
        return limits


@dataclass(eq=False)
class PageTable:
    demand: Demand
    pages: Pages  # one for each block of positions
    length: int  # the tokens whose KV they hold
    node: Node  # the prefix cache knows the pages up to this node's end
    page_copy: tuple[int, int] | None = None  # yet to be made, and counted in `length`


class _Run(NamedTuple):
    kind: Kind
    tokens: Tokens
    pages: Pages


class KVCacheManager:
    def __init__(self, chunking: Chunking, pages_per_rank: int, caching: bool) -> None:
        self._chunking, self._page_size, self.caching = chunking, chunking.block_size, caching
        self.allocator = PageAllocator(chunking.ranks, pages_per_rank)
        self.cache = PrefixCache(self.allocator, self._page_size)
        self._writers: list[PageTable] = []
        self._pinned: dict[PageTable, list[_Run]] = {}  # with their paths, from which `rebuild` starts

    @property
    def documents(self) -> int:
        return len(self._pinned)

    def match(self, demand: Demand) -> Match:
        if not self.caching:
            return Match(self.cache.root, 0)
        return self.cache.match(demand.tokens, demand.limits(demand.reusable))

    def fits_beside_documents(self, demand: Demand, more_pages: int = 0) -> bool:
        """Whether it could enter, and leave this many pages over, if nothing else were running."""
        room = self.allocator.capacity - self.allocator.pinned - more_pages
        # The first test spares most requests a match.
        return self._chunking.blocks(len(demand.tokens)) <= room or self.unpinned_pages(demand) <= room

    def unpinned_pages(self, demand: Demand) -> int:
        """How many pages it needs besides those that it would share with documents."""
        shared = self._whole_pages(self.match(demand))
        return self._chunking.blocks(len(demand.tokens)) - int(np.count_nonzero(self.allocator.pins[shared]))

    def missing_pages(self, demand: Demand, match: Match) -> int:
        """How many pages that are in use would have to be released for it to enter, if positive."""
        shared_in_use = np.count_nonzero(self.allocator.references[self._whole_pages(match)])
        return int(self._chunking.blocks(len(demand.tokens)) - shared_in_use - self.allocator.available.sum())

    def pages_freed_for(self, match: Match, table: PageTable) -> int:
        """What the sequence with this match would gain if `table` were released."""
        others = table.pages[common_length(table.pages, self._whole_pages(match)) :]
        return int(np.count_nonzero(self.allocator.references[others] == 1))

    def admit(self, demand: Demand, match: Match, copies: bool = True) -> PageTable | None:
        """A table with pages for all of the demand's tokens; None if those in use leave too few.

        A page that holds only some of the right tokens is copied, since the sequence will write to it.
        """
        if self.missing_pages(demand, match) > 0:
            return None
        shared = self._whole_pages(match)
        table = PageTable(demand, shared, len(shared) * self._page_size, self.cache.end_of(match))
        self.allocator.share(shared)
        # Sparse steps need whole blocks.
        if copies and self.caching and not self._chunking.sparse:
            self._copy_next_page(table, match)
        self._extend(table, self._chunking.deal(table.length, demand.prefill, self._loads(table.pages)))
        self._writers.append(table)
        return table

    def grow(self, table: PageTable) -> bool:
        """Makes sure of a page for the next token. False if the cache has none left."""
        if table.length < len(table.pages) * self._page_size:
            return True
        if not self.allocator.available.any():
            return False
        self._extend(table, [int(np.argmin(self._loads(table.pages)))])
        return True

    def cancel_copy(self, table: PageTable) -> None:
        if table.page_copy:
            table.length, table.page_copy = table.node.stop, None

    def commit(self, table: PageTable, tokens: TokenIds) -> None:
        """Lets other sequences share the table's full pages."""
        self._insert(table, tokens, table.length // self._page_size * self._page_size)

    def release(self, table: PageTable, tokens: TokenIds, finished: bool = False) -> None:
        """Ends a table. What it has computed stays cached until it is evicted."""
        self._stop_writing(table, tokens)
        if finished and table.node.parent:
            table.node.ends_sequence = True
        self._let_go(table)

    def pin(self, table: PageTable) -> None:
        """Ends the writing of a prompt, but keeps its pages until `unpin`."""
        self._stop_writing(table, table.demand.tokens)
        self.allocator.pin(table.pages)
        self._pinned[table] = [_Run(node.kind, node.tokens, node.pages) for node in table.node.path()][::-1]

    def unpin(self, table: PageTable) -> None:
        del self._pinned[table]
        self.allocator.unpin(table.pages)
        self._let_go(table)

    def discard(self, demand: Demand) -> None:
        """Evicts what is cached of these tokens alone, and of sequences that begin with them."""
        tokens = demand.tokens
        twins = (table.demand.tokens for table in self._pinned if table.length == len(tokens))
        if not any(tokens.common_length(twin) == len(tokens) for twin in twins):
            # A long question may have had other frequencies than its document.
            for rope_length in {node.kind.rope_length for node in self.cache.root.children}:
                self.cache.discard(tokens, demand._replace(rope_length=rope_length).limits(len(tokens)))

    def rebuild(self, keep: list[PageTable]) -> None:
        """Forgets all but these pinned tables. It trusts nothing that an interrupted call has left."""
        self._pinned = {table: self._pinned[table] for table in keep if table in self._pinned}
        self._writers = []
        self.allocator = PageAllocator(self.allocator.ranks, self.allocator.pages_per_rank)
        self.cache = PrefixCache(self.allocator, self._page_size)
        self.allocator.adopt(
            np.unique(np.concatenate([self.cache.root.pages, *(t.pages for t in self._pinned)]))
        )
        for table, runs in self._pinned.items():
            table.node = self.cache.root
            for run in runs:
                table.node, _ = self.cache.insert(table.node, *run)
            self.allocator.share(table.pages)
            self.allocator.pin(table.pages)

    def _whole_pages(self, match: Match) -> Pages:
        return match.pages(self._page_size)[: match.length // self._page_size]

    def _copy_next_page(self, table: PageTable, match: Match) -> None:
        """Of the pages that could follow the table's whole ones, the one with the most right tokens."""
        start, block, demand = table.length, len(table.pages), table.demand
        sources = {}  # by the position up to which each is right
        if match.length > start:
            sources[match.length] = int(match.pages(self._page_size)[block])
        # The cache gets a running sequence's last page only when that sequence ends.
        wanted = demand.tokens.between(start, min(start + self._page_size, demand.reusable))
        for writer in self._writers:
            if writer.node is table.node and writer.demand.rope_length == demand.rope_length:
                written = writer.demand.tokens.between(start, min(writer.length, start + self._page_size))
                if not writer.page_copy and (same := common_length(written, wanted)):
                    sources[start + same] = int(writer.pages[block])
        if not sources:
            return
        stop, source = max(sources.items())
        rank = source % self.allocator.ranks
        if self.allocator.available[rank]:
            # This may evict the source. Its KV lasts all the same, since copies come first in a step.
            self._extend(table, [rank])
            table.length, table.page_copy = stop, (source, int(table.pages[block]))

    def _loads(self, pages: Pages) -> list[float]:
        """A sequence's pages on each rank. The fraction breaks ties in favour of the emptier pool."""
        fullness = 1 - self.allocator.free / self.allocator.pages_per_rank
        return (self.allocator.by_rank(pages) + fullness / 2).tolist()

    def _extend(self, table: PageTable, preferred: list[int]) -> None:
        """Adds a page for each of these ranks. Where one has too few, its last ones go to others."""
        owners, ranks = np.array(preferred, np.int32), self.allocator.ranks
        spare = self.allocator.available - np.bincount(owners, minlength=ranks)
        for rank in np.flatnonzero(spare < 0):
            for block in np.flatnonzero(owners == rank)[spare[rank] :]:
                owners[block] = spare.argmax()
                spare[owners[block]] -= 1
        self.cache.make_room(np.bincount(owners, minlength=ranks))
        table.pages = np.concatenate((table.pages, self.allocator.allocate(owners.tolist())))

    def _stop_writing(self, table: PageTable, tokens: TokenIds) -> None:
        self._writers.remove(table)
        self.cancel_copy(table)
        self.commit(table, tokens)
        self._insert(table, tokens, table.length)

    def _let_go(self, table: PageTable) -> None:
        self.allocator.release(table.pages)
        self.cache.touch(table.node)

    def _insert(self, table: PageTable, tokens: TokenIds, stop: int) -> None:
        """Gives the cache the pages up to `stop`. Where it has their KV already, the table shares that."""
        if not self.caching:
            return
        demand, sparse = table.demand, table.demand.prefill.sparse
        edges = {table.node.stop, stop} | {edge for edge in (sparse.start, sparse.stop) if sparse}
        for start, end in pairwise(sorted(edge for edge in edges if table.node.stop <= edge <= stop)):
            kind = Kind(demand.rope_length, demand.fidelity if start in sparse else Fidelity.EXACT)
            own = table.pages[start // self._page_size : self._chunking.blocks(end)]
            table.node, cached = self.cache.insert(table.node, kind, tokens.between(start, end), own)
            replaced = cached != own
            self.allocator.share(cached[replaced])
            self.allocator.release(own[replaced])
            own[:] = cached  # a view of `table.pages`
