"""The pool and the prefix cache under random operations, with tokens standing in for their KV."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ringattn.attention.chunking import Chunking
from ringattn.engine.kv_manager import Demand, KVCacheManager
from ringattn.engine.prefix_cache import Fidelity
from ringattn.tokenizer.token_ids import TokenIds

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=14)


def subtree(node):
    for child in node.children:
        yield child
        yield from subtree(child)


class Pages(RuleBasedStateMachine):
    """A slot's "KV" is all that real KV depends on: the RoPE length, and the tokens up to its own."""

    @initialize(
        ranks=st.integers(1, 3), size=st.integers(1, 4), pages=st.integers(2, 12), caching=st.booleans()
    )
    def start(self, ranks, size, pages, caching):
        self.chunking, self.size = Chunking(ranks, size, 4, 2), size
        self.kv = KVCacheManager(self.chunking, pages, caching or ranks > 1)
        self.slots, self.running, self.pinned, self.seen = {}, {}, [], [[]]

    def demand(self, tokens, rope_length):
        prefill = self.chunking.prefill(len(tokens))
        return Demand(
            TokenIds.of(tokens[:3], tokens[3:]), prefill, len(tokens) - 1, rope_length, Fidelity.SPARSE
        )

    def pick(self, data, tables):
        return list(tables)[data.draw(st.integers(0, len(tables) - 1))]

    @rule(data=st.data(), more=TOKENS, rope_length=st.sampled_from([0, 0, 0, 9]))
    def admit(self, data, more, rope_length):
        earlier = self.pick(data, self.seen)
        tokens = earlier[: data.draw(st.integers(0, len(earlier)))] + more
        demand = self.demand(tokens, rope_length)
        match = self.kv.match(demand)
        cached = (
            list(np.concatenate([n.tokens for n in node.path()][::-1])) for node in self.nodes(rope_length)
        )
        common = (next((i for i, (a, b) in enumerate(zip(c, tokens)) if a != b), len(c)) for c in cached)  # noqa: B905
        assert match.length == min(max(common, default=0), len(tokens) - 1)

        fits, table = self.kv.fits_beside_documents(demand), self.kv.admit(demand, match)
        assert (table is not None) == fits or (fits and self.running)
        if table:
            assert table.length >= match.length // self.size * self.size
            self.running[table] = tokens
            self.seen.append(tokens)

    def copy_pages(self):
        for table in self.running:
            if table.page_copy:
                source, target = table.page_copy
                assert source % self.chunking.ranks == target % self.chunking.ranks
                self.slots[target], table.page_copy = dict(self.slots[source]), None

    @precondition(lambda self: self.running)
    @rule(data=st.data(), count=st.integers(1, 30), answer=st.integers(0, 1))
    def step(self, data, count, answer):
        table = self.pick(data, self.running)
        tokens = self.running[table]
        if table.length == len(tokens):
            if not self.kv.grow(table):
                assert self.kv.allocator.used.sum() == self.kv.allocator.capacity
                return
            tokens.append(answer)
        self.copy_pages()
        for position in range(table.length, min(table.length + count, len(tokens))):
            page = table.pages[position // self.size]
            assert self.kv.allocator.references[page] == 1 and not self.kv.allocator.cached[page]
            value = (table.demand.rope_length, tokens[: position + 1])
            self.slots.setdefault(page, {})[position % self.size] = value
            table.length += 1
        if table.length <= table.demand.prefill.length:
            self.kv.commit(table, table.demand.tokens)

    @precondition(lambda self: self.running)
    @rule(data=st.data(), finished=st.booleans())
    def cancel_or_finish(self, data, finished):
        table = self.pick(data, self.running)
        self.kv.release(table, TokenIds.of(self.running.pop(table)), finished)

    def prefilled(self):
        return [t for t, tokens in self.running.items() if t.length == len(tokens) == t.demand.prefill.length]

    @precondition(lambda self: self.kv.caching and self.prefilled())
    @rule(data=st.data())
    def pin(self, data):
        table = self.pick(data, self.prefilled())
        del self.running[table]
        self.kv.pin(table)
        self.pinned.append(table)

    @precondition(lambda self: self.pinned)
    @rule(data=st.data())
    def delete(self, data):
        table = self.pick(data, self.pinned)
        document = table.demand.tokens.tolist()
        leaves = [node for node in self.nodes(table.demand.rope_length) if not node.children]
        texts = [list(np.concatenate([n.tokens for n in leaf.path()][::-1])) for leaf in leaves]
        self.pinned.remove(table)
        self.kv.unpin(table)
        self.kv.discard(table.demand)
        for text in texts:
            if text[: len(document)] != document:  # another's KV stays
                assert self.kv.match(self.demand([*text, 0], table.demand.rope_length)).length >= len(text)

    @rule()
    def evict(self):
        self.kv.cache.clear()
        assert (self.kv.allocator.free == self.kv.allocator.available).all()

    @precondition(lambda self: len(self.seen) % 4 == 0)
    @rule()
    def rebuild(self):
        self.kv.rebuild(self.pinned)
        self.running = {}

    def nodes(self, rope_length):
        return [node for node in subtree(self.kv.cache.root) if node.kind.rope_length == rope_length]

    @invariant()
    def no_page_leaks_or_has_two_owners(self):
        allocator = self.kv.allocator
        used = Counter(page for table in [*self.running, *self.pinned] for page in table.pages.tolist())
        pinned = {page for table in self.pinned for page in table.pages.tolist()}
        cached = [page for node in subtree(self.kv.cache.root) for page in node.pages.tolist()]
        assert sorted(cached) == np.flatnonzero(allocator.cached).tolist()
        assert [used[page] for page in range(allocator.capacity)] == allocator.references.tolist()
        assert all(page in cached for page, count in used.items() if count > 1) and allocator.pinned == len(
            pinned
        )
        for rank in range(allocator.ranks):
            free = allocator._returned[rank] + list(
                range(allocator._untouched[rank], allocator.capacity, allocator.ranks)
            )
            held = {page for page in [*used, *cached] if page % allocator.ranks == rank}
            assert sorted([*free, *held]) == list(range(rank, allocator.capacity, allocator.ranks))
            assert allocator.free[rank] == len(free)
            assert allocator.used[rank] == sum(page in used for page in held)

    @invariant()
    def every_table_and_node_reads_its_own_kv(self):
        def check(pages, tokens, rope_length):
            for position in range(len(tokens)):
                page, offset = pages[position // self.size], position % self.size
                assert self.slots[page][offset] == (rope_length, tokens[: position + 1])

        for table, tokens in self.running.items():
            check(
                table.pages,
                tokens[: table.node.stop if table.page_copy else table.length],
                table.demand.rope_length,
            )
        for table in self.pinned:
            check(table.pages, table.demand.tokens.tolist(), table.demand.rope_length)
        for node in subtree(self.kv.cache.root):
            path = list(node.path())[::-1]
            tokens = np.concatenate([each.tokens for each in path]).tolist()
            check(np.concatenate([each.pages for each in path]), tokens, node.kind.rope_length)

    def teardown(self):
        if hasattr(self, "kv"):
            for table, tokens in self.running.items():
                self.kv.release(table, TokenIds.of(tokens))
            for table in self.pinned:
                self.kv.unpin(table)
            self.kv.cache.clear()
            assert (
                self.kv.allocator.free.sum() == self.kv.allocator.capacity and not self.kv.cache.root.children
            )


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=150, stateful_step_count=60)
