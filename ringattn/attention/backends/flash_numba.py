"""The CPU's one attention kernel, in numba. It serves prefill, decode and sparse prefill.

A task is one item of a work list and one KV head. It takes each *row*, one head of one query, through
its keys a tile at a time: scores, weights in base 2, and weighted values. For many rows it packs the tile.
"""

import inspect
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from ringattn.attention.backends import in_place, products, vectors
from ringattn.attention.backends.contract import NO_KEYS
from ringattn.attention.backends.products import AMX_ROWS, COLUMNS, HAS_AMX, TILE, VECTOR_ROWS
from ringattn.attention.backends.vectors import CACHE_LINE, LANES, Vector, full, load, store
from ringattn.ops import addresses

NEVER = 2**30  # the position of a key that no query sees
_PADDING = 2 * TILE
_MOST_WEIGHT = 2.0**16


class Problem(NamedTuple):
    """Arrays of numbers are flat, and strides count elements. An entry is one page that an item reads."""

    q: NDArray
    k: NDArray
    v: NDArray
    operand: NDArray  # empty, and of the type in which to multiply
    items: NDArray  # [items, ITEM_FIELDS]
    positions: NDArray  # of each query
    pages: NDArray  # of each entry
    # [1 or kv_heads, entries]: an entry's keys count up from the first position, and stay at the last.
    first_positions: NDArray
    last_positions: NDArray
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    query_stride: int
    query_head_stride: int
    page_stride: int
    key_stride: int
    key_head_stride: int
    window: int
    scale: float


class _Tile(NamedTuple):
    """A thread's working memory. `width` is the head size, padded with zeros for the products."""

    width: int
    keys: NDArray  # [width, TILE], packed
    values: NDArray  # [TILE, width], packed
    scores: NDArray  # [AMX_ROWS, TILE]
    weights: NDArray


class _Rows(NamedTuple):
    """A task's rows. A weight is 2 ** (score - shift), where the shift is a score that the row has met."""

    positions: NDArray
    queries: NDArray  # [rows, width]
    outputs: NDArray  # [rows, width]: the weighted values so far
    sums: NDArray  # [rows, LANES]: of the weights
    shifts: NDArray


def _cached_kernel() -> Callable[..., None]:
    # numba's cache watches only this file, and what the function closes over.
    parts = (addresses, in_place, products, vectors)
    version = zlib.crc32("".join(map(inspect.getsource, parts)).encode())

    @njit(parallel=True, nogil=True, cache=True)
    def attend(
        starts: tuple, q_like: NDArray, kv_like: NDArray, rest: tuple, results: NDArray, threads: int
    ) -> None:
        """Fills `results` [partials, heads, dim + 1]: outputs, then log-sum-exp.

        It takes a `Problem` as the addresses at which q, k and v start, and the rest of its fields.
        """
        _ = version
        taken = np.zeros(1, np.int32)
        for _thread in prange(threads):
            _work(starts, q_like, kv_like, rest, taken, results)

    return attend


attend = _cached_kernel()


@njit(error_model="numpy")
def _work(
    starts: tuple, q_like: NDArray, kv_like: NDArray, rest: tuple, taken: NDArray, results: NDArray
) -> None:
    """One thread's share: whichever task is next, until none is left."""
    k, v = addresses.array_at(starts[1], 1, kv_like), addresses.array_at(starts[2], 1, kv_like)
    problem = Problem(addresses.array_at(starts[0], 1, q_like), k, v, *rest)
    width, operand = -(-problem.dim // COLUMNS) * COLUMNS, problem.operand.dtype
    tile = _Tile(
        width,
        _zeros(width * TILE, operand),
        _zeros(TILE * width, operand),
        _zeros(AMX_ROWS * TILE, results.dtype),
        _zeros(AMX_ROWS * TILE, operand),
    )
    products.prepare_products(problem.operand)
    task = vectors.take_next(taken)
    while task < len(problem.items) * problem.kv_heads:
        item, kv_head = problem.items[task // problem.kv_heads], task % problem.kv_heads
        rows = _start_rows(problem, item[0], item[1], kv_head, width)
        newest = -NEVER
        for position in rows.positions:
            newest = max(newest, position)
        count, offsets, positions = _list_keys(problem, item[2], item[3], kv_head, newest)
        if len(rows.positions) <= VECTOR_ROWS and problem.dim % LANES == 0 and problem.k.itemsize > 1:
            _attend_in_place(problem, rows, tile, count, offsets, positions)
        else:
            _attend_packed(problem, rows, tile, count, offsets, positions)
        _finish_rows(problem, rows, kv_head, width, results[item[4] :])
        task = vectors.take_next(taken)


@njit
def _zeros(count: int, dtype: np.dtype) -> NDArray:
    """A vector that straddles two cache lines takes twice as long to load."""
    array = np.zeros(count + CACHE_LINE, dtype)
    return array[-np.int64(array.ctypes.data) % CACHE_LINE // array.itemsize :]


@njit(error_model="numpy")
def _start_rows(problem: Problem, first_query: int, queries: int, kv_head: int, width: int) -> _Rows:
    group, at_once = problem.heads // problem.kv_heads, 4 * LANES // problem.operand.itemsize
    count, fp32 = queries * group, np.dtype(np.float32)
    padded = -(-count // AMX_ROWS) * AMX_ROWS
    rows = _Rows(
        np.empty(count, np.int32),
        _zeros(padded * width, problem.operand.dtype),
        _zeros(padded * width, fp32),
        _zeros(count * LANES, fp32),
        np.empty(count, fp32),
    )
    for row in range(count):
        query, head = first_query + row // group, kv_head * group + row % group
        rows.positions[row], rows.shifts[row] = problem.positions[query], NO_KEYS
        offset = query * problem.query_stride + head * problem.query_head_stride
        for step in range(0, problem.dim, at_once):
            channel = min(step, problem.dim - at_once)
            products.copy_words(rows.queries, row * width + channel, problem.q, offset, channel)
    return rows


@njit
def _list_keys(
    problem: Problem, first_entry: int, entries: int, kv_head: int, newest: int
) -> tuple[int, NDArray, NDArray]:
    """How many keys, and their offsets and positions, padded. Slots after `newest` may be unwritten."""
    table, size, count = min(kv_head, len(problem.first_positions) - 1), problem.page_size, 0
    offsets, positions = (
        np.empty(entries * size + _PADDING, np.int64),
        np.empty(entries * size + _PADDING, np.int32),
    )
    for entry in range(first_entry, first_entry + entries):
        first, last = problem.first_positions[table, entry], problem.last_positions[table, entry]
        page = problem.pages[entry] * problem.page_stride + kv_head * problem.key_head_stride
        written = size if last <= newest else min(size, max(0, newest + 1 - first))
        for token in range(written):
            offsets[np.uintp(count + token)] = page + token * problem.key_stride
            positions[np.uintp(count + token)] = min(first + token, last)
        count += written
    offsets[count : count + _PADDING], positions[count : count + _PADDING] = offsets[0], NEVER
    return count, offsets, positions


@njit(_nrt=False, error_model="numpy")
def _attend_in_place(
    problem: Problem, rows: _Rows, tile: _Tile, keys: int, offsets: NDArray, positions: NDArray
) -> None:
    count, width, dim = len(rows.positions), tile.width, problem.dim
    for key in range(0, keys, TILE):
        in_place.score(tile.scores, rows.queries, count, width, problem.k, offsets[key:], dim)
        _weigh_rows(problem, rows, 0, count, tile, positions[key:], _span(positions[key:]))
        in_place.add_values(rows.outputs, tile.weights, count, width, problem.v, offsets[key:], dim)


@njit(_nrt=False, error_model="numpy")
def _attend_packed(
    problem: Problem, rows: _Rows, tile: _Tile, keys: int, offsets: NDArray, positions: NDArray
) -> None:
    for key in range(0, keys, TILE):
        _pack(problem, offsets[key:], min(TILE, keys - key), tile)
        _attend_tile(problem, rows, tile, min(TILE, keys - key), positions[key:], offsets[key + TILE :])


@vectors.inner
def _pack(problem: Problem, offsets: NDArray, count: int, tile: _Tile) -> None:
    width, dim, in_word = tile.width, problem.dim, 4 // tile.keys.itemsize
    # All that the products read, since an earlier task's NaN would count even with a weight of 0.
    for key in range(0, -(-count // (LANES * in_word)) * LANES * in_word, LANES):
        for step in range(0, dim, LANES * in_word):
            channel = min(step, dim - LANES * in_word)  # the last vector may overlap the one before
            keys = (tile.keys, channel * TILE + key * in_word, TILE * in_word)
            values = (tile.values, key * width + channel * in_word, width * in_word)
            products.pack(keys, problem.k, offsets[key:], channel, dim, True)
            products.pack(values, problem.v, offsets[key:], channel, dim, False)


@vectors.inner
def _attend_tile(
    problem: Problem, rows: _Rows, tile: _Tile, used: int, positions: NDArray, coming: NDArray
) -> None:
    width, span, in_word = tile.width, _span(positions), 4 // tile.keys.itemsize
    at_once, count = AMX_ROWS if HAS_AMX and in_word == 2 else VECTOR_ROWS, len(rows.positions)
    depth = -(-used // (LANES * in_word)) * LANES  # words

    for first in range(0, count, at_once):
        # Each product of the first rows prefetches a share of the coming values, as `_pack` did the keys.
        pace = 0 if first else COLUMNS * in_word // 2
        for key in range(0, TILE, COLUMNS):
            ahead = (problem.v, coming[key // 2], pace)
            queries, keys = (rows.queries, first * width, width), (tile.keys, key * in_word, TILE * in_word)
            products.product((tile.scores, key, TILE), queries, keys, width // in_word, False, ahead)
        _weigh_rows(problem, rows, first, min(first + at_once, count), tile, positions, span)
        for channel in range(0, width, COLUMNS):
            outputs = (rows.outputs, first * width + channel, width)
            values = (tile.values, channel * in_word, width * in_word)
            ahead = (problem.v, coming[TILE // 2] + channel * TILE // 2, pace)
            products.product(outputs, (tile.weights, 0, TILE), values, depth, True, ahead)


@vectors.inner
def _span(positions: NDArray) -> tuple[int, int]:
    """A tile's oldest and newest."""
    oldest, newest = positions[0], positions[0]
    for key in range(TILE):
        oldest, newest = min(oldest, positions[key]), max(newest, positions[key])
    return oldest, newest


@vectors.inner
def _weigh_rows(
    problem: Problem,
    rows: _Rows,
    first: int,
    stop: int,
    tile: _Tile,
    positions: NDArray,
    span: tuple[int, int],
) -> None:
    """From these rows' scores to their weights."""
    scale = full(problem.scale / math.log(2))
    for row in range(first, stop):
        view = _View((row - first) * TILE, scale, rows.positions[row], problem.window, positions)
        sees_all = span[1] <= view.position < span[0] + view.window
        total = _weigh(tile, view, rows.shifts[row], sees_all)
        if vectors.any_above(total, _MOST_WEIGHT):
            _raise_shift(tile, view, rows, row)
            total = _weigh(tile, view, rows.shifts[row], False)
        store(rows.sums, row * LANES, vectors.add(load(rows.sums, row * LANES), total))


class _View(NamedTuple):
    """How one row sees a tile."""

    first: int  # its first score
    scale: Vector
    position: int
    window: int
    key_positions: NDArray


@vectors.inner
def _exponents(tile: _Tile, view: _View, key: int, shift: float, sees_all: bool) -> Vector:
    shifted = vectors.multiply_add(load(tile.scores, view.first + key), view.scale, full(-shift))
    return shifted if sees_all else vectors.hide(shifted, view.key_positions, key, view.position, view.window)


@vectors.inner
def _weigh(tile: _Tile, view: _View, shift: float, sees_all: bool) -> Vector:
    """Stores a row's weights, and returns their sums. If those are too large, the shift has to rise."""
    total = full(0.0)
    for key in range(0, TILE, LANES):
        weights = vectors.exp2(_exponents(tile, view, key, shift, sees_all), tile.weights)
        store(tile.weights, view.first + key, weights)
        total = vectors.add(total, weights)
    return total


@vectors.inner
def _raise_shift(tile: _Tile, view: _View, rows: _Rows, row: int) -> None:
    """To the row's largest score in this tile. What it has added up so far shrinks to match."""
    peak = full(NO_KEYS)
    for key in range(0, TILE, LANES):
        peak = vectors.maximum(_exponents(tile, view, key, np.float32(0), False), peak)
    shift = vectors.largest(peak)
    decay = vectors.exp2(full(rows.shifts[row] - shift), rows.sums)
    rows.shifts[row] = shift
    store(rows.sums, row * LANES, vectors.multiply(load(rows.sums, row * LANES), decay))
    for index in range(row * tile.width, (row + 1) * tile.width, LANES):
        store(rows.outputs, index, vectors.multiply(load(rows.outputs, index), decay))


@njit(_nrt=False, error_model="numpy", fastmath={"reassoc"})
def _finish_rows(problem: Problem, rows: _Rows, kv_head: int, width: int, results: NDArray) -> None:
    group, dim = problem.heads // problem.kv_heads, problem.dim
    for row in range(len(rows.positions)):
        result, total = results[row // group, kv_head * group + row % group], np.float32(0)
        for lane in range(LANES):
            total += rows.sums[np.uintp(row * LANES + lane)]
        share = full(1 / total if total else 0)
        for step in range(0, dim, LANES):
            channel = min(step, dim - LANES)
            store(result, channel, vectors.multiply(load(rows.outputs, row * width + channel), share))
        result[dim] = rows.shifts[row] * math.log(2) + math.log(total) if total else NO_KEYS
