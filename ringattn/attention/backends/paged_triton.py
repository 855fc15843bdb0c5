"""Attention over pages on CUDA, in Triton. It reads the pool in place, and never waits for the host.

One program takes one item of the work list and one KV head; a second kernel merges each row's partials.
The grids follow the arrays' lengths and all else is read on the device, so a CUDA graph can hold both.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringattn.attention.backends import contract
from ringattn.attention.backends.paged import NO_WINDOW, PagedKernel
from ringattn.attention.work_list import ITEM_FIELDS, Split, WorkList

_NO_KEYS = tl.constexpr(contract.NO_KEYS)
_LN_2 = tl.constexpr(math.log(2))
_ITEM_FIELDS = tl.constexpr(ITEM_FIELDS)
_FEW = tl.constexpr(16)  # the smallest tile of query heads that a product takes
_PROGRAMS_A_CORE = 2
_TILE_BYTES = 2**14  # of keys; of queries twice that. This fits the smallest shared memory, sm_89's


def kernel(heads: int, kv_heads: int, dim: int, dtype: torch.dtype, cores: int) -> PagedKernel:
    group = heads // kv_heads
    split = Split(_most_query_heads(group, dim, dtype) // group, -(-_PROGRAMS_A_CORE * cores // kv_heads))
    return PagedKernel("triton", attend, split, capturable=True)


def attend(q: Tensor, pool: Tensor, work: WorkList[Tensor], window: int | None, scale: float) -> Tensor:
    rows, heads, dim = q.shape
    outputs = q.new_empty(len(work.partials), heads, dim, dtype=torch.float32)
    lses = q.new_empty(len(work.partials), heads, dtype=torch.float32)
    merged = q.new_empty(rows, heads, dim + 1, dtype=torch.float32)
    if items := len(work.items) // ITEM_FIELDS:
        lists = work.items, work.pages, work.page_starts, work.positions
        attend_items[items, pool.shape[3]](
            q, pool, *lists, outputs, lses, window or NO_WINDOW, scale, **constants(q, pool)
        )
    merge_partials[rows, heads](
        outputs, lses, work.partials, work.partial_spans, merged, heads, dim, _padded(dim)
    )
    return merged


def constants(q: Tensor, pool: Tensor) -> dict[str, Any]:
    """All that `attend_items` is compiled for. None of it changes from step to step."""
    (_, heads, dim), (_, page_size, _, kv_heads, _) = q.shape, pool.shape
    return {
        "Q_STRIDES": q.stride()[:2],
        "POOL_STRIDES": pool.stride()[:4],
        "PAGE_SIZE": page_size,
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "BLOCK_D": _padded(dim),
        "BLOCK_M": _most_query_heads(heads // kv_heads, dim, q.dtype),
        "BLOCK_N": _tile_rows(dim, q.dtype),
        "num_warps": 8,
        "num_stages": 3,
    }


def _padded(count: int) -> int:
    return max(16, triton.next_power_of_2(count))


def _tile_rows(dim: int, dtype: torch.dtype) -> int:
    return min(64, max(16, _TILE_BYTES // (_padded(dim) * dtype.itemsize)))


def _most_query_heads(group: int, dim: int, dtype: torch.dtype) -> int:
    return max(2 * _tile_rows(dim, dtype), _padded(group))


@triton.jit(do_not_specialize=["window"])
def attend_items(
    q: tl.tensor,
    pool: tl.tensor,
    items: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    lses: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    Q_STRIDES: tl.constexpr,
    POOL_STRIDES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    item = items + tl.program_id(0) * _ITEM_FIELDS
    rows = tl.load(item + 1)
    arguments = (q, pool, item, pages, page_starts, positions, outputs, lses, window, scale)
    # A lone sequence has few query heads, and a whole tile of padding would slow its reading.
    if rows * GROUP > _FEW:
        _attend_item(
            *arguments, Q_STRIDES, POOL_STRIDES, PAGE_SIZE, HEADS, GROUP, DIM, BLOCK_D, BLOCK_M, BLOCK_N
        )
    elif rows > 0:
        _attend_item(
            *arguments, Q_STRIDES, POOL_STRIDES, PAGE_SIZE, HEADS, GROUP, DIM, BLOCK_D, _FEW, BLOCK_N
        )


@triton.jit
def _attend_item(
    q: tl.tensor,
    pool: tl.tensor,
    item: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    lses: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    Q_STRIDES: tl.constexpr,
    POOL_STRIDES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A running softmax in base 2, of the query heads that share this KV head, over the item's pages."""
    first_row, rows, first_entry = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    slots, first_partial = tl.load(item + 3) * PAGE_SIZE, tl.load(item + 4)
    kv_head, channel = tl.program_id(1), tl.arange(0, BLOCK_D)
    row, head = tl.arange(0, BLOCK_M) // GROUP, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    is_query, is_channel = row < rows, (channel < DIM)[None, :]

    query = q + (first_row + row) * Q_STRIDES[0] + head * Q_STRIDES[1]
    queries = tl.load(query[:, None] + channel[None, :], mask=is_query[:, None] & is_channel, other=0)
    position = tl.load(positions + first_row + row, mask=is_query, other=-1)
    newest = tl.max(position)

    largest = tl.full([BLOCK_M], _NO_KEYS, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first_slot in range(0, slots, BLOCK_N):
        slot = first_slot + tl.arange(0, BLOCK_N)
        if PAGE_SIZE % BLOCK_N == 0:  # the tile lies within one page
            entry, in_run = first_entry + first_slot // PAGE_SIZE, True
        else:
            entry, in_run = first_entry + slot // PAGE_SIZE, slot < slots
        page = tl.load(pages + entry, mask=in_run, other=0).to(tl.int64)
        key_position = tl.load(page_starts + entry, mask=in_run, other=newest + 1) + slot % PAGE_SIZE
        key = pool + page * POOL_STRIDES[0] + slot % PAGE_SIZE * POOL_STRIDES[1] + kv_head * POOL_STRIDES[3]
        written = key_position <= newest  # later slots may hold anything

        keys = _load_rows(key, written, channel, DIM, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale / _LN_2)
        distance = position[:, None] - key_position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        values = _load_rows(key + POOL_STRIDES[2], written, channel, DIM, queries.dtype)
        output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], input_precision="ieee")
        largest, total = new_largest, total * decay + tl.sum(weights, 1)

    total += 1e-30  # so that a query without keys gives 0
    partial = (first_partial + row).to(tl.int64) * HEADS + head
    tl.store(lses + partial, largest + tl.log2(total), mask=is_query)
    target = outputs + partial[:, None] * DIM + channel[None, :]
    tl.store(target, output / total[:, None], mask=is_query[:, None] & is_channel)


@triton.jit
def _load_rows(
    starts: tl.tensor, present: tl.tensor, channel: tl.tensor, DIM: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Keys or values in the model's type. An 8-bit row ends in its fp32 scale."""
    rows = tl.load(
        starts[:, None] + channel[None, :], mask=present[:, None] & (channel < DIM)[None, :], other=0
    )
    if rows.dtype == tl.int8:
        scales = tl.load((starts + DIM).to(tl.pointer_type(tl.float32)), mask=present, other=0)
        rows = (rows.to(tl.float32) * scales[:, None]).to(dtype)
    return rows


@triton.jit
def merge_partials(
    outputs: tl.tensor,
    lses: tl.tensor,
    partials: tl.tensor,
    spans: tl.tensor,
    merged: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    first, count = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)

    largest = tl.full([], _NO_KEYS, tl.float32)
    total = tl.full([], 0, tl.float32)
    output = tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, count, _FEW):
        index = start + tl.arange(0, _FEW)
        present = index < count
        partial = tl.load(partials + first + index, mask=present, other=0).to(tl.int64) * HEADS + head
        lse = tl.load(lses + partial, mask=present, other=float("-inf"))
        source = outputs + partial[:, None] * DIM + channel[None, :]
        parts = tl.load(source, mask=present[:, None] & (channel < DIM)[None, :], other=0)

        new_largest = tl.maximum(largest, tl.max(lse))
        weights, decay = tl.exp2(lse - new_largest), tl.exp2(largest - new_largest)
        output = output * decay + tl.sum(parts * weights[:, None], 0)
        largest, total = new_largest, total * decay + tl.sum(weights)

    total += 1e-30
    target = merged + (row * HEADS + head) * (DIM + 1)
    tl.store(target + channel, output / total, mask=channel < DIM)
    tl.store(target + DIM, tl.where(largest > _NO_KEYS, (largest + tl.log2(total)) * _LN_2, _NO_KEYS))
