"""Attention over pages on CPU, in numba. It reads the pool in place, and computes in fp32.

A task is one item of the work list and one KV head. Its query heads go through each page four at a time,
as a *quad*: scores, then a running softmax in base 2, then the weighted values. Arrays are flat.
"""

import math
import threading
from typing import NamedTuple

import numba
import numpy as np
import torch
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from ringattn.attention.backends.contract import NO_KEYS
from ringattn.attention.backends.paged import NO_WINDOW, PagedKernel
from ringattn.attention.backends.vectors import (
    LANES,
    LOADS_FLOAT16,
    Vector,
    add,
    exp2,
    full,
    load,
    load_float,
    maximum,
    multiply,
    multiply_add,
    prefetch,
    row_maxima,
    store,
    store_sums,
    subtract,
)
from ringattn.attention.work_list import ITEM_FIELDS, Split, WorkList

_QUERY_HEADS = 64  # of a task; their queries and outputs stay in the core's nearest caches
_ITEMS_A_THREAD = 4
_CACHE_LINE = 64  # bytes
_ONE_AT_A_TIME = threading.Lock()  # without OpenMP, numba ends a process in which two threads enter its pool
_VIEWS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}  # see `load`

_Four = tuple[Vector, Vector, Vector, Vector]  # one for each row of a quad


class _Pool(NamedTuple):
    """Strides count elements."""

    data: NDArray
    page_size: int
    kv_heads: int
    vectors: tuple[int, ...]  # one for each of a head's: numba compiles for its length, and unrolls
    page_stride: int
    token_stride: int
    value_offset: int
    head_stride: int


class _Ahead(NamedTuple):
    """A quad's share of the next page, which it prefetches while it reads this one."""

    offset: int  # from this page
    pace: int  # elements for each token that it reads


def kernel(heads: int, kv_heads: int, dim: int, dtype: torch.dtype) -> PagedKernel:
    if dtype == torch.float16 and not LOADS_FLOAT16:
        raise NotImplementedError("this CPU has no instructions for float16")
    if dim % LANES:
        raise NotImplementedError(f"it needs a head size that {LANES} divides")
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts numba's threads, which changes the setting that it shares with torch
    torch.set_num_threads(threads)
    return PagedKernel(
        "numba", attend, Split(max(1, _QUERY_HEADS * kv_heads // heads), _ITEMS_A_THREAD * threads)
    )


def attend(q: Tensor, pool: Tensor, work: WorkList[Tensor], window: int | None, scale: float) -> Tensor:
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    data = pool.as_strided([pool.numel()], [1]).view(_VIEWS.get(pool.dtype, pool.dtype)).numpy()
    shape, vectors = (pool.shape[1], pool.shape[3], *pool.stride()[:4]), (0,) * (q.shape[2] // LANES)
    queries = np.ascontiguousarray(q.float().numpy())
    arrays = [tensor.numpy() for tensor in work]
    with _ONE_AT_A_TIME:
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        return torch.from_numpy(
            _attend(queries, data, shape, vectors, *arrays, window or NO_WINDOW, scale, threads)
        )


@njit(parallel=True, nogil=True, cache=True)
def _attend(
    q: NDArray,
    data: NDArray,
    shape: tuple[int, ...],
    vectors: tuple[int, ...],
    items: NDArray,
    pages: NDArray,
    page_starts: NDArray,
    positions: NDArray,
    partials: NDArray,
    spans: NDArray,
    window: int,
    scale: float,
    threads: int,
) -> NDArray:
    _, heads, dim = q.shape
    kv_heads = shape[1]
    results = np.empty((len(partials), heads, dim + 1), np.float32)
    for thread in prange(threads):
        for task in range(thread, len(items) // ITEM_FIELDS * kv_heads, threads):
            first = task // kv_heads * ITEM_FIELDS
            first_row, rows, first_entry, entries, first_partial = items[first : first + ITEM_FIELDS]
            _run_task(
                q[first_row : first_row + rows],
                positions[first_row : first_row + rows],
                _Pool(data, shape[0], kv_heads, vectors, shape[2], shape[3], shape[4], shape[5]),
                pages[first_entry : first_entry + entries],
                page_starts[first_entry : first_entry + entries],
                task % kv_heads,
                window,
                scale,
                results[first_partial : first_partial + rows],
            )
    return _merge(results, partials, spans, len(q))


@njit(error_model="numpy")
def _run_task(
    q: NDArray,
    positions: NDArray,
    pool: _Pool,
    pages: NDArray,
    page_starts: NDArray,
    kv_head: int,
    window: int,
    scale: float,
    results: NDArray,
) -> None:
    """Fills this KV head's share of `results`, [rows, heads, dim + 1], with a base-2 log-sum-exp last."""
    dim, group = _dim(pool), q.shape[1] // pool.kv_heads
    count = len(q) * group
    quads = (count + 3) // 4
    queries, query_positions = _aligned_zeros(4 * quads * dim), np.empty(4 * quads, np.int64)
    for index in range(4 * quads):
        row, head = divmod(min(index, count - 1), group)  # the last query fills its quad
        query_positions[index] = positions[row]
        for channel in range(dim):
            queries[index * dim + channel] = q[row, kv_head * group + head, channel] * (scale / math.log(2))

    outputs = _aligned_zeros(4 * quads * dim)
    maxima, sums = np.full(quads * LANES, NO_KEYS, np.float32), np.zeros(quads * LANES, np.float32)
    scores, decays = _aligned_zeros(4 * pool.page_size + LANES), np.empty(LANES, np.float32)
    pace = pool.token_stride // quads
    for entry in range(len(pages)):
        keys = pages[entry] * pool.page_stride + kv_head * pool.head_stride
        values = keys + pool.value_offset
        # No CPU foresees the jump to the next page. Evenly spread prefetches keep the memory busy.
        next_page = (pages[min(entry + 1, len(pages) - 1)] - pages[entry]) * pool.page_stride
        for quad in range(quads):
            newest = oldest = query_positions[4 * quad]
            for index in range(4 * quad + 1, 4 * quad + 4):
                newest, oldest = max(newest, query_positions[index]), min(oldest, query_positions[index])
            start = page_starts[entry]
            tokens = min(pool.page_size, newest - start + 1)
            if tokens <= 0:
                continue
            ahead = _Ahead(next_page + quad * pool.page_size * pace, pace)
            _score(queries, 4 * quad * dim, pool, keys, tokens, scores, ahead)
            if pool.data.itemsize == 1:
                _apply_scales(scores, pool, keys, tokens)
            if start + tokens - 1 > oldest or start <= newest - window:
                _mask(scores, query_positions[4 * quad :], start, tokens, window)
            _softmax(scores, tokens, maxima, sums, quad * LANES, decays)
            if pool.data.itemsize == 1:
                _apply_scales(scores, pool, values, tokens)
            _add_values(outputs, 4 * quad * dim, decays, scores, pool, values, tokens, ahead)

    for index in range(count):
        row, head = divmod(index, group)
        result, lane = results[row, kv_head * group + head], index // 4 * LANES + index % 4
        total = np.float32(1e-30)  # so that a query without keys gives 0
        for other in range(lane, lane + LANES, 4):
            total += sums[other]
        for channel in range(dim):
            result[channel] = outputs[index * dim + channel] / total
        result[dim] = maxima[lane] + math.log2(total)


@njit(inline="always")
def _dim(pool: _Pool) -> int:
    return len(pool.vectors) * LANES


@njit(inline="always")
def _aligned_zeros(count: int) -> NDArray:
    """A vector that straddles two cache lines takes twice as long to load."""
    array = np.zeros(count + _CACHE_LINE // 4, np.float32)
    return array[-np.int64(array.ctypes.data) % _CACHE_LINE // 4 :]


@njit(inline="always")
def _load_four(array: NDArray, first: int, stride: int) -> _Four:
    return (
        load(array, first),
        load(array, first + stride),
        load(array, first + 2 * stride),
        load(array, first + 3 * stride),
    )


@njit(inline="always")
def _spread_four(array: NDArray, first: int) -> _Four:
    """Four neighbouring numbers, each in all lanes of its own vector."""
    return (
        full(load_float(array, first)),
        full(load_float(array, first + 1)),
        full(load_float(array, first + 2)),
        full(load_float(array, first + 3)),
    )


@njit(inline="always")
def _accumulate(totals: _Four, four: _Four, x: Vector) -> _Four:
    return (
        multiply_add(four[0], x, totals[0]),
        multiply_add(four[1], x, totals[1]),
        multiply_add(four[2], x, totals[2]),
        multiply_add(four[3], x, totals[3]),
    )


@njit(inline="always")
def _score(
    queries: NDArray, first: int, pool: _Pool, keys: int, tokens: int, scores: NDArray, ahead: _Ahead
) -> None:
    """`scores`, [tokens, 4], from two keys at a time."""
    zero = full(0.0)
    for token in range(0, tokens, 2):
        key = keys + token * pool.token_stride
        next_key = key + pool.token_stride if token + 1 < tokens else key
        for line in range(0, 2 * _dim(pool), _CACHE_LINE // pool.data.itemsize):
            prefetch(pool.data, keys + ahead.offset + token * ahead.pace + line)
        even = odd = (zero, zero, zero, zero)
        for channel in range(0, _dim(pool), LANES):
            quad = _load_four(queries, first + channel, _dim(pool))
            even = _accumulate(even, quad, load(pool.data, key + channel))
            odd = _accumulate(odd, quad, load(pool.data, next_key + channel))
        store_sums(scores, 4 * token, even, odd)


@njit(inline="always")
def _apply_scales(scores: NDArray, pool: _Pool, rows: int, tokens: int) -> None:
    """Each 8-bit row ends in its scale, which is cheaper to apply to its scores than to its numbers."""
    for token in range(tokens):
        scale = load_float(pool.data, rows + token * pool.token_stride + _dim(pool))
        for row in range(4):
            scores[4 * token + row] *= scale


@njit(inline="always")
def _mask(scores: NDArray, positions: NDArray, start: int, tokens: int, window: int) -> None:
    for token in range(tokens):
        for row in range(4):
            if not 0 <= positions[row] - (start + token) < window:
                scores[4 * token + row] = -np.inf


@njit(inline="always")
def _softmax(
    scores: NDArray, tokens: int, maxima: NDArray, sums: NDArray, first: int, decays: NDArray
) -> None:
    """Turns scores into weights under the new running maxima. Earlier pages' weights shrink by `decays`."""
    store(scores, 4 * tokens, full(-np.inf))  # fills the last vector
    old = new = load(maxima, first)
    for index in range(0, 4 * tokens, LANES):
        new = maximum(load(scores, index), new)
    new = row_maxima(new)
    decay = exp2(subtract(old, new))
    total = multiply(load(sums, first), decay)
    for index in range(0, 4 * tokens, LANES):
        weights = exp2(subtract(load(scores, index), new))
        store(scores, index, weights)
        total = add(total, weights)
    store(maxima, first, new)
    store(sums, first, total)
    store(decays, 0, decay)


@njit(inline="always")
def _add_values(
    outputs: NDArray,
    first: int,
    decays: NDArray,
    weights: NDArray,
    pool: _Pool,
    values: int,
    tokens: int,
    ahead: _Ahead,
) -> None:
    """Adds the weighted values to a quad's outputs, two vectors of channels at a time."""
    zero = full(0.0)
    for left in range(0, _dim(pool), 2 * LANES):
        right = min(left + LANES, _dim(pool) - LANES)  # an odd last vector is computed twice
        lefts = rights = (zero, zero, zero, zero)
        for token in range(tokens):
            value, quad = values + token * pool.token_stride, _spread_four(weights, 4 * token)
            coming = values + ahead.offset + token * ahead.pace
            prefetch(pool.data, coming + left)
            prefetch(pool.data, coming + right)
            lefts = _accumulate(lefts, quad, load(pool.data, value + left))
            rights = _accumulate(rights, quad, load(pool.data, value + right))
        for row in range(4):
            at, decay = first + row * _dim(pool), full(decays[row])
            old_left, old_right = load(outputs, at + left), load(outputs, at + right)
            store(outputs, at + left, multiply_add(old_left, decay, lefts[row]))
            store(outputs, at + right, multiply_add(old_right, decay, rights[row]))


@njit(error_model="numpy")
def _merge(results: NDArray, partials: NDArray, spans: NDArray, rows: int) -> NDArray:
    _, heads, width = results.shape
    dim = width - 1
    merged = np.zeros((rows, heads, width), np.float32)
    for row in range(rows):
        own = partials[spans[2 * row] : spans[2 * row] + spans[2 * row + 1]]
        for head in range(heads):
            largest, total = np.float32(NO_KEYS), np.float32(1e-30)
            for partial in own:
                largest = max(largest, results[partial, head, dim])
            for partial in own:
                weight = np.exp2(results[partial, head, dim] - largest)
                total += weight
                for channel in range(dim):
                    merged[row, head, channel] += weight * results[partial, head, channel]
            for channel in range(dim):
                merged[row, head, channel] /= total
            merged[row, head, dim] = (
                (largest + math.log2(total)) * math.log(2) if largest > NO_KEYS else NO_KEYS
            )
    return merged
