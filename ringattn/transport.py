"""Everything that crosses between ranks. The only user of torch.distributed.

Groups are built straight on a store and never registered with torch, so the caller's own process
group is untouched and several engines can share a process.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn.errors import InputError, PeerError

_FOREVER = timedelta(days=3650)
_FRAME = 2048  # bytes of a control message that travel with its length; a decode step fits


@dataclass(frozen=True)
class Membership:
    """This process's place among the ranks, and the store where they find each other."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Any = None
    loopback: bool = False

    def among(self, size: int, name: str) -> "Membership":
        """This rank's place in a new group of the first `size` ranks."""
        return replace(self, size=size, store=self.store and dist.PrefixStore(name, self.store))


def local_membership(store_path: str, rank: int, size: int) -> Membership:
    """A rank that ringattn started itself. The ranks meet in a file and listen on loopback only."""
    return Membership(rank, size, rank, size, dist.FileStore(store_path, size), loopback=True)


def launched_membership() -> Membership | None:
    """The ranks of the caller's process group, else those of torchrun, if there are any."""
    if dist.is_initialized():
        store, rank, size = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        try:
            store, rank, size = next(dist.rendezvous("env://"))
        except ValueError as error:
            raise InputError(f"RANK and WORLD_SIZE are set, but: {error}.") from None
    else:
        return None
    # torchrun's store outlives a restart and serves every engine in the process: each takes fresh keys.
    attempt = f"ringattn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/engines/{rank}', 1)}", store)
    local_rank, local_size = (
        int(os.environ.get("LOCAL_RANK", rank)),
        int(os.environ.get("LOCAL_WORLD_SIZE", size)),
    )
    return Membership(rank, size, local_rank, local_size, store)


def _gloo(member: Membership, name: str, timeout: timedelta) -> Any:
    store = dist.PrefixStore(name, member.store)
    with _background_priority():
        if not member.loopback:
            return dist.ProcessGroupGloo(store, member.rank, member.size, timeout)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(store, member.rank, member.size, options)


@contextmanager
def _background_priority() -> Iterator[None]:
    """Threads started in here never preempt a running one.

    gloo's socket thread otherwise displaces the thread whose lock it then spins on, which makes
    a small collective ten times slower on a host without idle cores.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _nccl(member: Membership, name: str, timeout: timedelta) -> Any:
    if member.loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # High priority, or a transfer queues behind an attention kernel that fills the GPU.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return dist.ProcessGroupNCCL(dist.PrefixStore(name, member.store), member.rank, member.size, options)


def _wait(work: Any, spin_seconds: float = 0) -> None:
    """Waking from sleep takes longer than a small gloo collective, so such a wait spins first."""
    deadline = time.perf_counter() + spin_seconds
    while time.perf_counter() < deadline and not work.is_completed():
        os.sched_yield()
    try:
        work.wait()
    except RuntimeError as error:
        what = (
            "did not answer within distributed_timeout_seconds" if "imed out" in str(error) else "has ended"
        )
        raise PeerError(f"Another rank {what}, so the ring cannot go on.") from error


class Control:
    """Small JSON messages between the ranks, always over gloo, so that idle ranks wait outside NCCL."""

    def __init__(self, member: Membership, timeout_seconds: float) -> None:
        self.rank, self.size = member.rank, member.size
        self.timeout = timedelta(seconds=timeout_seconds)
        self._group: Any = _gloo(member, "control", self.timeout) if self.size > 1 else None

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank. The others wait for it as long as it takes."""
        if self.size == 1:
            return message
        body = b"" if self.rank else json.dumps(message).encode()
        head = self._broadcast_bytes(len(body).to_bytes(8, "little") + body[:_FRAME], 8 + _FRAME)
        length = int.from_bytes(head[:8], "little")
        rest = self._broadcast_bytes(body[_FRAME:], length - _FRAME) if length > _FRAME else b""
        return json.loads(head[8 : 8 + length] + rest) if self.rank else message

    def _broadcast_bytes(self, data: bytes, length: int) -> bytearray:
        buffer = bytearray(data.ljust(length))
        timeout = _FOREVER if self.rank else self.timeout
        _wait(self._group.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, timeout))
        return buffer

    def all_gather(self, message: Any, patient: bool = False) -> list[Any]:
        """Every rank's message. `patient` is for after a download or a load, which may take any time."""
        if self.size == 1:
            return [message]
        body = json.dumps(message).encode()
        length = int(self._gather(torch.tensor([len(body)]), _FOREVER if patient else self.timeout).max())
        padded = torch.frombuffer(bytearray(body.ljust(length)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self._gather(padded, self.timeout)]

    def _gather(self, tensor: Tensor, timeout: timedelta) -> Tensor:
        gathered = tensor.new_empty(self.size, len(tensor))
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = timeout
        _wait(self._group.allgather([list(gathered)], [tensor], options))
        return gathered

    @contextmanager
    def together(self, patient: bool = True) -> Iterator[None]:
        """Work that may fail on some ranks only. The first rank's InputError is raised on all of them."""
        failure = None
        try:
            yield
        except InputError as error:
            failure = str(error)
        failures = self.all_gather(failure, patient)
        for rank, message in enumerate(failures):
            if message is not None:
                raise InputError(f"On rank {rank}: {message}" if rank else message)

    def close(self) -> None:
        self._group = None


class Transport:
    """Tensors between the ranks of one group, by the same calls on NCCL and gloo."""

    def __init__(self, group: Any, on_host: bool) -> None:
        self._group = group
        self._on_host = on_host  # gloo: GPU tensors are staged through host memory
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.kv_bytes_sent = 0
        self.partial_bytes_sent = 0
        self.timed = False  # on CUDA, timing a wait takes two events, so only benchmarks ask for it
        self._waits: list[Callable[[], float]] = []

    @classmethod
    def connect(cls, member: Membership, use_nccl: bool, timeout: timedelta) -> "Transport":
        group = (_nccl if use_nccl else _gloo)(member, "ring", timeout) if member.size > 1 else None
        return cls(group, on_host=not use_nccl)

    @classmethod
    def over(cls, group: Any) -> "Transport":
        """A caller's process group: by default the world, or this process alone if there is none."""
        if group is None and not dist.is_initialized():
            return cls(None, on_host=False)
        group = group or dist.group.WORLD
        return cls(group, on_host="nccl" not in dist.get_backend(group))

    def pass_on(self, outgoing: Tensor, incoming: Tensor) -> Callable[[], None]:
        """Start to send to the next rank and receive from the previous; returns the wait for both.

        All ranks call this together, with empty tensors where nothing moves.
        """
        send, landing = outgoing.contiguous(), incoming
        if self._on_host and not send.is_cpu:
            send, landing = send.cpu(), torch.empty_like(incoming, device="cpu")
        send_sizes, receive_sizes = [0] * self.size, [0] * self.size
        send_sizes[(self.rank + 1) % self.size] = send.numel()
        receive_sizes[self.rank - 1] = landing.numel()
        work = self._group.alltoall_base(landing.view(-1), send.view(-1), receive_sizes, send_sizes)
        self.kv_bytes_sent += send.nbytes

        def wait() -> None:
            self._wait(work, send.device)
            if landing is not incoming:
                incoming.copy_(landing)

        return wait

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[ranks, *tensor.shape]"""
        if self.size == 1:
            return tensor[None]
        send = (tensor.cpu() if self._on_host else tensor).contiguous()
        gathered = send.new_empty(self.size, *send.shape)
        self._wait(self._group._allgather_base(gathered.view(-1), send.view(-1)), send.device)
        self.partial_bytes_sent += send.nbytes * (self.size - 1)
        return gathered.to(tensor.device)

    def _wait(self, work: Any, device: torch.device) -> None:
        spin_seconds = 0.003 if self._on_host else 0
        if not self.timed:
            _wait(work, spin_seconds)
        elif device.type == "cuda":
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            _wait(work)
            after.record()
            self._waits.append(lambda: before.elapsed_time(after) / 1000)
        else:
            started = time.perf_counter()
            _wait(work, spin_seconds)
            seconds = time.perf_counter() - started
            self._waits.append(lambda: seconds)

    def wait_seconds(self) -> float:
        """All the time spent waiting while `timed`. On CUDA, synchronise first."""
        total = sum(seconds() for seconds in self._waits)
        self._waits = [lambda: total]
        return total

    def abort(self) -> None:
        """Ends NCCL's transfers from any thread. Unlike a shutdown, it never waits for a dead rank."""
        if (group := self._group) is not None and not self._on_host:
            group.abort()

    def close(self) -> None:
        self.abort()
        self._group = None
