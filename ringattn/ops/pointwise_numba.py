"""Norm and RoPE on CPU, each in one pass. In decode, torch's many small calls cost more than their work.

They take fp32, or bf16 as its bits in uint16, and compute in fp32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    _add_norm(_array(residual), _array(update), _array(weight), eps, _array(total), _array(normed))
    return total, normed


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    _rotate(_array(qkv), _array(cos), _array(sin), heads)


def _array(x: Tensor) -> NDArray:
    return (x if x.dtype is torch.float32 else x.view(torch.uint16)).numpy()


@intrinsic
def _widen(_: Any, number: Any) -> tuple[Any, Callable[..., Any]]:
    """An array's element as fp32."""

    def from_bf16(bits: Any) -> Any:
        return np.uint32(bits << 16).view(np.float32)

    return types.float32(number), _emitter(from_bf16 if number == types.uint16 else lambda x: x)


@intrinsic
def _narrow(_: Any, number: Any, like: Any) -> tuple[Any, Callable[..., Any]]:
    """An fp32 number as an element of the array `like`, rounded to the nearest."""

    def to_bf16(x: Any, _: Any) -> Any:
        bits = np.float32(x).view(np.uint32)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    return like.dtype(types.float32, like), _emitter(
        to_bf16 if like.dtype == types.uint16 else lambda x, _: x
    )


def _emitter(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, arguments: context.compile_internal(
        builder, function, signature, arguments
    )


@njit(cache=True, nogil=True, fastmath={"reassoc"}, error_model="numpy")
def _add_norm(
    residual: NDArray, update: NDArray, weight: NDArray, eps: float, total: NDArray, normed: NDArray
) -> None:
    for token in range(len(residual)):
        squares = np.float32(0)
        for channel in range(len(weight)):
            added = _narrow(_widen(residual[token, channel]) + _widen(update[token, channel]), total)
            total[token, channel] = added
            squares += _widen(added) * _widen(added)
        scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for channel in range(len(weight)):
            normed[token, channel] = _narrow(
                _widen(total[token, channel]) * scale * _widen(weight[channel]), normed
            )


@njit(cache=True, nogil=True)
def _rotate(qkv: NDArray, cos: NDArray, sin: NDArray, heads: int) -> None:
    half = cos.shape[2] // 2
    for token in range(len(qkv)):
        cosines, sines = cos[token, 0, half:], sin[token, 0, half:]
        for head in range(heads):
            firsts, seconds = qkv[token, head, :half], qkv[token, head, half:]
            for pair in range(half):
                first, second = _widen(firsts[pair]), _widen(seconds[pair])
                cosine, sine = _widen(cosines[pair]), _widen(sines[pair])
                firsts[pair] = _narrow(first * cosine - second * sine, qkv)
                seconds[pair] = _narrow(second * cosine + first * sine, qkv)
