"""Adapters from the kernel contract to flash-attn and to torch's CUDA attention."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ringattn.attention.backends.contract import Attend, Kernel, Shape, heads_first

PLAN_BY_BUCKET = "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"


def _flash_attn(function: Callable[..., Any], lse_flag: str) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = function(
            q[None], k[None], v[None], softmax_scale=scale, causal=causal, **{lse_flag: True}
        )
        return out[0], lse[0].T

    return attend


def flash2() -> Kernel:
    return Kernel("flash2", _flash_attn(import_module("flash_attn").flash_attn_func, "return_attn_probs"))


def flash3() -> Kernel:
    try:
        interface = import_module("flash_attn_3.flash_attn_interface")
    except ImportError:
        interface = import_module("flash_attn_interface")
    # This call gives the lse in every release, and spreads a long KV over the GPU when there are few queries.
    return Kernel("flash3", _flash_attn(interface.flash_attn_with_kvcache, "return_softmax_lse"))


def flash4() -> Kernel:
    many_queries = _flash_attn(import_module("flash_attn.cute").flash_attn_func, "return_lse")

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        # It does not split the KV by itself, so a few queries would leave most of the GPU idle.
        return (many_queries if len(q) >= 256 else _torch_flash)(q, k, v, causal, scale)

    return Kernel("flash4", attend)


def _torch_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        heads_first(q), heads_first(k), heads_first(v), 0.0, causal, False, scale=scale
    )
    return out[0].transpose(0, 1), lse[0].T


def torch_flash() -> Kernel:
    return Kernel("torch-flash", _torch_flash)


def cudnn(chunk: int = 8192) -> Kernel:
    """cuDNN takes 40 ms to plan a new shape. Those of whole chunks have a plan each, and are read in place.

    Ragged shapes share one plan for each power of two, for which torch needs contiguous operands.
    The smallest go to flash, which is as fast there.
    """
    os.environ.setdefault(PLAN_BY_BUCKET, "1")  # torch reads it at the process's first cuDNN attention
    whole = [Shape(n, m, False) for n in (chunk, chunk // 2) for m in (4 * chunk, chunk, chunk // 2)]
    whole += [Shape(n, n, True) for n in (chunk, chunk // 2)]

    def is_large(n: int, m: int) -> bool:
        n, m = 1 << (n - 1).bit_length(), 1 << (m - 1).bit_length()
        return n > chunk // 32 and m > chunk // 128 and n * m > (chunk // 8) ** 2

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        if not is_large(len(q), len(k)):
            return _torch_flash(q, k, v, causal, scale)
        if (len(q), len(k), causal) not in whole:
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            heads_first(q), heads_first(k), heads_first(v), None, True, 0.0, causal, False, scale=scale
        )
        return out[0].transpose(0, 1), lse[0].flatten(1).T  # lse is [1, heads, n, 1]

    shortest = [2**power + 1 for power in range((2 * chunk).bit_length())]  # of each bucket
    ragged = [Shape(n, m, False) for n in shortest for m in shortest if n < chunk and is_large(n, m)]
    ragged += [Shape(n, n, True) for n, m, _ in ragged if n == m]
    # These prove that a plan also serves longer operands than it was made for.
    ragged += [Shape(chunk - 1, 4 * chunk - 1, False), Shape(chunk - 1, chunk - 1, True)]
    return Kernel("cudnn", attend, (*whole, *ragged))


def _efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    # It knows no grouped heads. So each KV head is a batch entry, repeated for its group with stride 0.
    group = q.shape[1] // k.shape[1]
    grouped = q.unflatten(1, (-1, group)).permute(1, 2, 0, 3)
    k, v = (x.transpose(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        grouped, k, v, None, True, 0.0, causal, scale=scale
    )
    return out.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1)[:, : len(q)].T  # lse is padded


def efficient() -> Kernel:
    """The only fused CUDA kernel that takes fp32."""
    return Kernel("efficient", _efficient)
