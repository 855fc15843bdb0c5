"""Small tensors between the ranks of one host, in a few microseconds where gloo takes a hundred.

Each rank writes to its slot of a shared file, and then sends a byte down a pipe to each other rank.
The pipes order the reads after the writes on any processor, and they close when a rank dies.
"""

import mmap
import os
import select
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ringattn.distributed.groups import peer_error, spin_until

SLOT_BYTES = 2**20


class SharedMemory:
    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._others = [other for other in range(size) if other != rank]
        self._cleanup = ExitStack()
        self._incoming: list[tuple[int, select.poll]] = []
        self._outgoing: list[int] = []
        self._turn = 0  # no rank gets more than one exchange ahead, so two sets of slots take turns

    def connect(self, all_gather: Callable[[Tensor], Tensor]) -> bool:
        """All ranks call this. False on all if one cannot join, as on another host."""
        name = all_gather(torch.tensor(list(os.urandom(16)), dtype=torch.uint8))[0].numpy().tobytes().hex()
        folder = Path("/dev/shm", f"ringattn-{name}")
        try:
            for stage in (self._create, self._listen, self._call):
                try:
                    stage(folder)
                    succeeded = True
                except OSError:
                    succeeded = False
                if not all_gather(torch.tensor([succeeded])).all():
                    self.close()
                    return False
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # what is open lasts without a name
        return True

    def exchange(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, as [ranks, *tensor.shape]. It is valid until the next exchange."""
        self._turn = 1 - self._turn
        slots, own = self._views(self._turn, tensor.dtype, tensor.shape)
        own.copy_(tensor)
        try:
            for pipe in self._outgoing:
                os.write(pipe, b".")
        except BrokenPipeError:
            raise peer_error(timed_out=False) from None
        for pipe, readable in self._incoming:
            spin_until(partial(readable.poll, 0))
            if not readable.poll(min(self._timeout.total_seconds() * 1000, 2**31 - 1)):
                raise peer_error(timed_out=True)
            if not os.read(pipe, 1):
                raise peer_error(timed_out=False)
        return slots

    def close(self) -> None:
        self._incoming, self._outgoing = [], []
        self._cleanup.close()

    def _create(self, folder: Path) -> None:
        if self._rank == 0:
            folder.mkdir(0o700)
            # Written in full, so that a lack of room shows now and not as a crash later.
            (folder / "slots").write_bytes(bytes(2 * self._size * SLOT_BYTES))

    def _listen(self, folder: Path) -> None:
        with (folder / "slots").open("r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        self._views = lru_cache(64)(partial(_views, memory.view(2, self._size, SLOT_BYTES), self._rank))
        for other in self._others:
            os.mkfifo(path := folder / f"{other}-to-{self._rank}")
            pipe, readable = self._open(path, os.O_RDONLY), select.poll()
            readable.register(pipe, select.POLLIN)
            self._incoming.append((pipe, readable))

    def _call(self, folder: Path) -> None:
        self._outgoing = [self._open(folder / f"{self._rank}-to-{to}", os.O_WRONLY) for to in self._others]

    def _open(self, path: Path, mode: int) -> int:
        pipe = os.open(path, mode | os.O_NONBLOCK)
        self._cleanup.callback(os.close, pipe)
        return pipe


def _views(
    memory: Tensor, rank: int, turn: int, dtype: torch.dtype, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """All ranks' slots, and this one's."""
    slots = memory[turn].view(dtype)[:, : shape.numel()].view(memory.shape[1], *shape)
    return slots, slots[rank]
