"""A step's many small index arrays, taken to the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 4  # elements. Triton would compile again for an address that 16 bytes do not divide


class IndexBuffer:
    """int32 arrays side by side on the device, at addresses that never change."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        *starts, size = accumulate((-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths), initial=0)
        spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        self._host = np.zeros(size, np.int32)
        self._device = torch.empty(size, dtype=torch.int32, device=device)
        self._arrays = [self._host[span] for span in spans]
        self.tensors = [self._device[span] for span in spans]

    def fill(self, arrays: Sequence[NDArray]) -> None:
        """A short array is padded with zeros."""
        self._host.fill(0)
        for target, array in zip(self._arrays, arrays, strict=True):
            target[: len(array)] = array
        # The host's memory is not page-locked, so the driver has read it by the time this returns.
        self._device.copy_(torch.from_numpy(self._host), non_blocking=True)


def upload(arrays: Sequence[NDArray], device: torch.device) -> list[Tensor]:
    buffer = IndexBuffer([len(array) for array in arrays], device)
    buffer.fill(arrays)
    return buffer.tensors
