"""A tile's two products for a few rows, which would not repay its packing. They read the pool in place.

`offsets` are those of the tile's heads, and then of the next tile's, which is prefetched.
"""

from numpy.typing import NDArray

from ringattn.attention.backends import vectors
from ringattn.attention.backends.products import TILE
from ringattn.attention.backends.vectors import CACHE_LINE, LANES, full, load, multiply_add, store

_AT_ONCE = 4  # keys


@vectors.inner
def score(
    scores: NDArray, queries: NDArray, rows: int, width: int, k: NDArray, offsets: NDArray, dim: int
) -> None:
    """scores [rows, TILE] = queries [rows, width] times the keys."""
    for key in range(0, TILE, _AT_ONCE):
        _prefetch(k, offsets[key + TILE :], dim)
        heads = offsets[key], offsets[key + 1], offsets[key + 2], offsets[key + 3]
        for row in range(rows):
            a = b = c = d = full(0.0)
            for channel in range(0, dim, LANES):
                query = load(queries, row * width + channel)
                a = multiply_add(query, load(k, heads[0] + channel), a)
                b = multiply_add(query, load(k, heads[1] + channel), b)
                c = multiply_add(query, load(k, heads[2] + channel), c)
                d = multiply_add(query, load(k, heads[3] + channel), d)
            vectors.store_sums(scores, row * TILE + key, (a, b, c, d))


@vectors.inner
def add_values(
    outputs: NDArray, weights: NDArray, rows: int, width: int, v: NDArray, offsets: NDArray, dim: int
) -> None:
    """outputs [rows, width] += weights [rows, TILE] times the values."""
    for key in range(0, TILE, _AT_ONCE):
        _prefetch(v, offsets[key + TILE :], dim)
        heads = offsets[key], offsets[key + 1], offsets[key + 2], offsets[key + 3]
        for row in range(rows):
            own = load(weights, row * TILE + key)
            factors = vectors.lane(own, 0), vectors.lane(own, 1), vectors.lane(own, 2), vectors.lane(own, 3)
            for channel in range(0, dim, LANES):
                total = load(outputs, row * width + channel)
                for n in range(_AT_ONCE):
                    total = multiply_add(factors[n], load(v, heads[n] + channel), total)
                store(outputs, row * width + channel, total)


@vectors.inner
def _prefetch(array: NDArray, offsets: NDArray, dim: int) -> None:
    for channel in range(0, dim, CACHE_LINE // array.itemsize):
        for n in range(_AT_ONCE):
            vectors.prefetch(array, offsets[n] + channel)
