"""The pure planning: layouts, and which queries meet which keys."""

from collections import Counter
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringattn.attention.layout import Chunking
from ringattn.attention.plans import Mask, Span, plan_in_place, plan_rotation


def positions(layout, rank, rows):
    return list(chain(*layout.runs(rank, rows)))


def pairs(tiles, queries, keys):
    for tile in tiles:
        assert tile.queries and tile.keys
        assert tile.mask is Mask.FULL or len(tile.queries) == len(tile.keys)
        for n, row in enumerate(tile.queries):
            seen = {Mask.FULL: tile.keys, Mask.CAUSAL: tile.keys[: n + 1], Mask.MIRRORED: tile.keys[n:]}
            yield from ((queries[row], keys[key]) for key in seen[tile.mask])


def rotated_pairs(spans, new, ranks, window, parcel):
    """Plays the plans of all ranks against each other."""
    layout = spans[-1].layout
    runs = [layout.runs(rank, layout.rows(rank, new)) for rank in range(ranks)]
    plans = [plan_rotation(spans, runs, new, rank, window, parcel) for rank in range(ranks)]
    held = [[] for _ in range(ranks)]
    for steps in zip(*(plan.steps for plan in plans), strict=True):
        assert len({step.exchanges for step in steps}) == 1
        for rank, step in enumerate(steps):
            if step.source:
                held[rank] = positions(spans[step.source.segment].layout, rank, step.source.rows)
            assert step.send == steps[(rank + 1) % ranks].receive <= parcel
            if window and step.send:
                assert min(held[rank]) > new.start - window
            yield from pairs(step.tiles, list(chain(*runs[rank])), held[rank])
        held = [held[rank - 1][: steps[rank].receive] for rank in range(ranks)]


def in_place_pairs(spans, new, ranks, window, parcel):
    for rank in range(ranks):
        for step in plan_in_place([(spans, new)], rank, window, parcel).steps:
            keys = positions(spans[step.source.segment].layout, rank, step.source.rows)
            yield from pairs(step.tiles, new, keys)


@settings(max_examples=400)
@given(
    chunking=st.builds(Chunking, st.integers(1, 6), st.integers(1, 5), st.integers(1, 12), st.integers(0, 4)),
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 40),
    parcel=st.integers(1, 30),
    method=st.sampled_from([rotated_pairs, in_place_pairs]),
)
def test_each_visible_pair_is_covered_exactly_once(chunking, lengths, window, parcel, method):
    spans, position, covered = [], 0, Counter()
    for segment, length in enumerate(lengths):
        stop = position + length
        layout = chunking.lay_out([span.layout.until(span.stop) for span in spans], stop, stop + 7)
        while position < stop:
            new = range(position, position := chunking.next_stop(position, stop))
            covered.update(
                method([*spans, Span(segment, layout, position)], new, chunking.ranks, window, parcel)
            )
        spans.append(Span(segment, layout, stop))
    visible = [(i, j) for i in range(position) for j in range(i + 1) if not window or j > i - window]
    assert covered == Counter(visible)


@given(ranks=st.integers(1, 16), length=st.integers(1, 40_000), answer=st.integers(0, 600))
def test_shares_differ_by_at_most_two_blocks(ranks, length, answer):
    layout = Chunking(ranks, 64, 2048, 256).lay_out([], length, length + answer)
    sizes = [layout.size(rank) for rank in range(ranks)]
    assert sum(sizes) == length + answer
    assert max(sizes) - min(sizes) <= 128


@pytest.mark.parametrize("ranks", range(2, 17))
def test_busiest_rank_is_within_two_percent_of_the_mean(ranks):
    for chunk_size in (1024, 2048, 8192):
        for length in (8000, 8192, 9001, 12_345, 16_384, 33_333, 131_072):
            work = Chunking(ranks, 64, chunk_size, 256).causal_work(length)
            assert sum(work) == length * (length + 1) // 2
            assert max(work) <= 1.02 * sum(work) / ranks, (chunk_size, length)


def test_sequences_that_share_a_segment_read_it_in_one_tile():
    chunking = Chunking(1, 4, 64, 8)
    document = Span(0, chunking.lay_out([], 100, 100), 100)
    own = chunking.lay_out([document.layout], 101, 110)
    sequences = [([document, Span(n, own, 101)], range(100, 101)) for n in (1, 2, 3)]
    (tile,) = plan_in_place(sequences, 0, None, 1000).steps[0].tiles
    assert tile == (range(3), range(100), Mask.FULL)
