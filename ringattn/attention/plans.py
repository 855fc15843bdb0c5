"""Which queries meet which keys while KV rotates, and when. Pure planning: no tensors and no processes.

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
    keys: range  # rows of the parcel
    mask: Mask


@dataclass(frozen=True)
class Hop:
    """One parcel at one rank."""

    own_rows: range | None  # of this rank's own KV; None for what the previous hop received
    keys: list[range]  # the positions of its KV
    tiles: list[Tile]
    exchanges: bool  # the same on every rank, even one that has nothing to send or receive
    send: int  # tokens for the next rank: all of the parcel, or none
    receive: int


def plan_rotation(
    layout: Layout,
    queries: Sequence[list[range]],
    new: range,
    rank: int,
    window: int | None,
    parcel: int,
    new_apart: bool = True,
) -> list[Hop]:
    """KV goes round the ring in parcels of at most `parcel` tokens, and meets each rank's `queries`.

    `new` are the positions being added, which end the layout. A parcel travels only as far as
    the last rank that reads it. With `new_apart` they travel by themselves, which keeps tiles large.
    """
    ranks = len(queries)
    oldest = new.start - window + 1 if window else 0
    split = new.start if new_apart else new.stop
    hops = []
    for positions in (range(split, new.stop), range(oldest, split)):
        held = [layout.rows(origin, positions) for origin in range(ranks)]
        for offset in range(0, max(map(len, held)), parcel):
            rows = [all_rows[offset : offset + parcel] for all_rows in held]
            keys = [layout.runs(origin, rows[origin]) for origin in range(ranks)]
            reach = [_last_reader(keys[origin], origin, queries, window) for origin in range(ranks)]
            for hop in range(max(reach) + 1):
                origin, upstream = (rank - hop) % ranks, (rank - hop - 1) % ranks
                hops.append(
                    Hop(
                        own_rows=None if hop else rows[rank],
                        keys=keys[origin],
                        tiles=cover(queries[rank], keys[origin], window),
                        exchanges=hop < max(reach),
                        send=len(rows[origin]) if hop < reach[origin] else 0,
                        receive=len(rows[upstream]) if hop < reach[upstream] else 0,
                    )
                )
    return hops


def plan_whole(
    layout: Layout, rank: int, parcel: int, causal: bool = True, window: int | None = None
) -> list[Hop]:
    """Every position of `layout` is both a query and a key."""
    offset = 0 if causal else layout.stop  # without a causal mask, the queries stand after all keys
    everything = range(layout.stop)
    queries = [
        [_shift(run, offset) for run in layout.owned(owner, everything)] for owner in range(layout.ranks)
    ]
    return plan_rotation(layout, queries, everything, rank, window, parcel)


def _last_reader(keys: list[range], origin: int, queries: Sequence[list[range]], window: int | None) -> int:
    """Hops from `origin` to the farthest rank that sees any of these keys."""
    for hop in range(len(queries) - 1, 0, -1):
        for run in queries[(origin + hop) % len(queries)]:
            if any(key.start < run.stop and (not window or key[-1] > run.start - window) for key in keys):
                return hop
    return 0


def cover(queries: list[range], keys: list[range], window: int | None) -> list[Tile]:
    """Tiles that hold each visible pair of these runs of positions exactly once."""
    if not queries or not keys:
        return []
    if window and queries[-1][-1] - window < keys[0].start:
        window = None  # it hides nothing here
    all_queries, all_keys = range(sum(map(len, queries))), range(sum(map(len, keys)))
    if not window and keys[-1][-1] <= queries[0].start:  # as nearly all parcels of a long prompt are
        return [Tile(all_queries, all_keys, Mask.FULL)]
    if not window and queries == keys:  # sorted positions against themselves, whatever their gaps
        return [Tile(all_queries, all_keys, Mask.CAUSAL)]

    tiles = []
    for query_run, query_row in zip(queries, accumulate(map(len, queries), initial=0), strict=False):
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
