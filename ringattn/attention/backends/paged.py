"""What a kernel over pages offers, and the plain reference that it must match."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ringattn.attention.backends.contract import NO_KEYS
from ringattn.attention.work_list import ITEM_FIELDS, Split, WorkList
from ringattn.ops.encoding import Encoding

# (q [rows, heads, dim], pool [pages, page size, 2, kv_heads, width], work, window, scale)
#   -> [rows, heads, dim + 1] in fp32: each output, and after it the natural log-sum-exp of its scores.
# The pool is in `q`'s type, or is int8 rows of `Encoding`; only its last dimension need be dense.
# Slots past an item's newest query may hold anything, even NaN. A row that sees no key gives 0 and NO_KEYS.
PagedAttend = Callable[[Tensor, Tensor, WorkList[Tensor], int | None, float], Tensor]

NO_WINDOW = 2**30  # for a kernel that takes a number: wider than any sequence
_KEYS_AT_ONCE = 2048


@dataclass(frozen=True)
class PagedKernel:
    name: str
    attend: PagedAttend
    split: Split
    capturable: bool = False  # it never waits for the device, so a CUDA graph can hold it


def reference(q: Tensor, pool: Tensor, work: WorkList[Tensor], window: int | None, scale: float) -> Tensor:
    """Plain torch in fp32, over gathered pages."""
    page_size, kv_heads = pool.shape[1], pool.shape[3]
    decode = Encoding(torch.float32, quantized=pool.dtype == torch.int8).decode
    queries = (q.float() * scale).unflatten(1, (kv_heads, -1))
    out, lse = torch.zeros_like(queries), torch.full_like(queries[..., :1], NO_KEYS)
    pages_at_once = max(1, _KEYS_AT_ONCE // page_size)
    for first_row, row_count, first_entry, entry_count, _ in work.items.view(-1, ITEM_FIELDS).tolist():
        rows, stop_entry = slice(first_row, first_row + row_count), first_entry + entry_count
        for first in range(first_entry, stop_entry, pages_at_once):
            entries = slice(first, min(first + pages_at_once, stop_entry))
            key_positions = work.page_starts[entries, None] + torch.arange(page_size, device=q.device)
            distance = work.positions[rows, None] - key_positions.flatten()
            visible = (distance >= 0) & (distance < (window or torch.inf))
            read = visible.any(0)
            k, v = decode(pool[work.pages[entries]].flatten(0, 1)[read]).float().unbind(1)

            scores = torch.einsum("nhgd,mhd->nhgm", queries[rows], k)
            scores = scores.masked_fill(~visible[:, None, None, read], -torch.inf)
            total = torch.logaddexp(lse[rows], scores.logsumexp(-1, keepdim=True))
            added = torch.einsum("nhgm,mhd->nhgd", (scores - total).exp(), v)
            out[rows] = out[rows] * (lse[rows] - total).exp() + added
            lse[rows] = total
    return torch.cat((out, lse), -1).flatten(1, 2)


def plain() -> PagedKernel:
    return PagedKernel("torch", reference, Split(rows=128, items=1))
