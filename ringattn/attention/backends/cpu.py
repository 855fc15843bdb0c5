"""Dense, sparse and paged attention on CPU, each as a `Problem` for the one numba kernel."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
import torch
from numba.np.ufunc import parallel
from numpy.typing import NDArray
from torch import Tensor

from ringattn.attention.backends import flash_numba, products, vectors
from ringattn.attention.backends.contract import NO_KEYS, OWN_BLOCK, Blocks
from ringattn.attention.backends.flash_numba import NEVER
from ringattn.attention.backends.paged import NO_WINDOW, PagedKernel
from ringattn.attention.work_list import ITEM_FIELDS, Split, WorkList
from ringattn.ops.addresses import LIKE
from ringattn.ops.pointwise_numba import merge_partials

_TASK_ROWS = 512  # enough to repay the packing of a tile
_ITEMS_A_THREAD = 2


class _Work(NamedTuple):
    """The arrays of a `Problem` that say which queries read which keys."""

    items: NDArray
    positions: NDArray
    pages: NDArray
    first_positions: NDArray
    last_positions: NDArray


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """All keys are one page. The last queries come first, as they see the most."""
    count = len(q)
    size = min(max(1, _TASK_ROWS * k.shape[1] // q.shape[1]), -(-count // torch.get_num_threads()))
    items = [(first, min(size, count - first), 0, 1, first) for first in reversed(range(0, count, size))]
    lists = items, np.arange(count), [0], [[0]], [[NEVER if causal else 0]]
    return _attend_once(q, k[None], v[None], lists, scale)


def sparse(q: Tensor, k: Tensor, v: Tensor, scale: float, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Each block of keys is a page. A position is a place in a block of queries, so `since` is a key's."""
    size, (_, rows, columns) = blocks.size, blocks.since.shape
    items = [(row * size, size, row * columns, columns, row * size) for row in reversed(range(rows))]
    since, places = blocks.since.flatten(1).numpy(), np.arange(len(q)) % size
    first, last = since.clip(min=0), np.where(since == OWN_BLOCK, size, since)
    if blocks.outliers:  # the queries before `since` see them, so positions count down
        first, last, places = 1 - since, 1 - since, -places
    lists = items, places, np.tile(np.arange(columns), rows), first, last
    return _attend_once(q, k.unflatten(0, (columns, -1)), v.unflatten(0, (columns, -1)), lists, scale)


def _attend_once(q: Tensor, k: Tensor, v: Tensor, lists: tuple, scale: float) -> tuple[Tensor, Tensor]:
    """For items that give each query one result."""
    assert k.stride() == v.stride() and k.dtype == v.dtype
    work = _Work(*(np.ascontiguousarray(numbers, np.int32) for numbers in lists))
    results = torch.from_numpy(_run(q, k, v.data_ptr(), work, None, scale, len(q)))
    return results[..., :-1], results[..., -1]


class Paged:
    """A `PagedAttend`. All layers of a step bring the same work list, so it keeps the last one's arrays."""

    def __init__(self) -> None:
        self._last: WorkList[Tensor] | None = None

    def __call__(
        self, q: Tensor, pool: Tensor, work: WorkList[Tensor], window: int | None, scale: float
    ) -> Tensor:
        if work is not self._last:
            items, pages, starts, positions, self._partials, self._spans = (x.numpy() for x in work)
            items = items[: len(items) // ITEM_FIELDS * ITEM_FIELDS].reshape(-1, ITEM_FIELDS)
            self._work = _Work(items, positions, pages, starts[None], np.full_like(starts, NEVER)[None])
            self._last = work
        values = pool.data_ptr() + pool.stride(2) * pool.itemsize
        results = _run(q, pool, values, self._work, window, scale, len(self._partials))
        merged = np.empty((q.shape[0], *results.shape[1:]), np.float32)
        merge_partials(results, self._partials, self._spans, NO_KEYS, merged)
        return torch.from_numpy(merged)


def paged_kernel(heads: int, kv_heads: int) -> PagedKernel:
    split = Split(max(1, _TASK_ROWS * kv_heads // heads), _ITEMS_A_THREAD * torch.get_num_threads())
    return PagedKernel("numba", Paged(), split)


def _run(
    q: Tensor, k: Tensor, values: int, work: _Work, window: int | None, scale: float, partials: int
) -> NDArray:
    """`k` is [pages, page size, ..., kv_heads, width]. The values, with its strides, begin at `values`."""
    (_, heads, dim), (_, page_size, *_, kv_heads, _), strides = q.shape, k.shape, k.stride()
    assert q.stride(2) == strides[-1] == 1
    shape = heads, kv_heads, dim, page_size, *q.stride()[:2], *strides[:2], strides[-2]
    rest = (_operand(q.dtype, dim), *work, *shape, min(window or NO_WINDOW, NO_WINDOW), float(scale))
    results = np.empty((partials, heads, dim + 1), np.float32)
    threads = min(torch.get_num_threads(), _start_threads())
    with _pool_guard():
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        flash_numba.attend(
            (q.data_ptr(), k.data_ptr(), values), LIKE[q.dtype], LIKE[k.dtype], rest, results, threads
        )
    return results


@cache
def _start_threads() -> int:
    """How many numba has."""
    # numba's own lock is a named semaphore. It starts a helper process, which warns when a rank is killed.
    parallel._backend_init_process_lock = threading.RLock()
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts them, which changes the setting that numba shares with torch
    torch.set_num_threads(threads)
    return numba.config.NUMBA_NUM_THREADS


@cache
def _pool_guard() -> AbstractContextManager:
    """Without OpenMP, numba ends a process in which two threads enter its pool."""
    return threading.RLock() if numba.threading_layer() == "workqueue" else nullcontext()


@cache
def _operand(dtype: torch.dtype, dim: int) -> NDArray:
    """An empty array of the type in which this CPU multiplies such a model's numbers."""
    if dim < vectors.LANES:
        raise NotImplementedError(f"it needs a head size of at least {vectors.LANES}")
    if dtype == torch.float16 and not vectors.LOADS_FLOAT16:
        raise NotImplementedError("this CPU has no instructions for float16")
    # Linux lets a process use AMX once it has asked.
    has_bf16 = torch.cpu._init_amx() if products.HAS_AMX else products.MULTIPLIES_BF16
    return LIKE[dtype if dtype == torch.bfloat16 and has_bf16 and dim >= 2 * vectors.LANES else torch.float32]
