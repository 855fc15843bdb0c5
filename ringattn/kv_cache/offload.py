"""KV in host memory, and its way to the device ahead of the computation that reads it."""

import math
import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Page-locked if `device` is a GPU. torch's own pinned memory would round up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or not size:
        return torch.empty(shape, dtype=dtype)
    pages, runtime = mmap.mmap(-1, size), torch.cuda.cudart()
    tensor = torch.frombuffer(pages, dtype=dtype)
    if int(runtime.cudaHostRegister(tensor.data_ptr(), size, 0)):
        raise MemoryError

    def unlock(address: int, _kept_mapped: mmap.mmap) -> None:
        runtime.cudaHostUnregister(address)

    weakref.finalize(tensor.untyped_storage(), unlock, tensor.data_ptr(), pages).atexit = False
    return tensor.view(shape)


class Stager:
    """Two buffers on the device: one is read while the other fills, on a stream of its own."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._buffers = torch.empty(2, *shape, dtype=dtype, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def stream(self, parcels: Iterable[list[Tensor]]) -> Iterator[Tensor]:
        """Each parcel's pieces joined on the device, in a tensor that lasts until the next."""
        transfers = (self._start(index, pieces) for index, pieces in enumerate(parcels))
        coming = next(transfers, None)
        while coming is not None:
            if self._stream:
                torch.cuda.current_stream().wait_stream(self._stream)
            ready, coming = coming, next(transfers, None)
            yield ready

    def _start(self, index: int, pieces: list[Tensor]) -> Tensor:
        buffer, filled = self._buffers[index % 2], 0
        if self._stream:  # for the buffer's last reader, and for rows still on their way to the host
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for piece in pieces:
                buffer[filled : filled + len(piece)].copy_(piece, non_blocking=True)
                filled += len(piece)
        return buffer[:filled]
