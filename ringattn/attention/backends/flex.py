"""Block-sparse attention on CUDA, by compiled FlexAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ringattn.attention.backends.contract import NO_KEYS, Blocks, SparseAttend, heads_first


def block_mask(blocks: Blocks, group: int) -> BlockMask:
    def in_order(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key % size <= query % size

    def looked_up(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return blocks.sees(head // group, query, key)

    size, since = blocks.size, blocks.since.repeat_interleave(group, 0)
    heads, rows, columns = since.shape
    keys = columns * (blocks.outliers or size)
    if blocks.outliers:
        read = since.new_ones(heads, rows, -(-keys // size), dtype=torch.bool)
        whole = ~read
    else:
        read, whole = since < size, since == 0
    return BlockMask.from_kv_blocks(
        *_listed(read & ~whole),  # the kernel asks `mask_mod` within these only
        *_listed(whole),
        BLOCK_SIZE=size,
        mask_mod=looked_up if blocks.gradual or blocks.outliers else in_order,
        seq_lengths=(rows * size, keys),
        compute_q_blocks=False,
    )


def _listed(marked: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many key blocks are marked, and all indices with those first."""
    order = marked.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return marked.sum(-1, dtype=torch.int32)[None], order.to(torch.int32)[None].contiguous()


def load(function: Callable[..., Any] | None = None) -> SparseAttend:
    flex: Any = function or torch.compile(flex_attention, fullgraph=True)

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, blocks: Blocks) -> tuple[Tensor, Tensor]:
        # The kernel's tiles must divide a block, and its decoding variant must never be picked.
        tiles = {"BLOCK_M": blocks.size, "BLOCK_N": blocks.size, "num_warps": 4} if blocks.size < 128 else {}
        with torch._dynamo.config.patch(recompile_limit=64):
            out, extra = flex(
                *map(heads_first, (q, k, v)),
                block_mask=block_mask(blocks, q.shape[1] // k.shape[1]),
                scale=scale,
                enable_gqa=True,
                kernel_options=tiles | {"BACKEND": "TRITON"},
                return_aux=AuxRequest(lse=True),
            )
        return out[0].transpose(0, 1), extra.lse[0].T.clamp(min=NO_KEYS)

    return attend
