"""Tensors for numba, by their addresses. In decode, `Tensor.numpy` would cost more than some kernels do.

numba has no 16-bit floats, so uint16 stands for bf16, and int16 for fp16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import carray, njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

# An empty array for each type, which tells a kernel what lies at an address.
LIKE: dict[torch.dtype, NDArray] = {
    torch.float32: np.empty(0, np.float32),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
    torch.int8: np.empty(0, np.int8),
}


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> tuple[Any, Callable[..., Any]]:
    pointer = types.CPointer(like.dtype)
    return pointer(types.intp, like), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(pointer)
    )


@njit
def array_at(address: int, shape: int | tuple[int, ...], like: NDArray) -> NDArray:
    """Contiguous. The caller keeps the tensor alive."""
    return carray(_pointer(address, like), shape)
