"""Small messages between the ranks."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn.distributed.groups import Membership, gloo_group, wait_for
from ringattn.errors import InputError, PeerError

FOREVER = timedelta(days=3650)
_FRAME = 2**14  # bytes of a command that travel with its length; a decode step at 128K tokens fits


class Control:
    """Small messages between the ranks, always over gloo, so that idle ranks wait outside NCCL."""

    def __init__(self, member: Membership, timeout_seconds: float) -> None:
        self.rank, self.size = member.rank, member.size
        self.timeout = timedelta(seconds=timeout_seconds)
        self._group: Any = gloo_group(member, "control", self.timeout) if self.size > 1 else None

    def broadcast(self, message: bytes = b"") -> bytes:
        """Rank 0's message, on every rank. The others wait for it as long as it takes."""
        head = self._broadcast_bytes(len(message).to_bytes(8, "little") + message[:_FRAME], 8 + _FRAME)
        length = int.from_bytes(head[:8], "little")
        rest = self._broadcast_bytes(message[_FRAME:], length - _FRAME) if length > _FRAME else b""
        return bytes(head[8 : 8 + length] + rest)

    def _broadcast_bytes(self, data: bytes, length: int) -> bytearray:
        buffer = bytearray(data.ljust(length))
        timeout = FOREVER if self.rank else self.timeout
        wait_for(self._group.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, timeout))
        return buffer

    def all_gather(self, message: Any, patient: bool = False) -> list[Any]:
        """Every rank's JSON. `patient` is for after a download or a load, which may take any time."""
        if self.size == 1:
            return [message]
        body = json.dumps(message).encode()
        length = int(self._gather(torch.tensor([len(body)]), FOREVER if patient else self.timeout).max())
        padded = torch.frombuffer(bytearray(body.ljust(length)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self._gather(padded, self.timeout)]

    def _gather(self, tensor: Tensor, timeout: timedelta) -> Tensor:
        gathered = tensor.new_empty(self.size, len(tensor))
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = timeout
        wait_for(self._group.allgather([list(gathered)], [tensor], options))
        return gathered

    @contextmanager
    def together(self, patient: bool = True) -> Iterator[None]:
        """Work that may fail on some ranks only. The first rank's InputError is raised on all of them."""
        failure = None
        try:
            yield
        except InputError as error:
            failure = error.message, error.advice
        for rank, found in enumerate(self.all_gather(failure, patient)):
            if found is not None:
                message, advice = found
                raise InputError(f"On rank {rank}: {message}" if rank else message, advice)

    def collect(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Every rank's list, joined. `work` may fail as in `together`."""
        with self.together(patient=False):
            share = work()
        return [item for items in self.all_gather(share) for item in items]

    def close(self) -> None:
        self._group = None


class Lifeline:
    """A heartbeat among all ranks, on a thread of its own, so that it goes on through the longest step.

    It calls `on_end` within about a second when any rank dies or closes. NCCL would wait for its timeout.
    """

    def __init__(self, member: Membership, timeout: timedelta, on_end: Callable[[], None]) -> None:
        self._last_beat = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._beat, args=(gloo_group(member, "lifeline", timeout), on_end), daemon=True
        )
        self._thread.start()

    @property
    def silent_seconds(self) -> float:
        """Since all ranks last answered."""
        return time.monotonic() - self._last_beat

    def _beat(self, group: Any, on_end: Callable[[], None]) -> None:
        closing = torch.zeros(1)
        with suppress(PeerError, RuntimeError):
            while not closing:
                wait_for(group.allreduce([closing.fill_(self._closing.wait(0.5))]))
                self._last_beat = time.monotonic()
        on_end()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(5)
