"""The pure planning: layouts, and which queries meet which keys."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringattn.attention.chunking import Chunking
from ringattn.attention.layout import Layout
from ringattn.attention.plans import Mask, plan_rotation
from tests.helpers.costs import LineCounter


def positions(layout, rank, rows):
    return list(chain(*layout.runs(rank, rows)))


def pairs(tiles, queries, keys):
    for tile in tiles:
        assert tile.queries and tile.keys
        assert tile.mask is Mask.FULL or len(tile.queries) == len(tile.keys)
        for n, row in enumerate(tile.queries):
            seen = {Mask.FULL: tile.keys, Mask.CAUSAL: tile.keys[: n + 1], Mask.MIRRORED: tile.keys[n:]}
            yield from ((queries[row], keys[key]) for key in seen[tile.mask])


def rotated_pairs(layout, new, window, parcel):
    """Plays the plans of all ranks against each other."""
    ranks = layout.ranks
    runs = [layout.owned(rank, new) for rank in range(ranks)]
    plans = [plan_rotation(layout, runs, new, rank, window, parcel) for rank in range(ranks)]
    held = [[] for _ in range(ranks)]
    for hops in zip(*plans, strict=True):
        assert len({hop.exchanges for hop in hops}) == 1
        for rank, hop in enumerate(hops):
            if hop.own_rows is not None:
                held[rank] = positions(layout, rank, hop.own_rows)
            assert hop.send == hops[(rank + 1) % ranks].receive <= parcel
            if window and hop.send:
                assert min(held[rank]) > new.start - window
            yield from pairs(hop.tiles, list(chain(*runs[rank])), held[rank])
        held = [held[rank - 1][: hops[rank].receive] for rank in range(ranks)]


def steps(chunking, start, length):
    prefill = chunking.prefill(length)
    while start < length:
        yield range(start, start := chunking.next_stop(start, prefill))


def cold_layout(chunking, length):
    owners = chunking.deal(0, chunking.prefill(length), [0] * chunking.ranks)
    return Layout(length, chunking.block_size, chunking.ranks, np.array(owners))


@settings(max_examples=400)
@given(
    chunking=st.builds(Chunking, st.integers(1, 6), st.integers(1, 5), st.integers(1, 12), st.integers(0, 4)),
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 40),
    parcel=st.integers(1, 30),
    shuffler=st.none() | st.randoms(use_true_random=True),
)
def test_each_visible_pair_is_covered_exactly_once(chunking, lengths, window, parcel, shuffler):
    owners, position, covered = [], 0, Counter()
    for length in lengths:
        stop = position + length
        dealt = chunking.deal(position, chunking.prefill(stop), [0] * chunking.ranks)
        if shuffler:  # as in a full cache, where pages go wherever there is room
            shuffler.shuffle(dealt)
        owners += dealt
        for new in steps(chunking, position, stop):
            blocks = np.array(owners[: chunking.blocks(new.stop)])
            layout = Layout(new.stop, chunking.block_size, chunking.ranks, blocks)
            covered.update(rotated_pairs(layout, new, window, parcel))
        position = stop
    visible = [(i, j) for i in range(position) for j in range(i + 1) if not window or j > i - window]
    assert covered == Counter(visible)


@given(ranks=st.integers(1, 16), length=st.integers(1, 40_000))
def test_shares_differ_by_at_most_one_block(ranks, length):
    layout = cold_layout(Chunking(ranks, 64, 2048, 256), length)
    blocks = [len(own) for own in layout.blocks]
    assert sum(map(layout.size, range(ranks))) == length and max(blocks) - min(blocks) <= 1


def causal_work(chunking, length):
    """Query-key pairs that each rank computes for a cold prompt."""
    layout, work = cold_layout(chunking, length), [0] * chunking.ranks
    for step in steps(chunking, 0, length):
        for rank in range(chunking.ranks):
            if chunking.rotates(step, chunking.prefill(length)):  # the rank's queries, against every key
                work[rank] += sum(
                    len(run) * (run.start + run.stop + 1) // 2 for run in layout.owned(rank, step)
                )
            else:  # every query, against the rank's keys
                work[rank] += sum(layout.row(rank, query + 1) for query in step)
    return work


@pytest.mark.parametrize("ranks", range(2, 17))
def test_busiest_rank_is_within_two_percent_of_the_mean(ranks):
    for chunk_size in (1024, 2048, 8192):
        for length in (8000, 8192, 9001, 12_345, 16_384, 33_333, 131_072):
            work = causal_work(Chunking(ranks, 64, chunk_size, 256), length)
            assert sum(work) == length * (length + 1) // 2
            assert max(work) <= 1.02 * sum(work) / ranks, (chunk_size, length)


@pytest.mark.parametrize("ranks", [1, 8])
def test_planning_a_chunk_of_ten_million_tokens_costs_the_same_for_each_kernel_call(ranks):
    chunking = Chunking(ranks, 64, 8192, 1024)

    def lines_a_hop(length):
        layout, new = cold_layout(chunking, length), range(length - chunking.chunk_tokens, length)
        with LineCounter() as counter:
            queries = [layout.owned(rank, new) for rank in range(ranks)]
            hops = plan_rotation(layout, queries, new, 0, None, 32768)
        return counter.lines / len(hops)

    assert lines_a_hop(10_000_000) <= lines_a_hop(1_000_000) < 500
