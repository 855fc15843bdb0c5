"""Dense, sparse and paged attention on CPU, each as a `Problem` for the one numba kernel."""

import threading
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringattn.attention.backends import flash_numba, products, vectors
from ringattn.attention.backends.contract import OWN_BLOCK, Blocks
from ringattn.attention.backends.flash_numba import NEVER
from ringattn.attention.backends.paged import NO_WINDOW, PagedKernel
from ringattn.attention.work_list import ITEM_FIELDS, Split, WorkList

_TASK_ROWS = 512  # enough to repay the packing of a tile
_ITEMS_A_THREAD = 2
_ONE_AT_A_TIME = threading.Lock()  # without OpenMP, numba ends a process in which two threads enter its pool
_VIEWS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}

_Entries = tuple[NDArray, NDArray, NDArray]  # a `Problem`'s pages, first positions and last positions


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """All keys are one page. The last queries come first, as they see the most."""
    count = len(q)
    size = min(max(1, _TASK_ROWS * k.shape[1] // q.shape[1]), -(-count // torch.get_num_threads()))
    items = [(first, min(size, count - first), 0, 1, first) for first in reversed(range(0, count, size))]
    entries = _ints([0]), _ints([[0]]), _ints([[NEVER if causal else 0]])
    results = _run(q, k[None], v[None], _ints(items), _ints(np.arange(count)), entries, None, scale, count)
    return results[..., :-1], results[..., -1]


def sparse(q: Tensor, k: Tensor, v: Tensor, scale: float, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Each block of keys is a page. A position is a place in a block of queries, so `since` is a key's."""
    size, (_, rows, columns) = blocks.size, blocks.since.shape
    items = [(row * size, size, row * columns, columns, row * size) for row in reversed(range(rows))]
    since, places = blocks.since.flatten(1).numpy(), np.arange(len(q)) % size
    first, last = since.clip(min=0), np.where(since == OWN_BLOCK, size, since)
    if blocks.outliers:  # the queries before `since` see them, so positions count down
        first, last, places = 1 - since, 1 - since, -places
    entries = _ints(np.tile(np.arange(columns), rows)), _ints(first), _ints(last)
    k, v = k.unflatten(0, (columns, -1)), v.unflatten(0, (columns, -1))
    results = _run(q, k, v, _ints(items), _ints(places), entries, None, scale, len(q))
    return results[..., :-1], results[..., -1]


def paged(q: Tensor, pool: Tensor, work: WorkList[Tensor], window: int | None, scale: float) -> Tensor:
    items, pages, starts, positions, partials, spans = (tensor.numpy() for tensor in work)
    entries = pages, starts[None], np.full_like(starts, NEVER)[None]
    items = items[: len(items) // ITEM_FIELDS * ITEM_FIELDS].reshape(-1, ITEM_FIELDS)
    k, v = pool.unbind(2)
    results = _run(q, k, v, items, positions, entries, window, scale, len(partials))
    merged = results.new_empty(len(q), *results.shape[1:])
    flash_numba.merge(results.numpy(), partials, spans, merged.numpy())
    return merged


def paged_kernel(heads: int, kv_heads: int) -> PagedKernel:
    split = Split(max(1, _TASK_ROWS * kv_heads // heads), _ITEMS_A_THREAD * torch.get_num_threads())
    return PagedKernel("numba", paged, split)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    items: NDArray,
    positions: NDArray,
    entries: _Entries,
    window: int | None,
    scale: float,
    partials: int,
) -> Tensor:
    """`k` and `v` are [pages, page size, kv_heads, width], with equal strides."""
    assert k.stride() == v.stride()
    (_, heads, dim), (_, page_size, kv_heads, _) = q.shape, k.shape
    arrays = _flat(q), _flat(k), _flat(v), _operand(q.dtype, dim), items, positions, *entries
    shape = heads, kv_heads, dim, page_size, *q.stride()[:2], *k.stride()[:3]
    problem = (*arrays, *shape, min(window or NO_WINDOW, NO_WINDOW), float(scale))
    results = torch.empty(partials, heads, dim + 1, dtype=torch.float32)
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    with _ONE_AT_A_TIME:
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        flash_numba.attend(problem, results.numpy(), threads)
    return results


@cache
def _operand(dtype: torch.dtype, dim: int) -> NDArray:
    """An empty array of the type in which this CPU multiplies such a model's numbers."""
    if dim < vectors.LANES:
        raise NotImplementedError(f"it needs a head size of at least {vectors.LANES}")
    if dtype == torch.float16 and not vectors.LOADS_FLOAT16:
        raise NotImplementedError("this CPU has no instructions for float16")
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts numba's threads, which changes the setting that it shares with torch
    torch.set_num_threads(threads)
    # Linux lets a process use AMX once it has asked.
    has_bf16 = torch.cpu._init_amx() if products.HAS_AMX else products.MULTIPLIES_BF16
    return np.empty(
        0, np.uint16 if dtype == torch.bfloat16 and has_bf16 and dim >= 2 * vectors.LANES else np.float32
    )


def _flat(x: Tensor) -> NDArray:
    """An array that begins where `x` does. The kernel goes by `x`'s strides."""
    return x.as_strided([1], [1]).view(_VIEWS.get(x.dtype, x.dtype)).numpy()


def _ints(numbers: object) -> NDArray:
    return np.ascontiguousarray(numbers, np.int32)
