"""Which queries meet which keys, and when. Pure planning: no tensors and no processes.

Key j is visible to query i when i - window < j <= i, in global positions. That band is cut into
tiles of the only shapes on which all kernels agree: full rectangles and causal squares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate, pairwise
from typing import NamedTuple

from ringattn.attention.layout import Layout


class Mask(Enum):
    FULL = "every query sees every key"
    CAUSAL = "a square in which query n sees keys 0 to n"
    MIRRORED = "a square in which query n sees keys n to the last: a window's trailing edge"


class Tile(NamedTuple):
    queries: range  # rows of this rank's queries
    keys: range  # rows of the step's KV
    mask: Mask


class Span(NamedTuple):
    """The part of a cache segment, up to position `stop`, that belongs to a sequence."""

    segment: int
    layout: Layout
    stop: int


class Source(NamedTuple):
    segment: int
    rows: range


@dataclass(frozen=True)
class Step:
    source: Source | None  # this rank's own KV; None for what the previous step received
    keys: list[range]  # the positions of its KV
    tiles: list[Tile]
    exchanges: bool = False  # the same on every rank, even one that has nothing to send or receive
    send: int = 0  # tokens for the next rank: all of the step's KV, or none
    receive: int = 0


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    gathers: bool  # every rank holds the same queries, so partial results are merged across ranks


def plan_rotation(
    spans: Sequence[Span],
    queries: Sequence[list[range]],
    new: range,
    rank: int,
    window: int | None,
    parcel: int,
    new_apart: bool = True,
) -> Plan:
    """KV goes round the ring in parcels of at most `parcel` tokens, and meets each rank's `queries`.

    `new` are the positions being added, which end the last span. A parcel travels only as far as
    the last rank that reads it. With `new_apart` they travel by themselves, which keeps tiles large.
    """
    ranks = len(queries)
    oldest = new.start - window + 1 if window else 0
    split = new.start if new_apart else new.stop
    stretches = [(spans[-1], range(split, new.stop))] + [
        (span, range(oldest, min(span.stop, split))) for span in spans
    ]
    steps = []
    for span, positions in stretches:
        held = [span.layout.rows(origin, positions) for origin in range(ranks)]
        for offset in range(0, max(map(len, held)), parcel):
            rows = [all_rows[offset : offset + parcel] for all_rows in held]
            keys = [span.layout.runs(origin, rows[origin]) for origin in range(ranks)]
            reach = [_last_reader(keys[origin], origin, queries, window) for origin in range(ranks)]
            for hop in range(max(reach) + 1):
                origin, upstream = (rank - hop) % ranks, (rank - hop - 1) % ranks
                steps.append(
                    Step(
                        source=None if hop else Source(span.segment, rows[rank]),
                        keys=keys[origin],
                        tiles=cover(queries[rank], keys[origin], window),
                        exchanges=hop < max(reach),
                        send=len(rows[origin]) if hop < reach[origin] else 0,
                        receive=len(rows[upstream]) if hop < reach[upstream] else 0,
                    )
                )
    return Plan(steps, gathers=False)


def plan_whole(
    layout: Layout, rank: int, parcel: int, causal: bool = True, window: int | None = None
) -> Plan:
    """Every position of `layout`, held as segment 0, is both a query and a key."""
    offset = 0 if causal else layout.stop  # without a causal mask, the queries stand after all keys
    queries = [
        [_shift(run, offset) for run in layout.runs(owner, range(layout.size(owner)))]
        for owner in range(layout.ranks)
    ]
    return plan_rotation([Span(0, layout, layout.stop)], queries, range(layout.stop), rank, window, parcel)


def _last_reader(keys: list[range], origin: int, queries: Sequence[list[range]], window: int | None) -> int:
    """Hops from `origin` to the farthest rank that sees any of these keys."""
    for hop in range(len(queries) - 1, 0, -1):
        for run in queries[(origin + hop) % len(queries)]:
            if any(key.start < run.stop and (not window or key[-1] > run.start - window) for key in keys):
                return hop
    return 0


def plan_in_place(
    sequences: Sequence[tuple[Sequence[Span], range]], rank: int, window: int | None, parcel: int
) -> Plan:
    """KV stays put and meets all new positions of each sequence, whose queries stand one after another.

    Neighbouring sequences that share a segment read it in one tile.
    """
    readers: dict[int, list[tuple[int, range, range]]] = {}  # first query row, positions, visible rows
    layouts = {}
    first_rows = accumulate((len(new) for _, new in sequences), initial=0)
    for (spans, new), first_row in zip(sequences, first_rows, strict=False):
        for span in spans:
            visible = span.layout.rows(rank, range(new.start - window + 1 if window else 0, span.stop))
            if visible:
                readers.setdefault(span.segment, []).append((first_row, new, visible))
                layouts[span.segment] = span.layout

    steps = []
    for segment, users in readers.items():
        ends = {visible.stop for _, _, visible in users}
        begin = min(visible.start for _, _, visible in users)
        for low, high in pairwise(sorted(ends.union(range(begin, max(ends), parcel)))):
            keys = layouts[segment].runs(rank, range(low, high))
            tiles = [
                tile
                for first_row, new, visible in users
                if high <= visible.stop
                for tile in cover([new], keys, window, first_row)
            ]
            steps.append(Step(Source(segment, range(low, high)), keys, _join(tiles, "queries")))
    return Plan(steps, gathers=True)


def cover(queries: list[range], keys: list[range], window: int | None, first_row: int = 0) -> list[Tile]:
    """Tiles that hold each visible pair of these runs of positions exactly once."""
    if not queries or not keys:
        return []
    if window and queries[-1][-1] - window < keys[0].start:
        window = None  # it hides nothing here
    if queries == keys and not window:  # sorted positions against themselves, whatever their gaps
        count = sum(map(len, keys))
        return [
            Tile(range(first_row, first_row + count), range(count), Mask.CAUSAL if count > 1 else Mask.FULL)
        ]

    tiles = []
    for query_run, query_row in zip(queries, accumulate(map(len, queries), initial=first_row), strict=False):
        for key_run, key_row in zip(keys, accumulate(map(len, keys), initial=0), strict=False):
            # Keys older than all the queries stand apart, so that they join other such keys in one tile.
            older = max(query_run.start - key_run.start, 0) if len(query_run) > 1 else 0
            for part in (key_run[:older], key_run[older:]):
                tiles += [
                    Tile(
                        _shift(rows, query_row - query_run.start), _shift(seen, key_row - key_run.start), mask
                    )
                    for rows, seen, mask in _cut_band(query_run, part, window)
                    if seen
                ]
    return _join(_join(tiles, "keys"), "queries")


def _cut_band(queries: range, keys: range, window: int | None) -> Iterator[tuple[range, range, Mask]]:
    """Pieces, in positions, of the band between two runs. Some may be empty."""
    first = max(queries.start, keys.start)
    last = min(queries.stop, keys.stop + window - 1) if window else queries.stop
    if not keys or first >= last:
        return
    # Within a strip, each of the band's two edges lies wholly inside the keys or wholly outside,
    # and the squares on the two edges do not overlap.
    cuts = {first, last, keys.stop}
    if window:
        cuts |= {keys.start + window - 1, *range(first, last, max(window - 1, 1))}
    for low, high in pairwise(sorted(cut for cut in cuts if first <= cut <= last)):
        strip = range(low, high)
        oldest, newest = max(keys.start, low - window + 1 if window else 0), min(keys.stop, high)
        if len(strip) > 1 and window and low - window + 1 >= keys.start:
            yield strip, range(oldest, oldest + len(strip)), Mask.MIRRORED
            oldest += len(strip)
        if len(strip) > 1 and high <= keys.stop:
            yield strip, strip, Mask.CAUSAL
            newest = low
        yield strip, range(oldest, newest), Mask.FULL


def _shift(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def _join(tiles: list[Tile], along: str) -> list[Tile]:
    """Fuse full tiles that continue one another `along` the queries or the keys."""
    across = "keys" if along == "queries" else "queries"
    joined: list[Tile] = []
    open_ends: dict[tuple[range, int], int] = {}
    for tile in tiles:
        side, run = getattr(tile, across), getattr(tile, along)
        index = open_ends.pop((side, run.start), None) if tile.mask is Mask.FULL else None
        if index is None:
            index = len(joined)
            joined.append(tile)
        else:
            whole = range(getattr(joined[index], along).start, run.stop)
            joined[index] = (
                Tile(whole, side, tile.mask) if along == "queries" else Tile(side, whole, tile.mask)
            )
        if tile.mask is Mask.FULL:
            open_ends[side, run.stop] = index
    return joined
