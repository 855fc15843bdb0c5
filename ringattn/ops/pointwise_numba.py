"""Steps between products on CPU, each in one pass. In decode, torch's small calls cost more than their work.

They take fp32 or bf16, and compute in fp32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from ringattn.ops.addresses import LIKE, array_at

DTYPES = (torch.float32, torch.bfloat16)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    assert residual.dtype == update.dtype == weight.dtype and residual.shape == update.shape
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    _add_norm(_addresses(residual, update, weight, total, normed), *residual.shape, eps, LIKE[residual.dtype])
    return total, normed


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    assert qkv.dtype == cos.dtype == sin.dtype
    _rotate(_addresses(qkv, cos, sin), tuple(qkv.shape), cos.shape[2], heads, LIKE[qkv.dtype])


def merge_ranks(partials: Tensor, dtype: torch.dtype) -> Tensor:
    ranks, tokens, heads, width = partials.shape
    out = torch.empty(tokens, heads, width - 1, dtype=dtype)
    _merge_ranks(
        _addresses(partials, out), ranks, tokens * heads, width - 1, LIKE[torch.float32], LIKE[dtype]
    )
    return out


def _addresses(*tensors: Tensor) -> tuple[int, ...]:
    assert all(map(Tensor.is_contiguous, tensors))
    return tuple(map(Tensor.data_ptr, tensors))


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
def _add_norm(addresses: tuple, tokens: int, channels: int, eps: float, like: NDArray) -> None:
    shape, weight = (tokens, channels), array_at(addresses[2], channels, like)
    residual, update = array_at(addresses[0], shape, like), array_at(addresses[1], shape, like)
    total, normed = array_at(addresses[3], shape, like), array_at(addresses[4], shape, like)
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
def _rotate(addresses: tuple, shape: tuple, rotary_dim: int, heads: int, like: NDArray) -> None:
    qkv, table, half = array_at(addresses[0], shape, like), (shape[0], rotary_dim), rotary_dim // 2
    cos, sin = array_at(addresses[1], table, like), array_at(addresses[2], table, like)
    for token in range(len(qkv)):
        cosines, sines = cos[token, half:], sin[token, half:]
        for head in range(heads):
            firsts, seconds = qkv[token, head, :half], qkv[token, head, half:]
            for pair in range(half):
                first, second = _widen(firsts[pair]), _widen(seconds[pair])
                cosine, sine = _widen(cosines[pair]), _widen(sines[pair])
                firsts[pair] = _narrow(first * cosine - second * sine, qkv)
                seconds[pair] = _narrow(second * cosine + first * sine, qkv)


@njit(cache=True, nogil=True, error_model="numpy")
def _merge_ranks(addresses: tuple, ranks: int, rows: int, dim: int, fp32: NDArray, like: NDArray) -> None:
    partials, out = (
        array_at(addresses[0], (ranks, rows, dim + 1), fp32),
        array_at(addresses[1], (rows, dim), like),
    )
    total = np.empty(dim + 1, np.float32)
    for row in range(rows):
        _add_partials(partials[:, row], total)
        for channel in range(dim):
            out[row, channel] = _narrow(total[channel], out)


@njit(cache=True, nogil=True)
def merge_partials(
    results: NDArray, partials: NDArray, spans: NDArray, no_keys: float, merged: NDArray
) -> None:
    """Each query's `partials` among `results`, into `merged` [queries, heads, dim + 1]."""
    for query in range(len(merged)):
        own = results[partials[spans[2 * query] : spans[2 * query] + spans[2 * query + 1]]]
        for head in range(merged.shape[1]):
            if len(own):
                _add_partials(own[:, head], merged[query, head])
            else:
                merged[query, head, :-1], merged[query, head, -1] = 0, no_keys


@njit(error_model="numpy")
def _add_partials(partials: NDArray, total: NDArray) -> None:
    """[partials, dim + 1], each an output and then its log-sum-exp, into `total`. There is at least one."""
    peak, weights = partials[:, -1].max(), np.float32(0)
    total[:] = 0
    for partial in partials:
        weight = np.exp(partial[-1] - peak)
        weights += weight
        for channel in range(len(total) - 1):
            total[channel] += weight * partial[channel]
    for channel in range(len(total) - 1):
        total[channel] /= weights
    total[-1] = peak + np.log(weights)
