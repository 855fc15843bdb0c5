"""Tensors between the ranks."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn.distributed.groups import Membership, gloo_group, nccl_group, wait_for
from ringattn.distributed.shared_memory import SLOT_BYTES, SharedMemory


class Transport:
    """Tensors between the ranks of one group, by the same calls on NCCL, gloo and shared memory."""

    def __init__(self, group: Any, on_host: bool) -> None:
        self._group = group
        self._on_host = on_host  # gloo: GPU tensors are staged through host memory
        self._shared: SharedMemory | None = None
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.kv_bytes_sent = 0
        self.partial_bytes_sent = 0
        self.timed = False  # on CUDA, timing a wait takes two events, so only benchmarks ask for it
        self._waits: list[Callable[[], float]] = []

    @classmethod
    def connect(cls, member: Membership, use_nccl: bool, timeout: timedelta) -> "Transport":
        group = (nccl_group if use_nccl else gloo_group)(member, "ring", timeout) if member.size > 1 else None
        transport = cls(group, on_host=not use_nccl)
        if member.size > 1 and not use_nccl:
            shared = SharedMemory(member.rank, member.size, timeout)
            transport._shared = shared if shared.connect(transport.all_gather) else None
            transport.partial_bytes_sent = 0
        return transport

    @classmethod
    def over(cls, group: Any) -> "Transport":
        """A caller's process group: by default the world, or this process alone if there is none."""
        if group is None and not dist.is_initialized():
            return cls(None, on_host=False)
        group = group or dist.group.WORLD
        if "nccl" in dist.get_backend(group):
            return cls(group._get_backend(torch.device("cuda")), on_host=False)
        return cls(group, on_host=True)

    def pass_on(self, outgoing: Tensor, incoming: Tensor) -> Callable[[], None]:
        """Start to send to the next rank and receive from the previous; returns the wait for both.

        All ranks call this together, with empty tensors where nothing moves.
        """
        send, landing = outgoing.contiguous(), incoming
        if self._on_host and not send.is_cpu:
            send, landing = send.cpu(), torch.empty_like(incoming, device="cpu")
        works = self._send_and_receive(send, landing) if send.numel() or landing.numel() else []
        self.kv_bytes_sent += send.nbytes

        def wait() -> None:
            for work in works:
                self._timing(wait_for, work)
            if landing is not incoming:
                incoming.copy_(landing)

        return wait

    def _send_and_receive(self, send: Tensor, landing: Tensor) -> list[Any]:
        """NCCL must get the two as one batch, or each rank's send would wait for the next one's receive."""
        group, works = self._group, []
        if not self._on_host:
            group._start_coalescing()
        if landing.numel():
            works.append(group.recv([landing], (self.rank - 1) % self.size, 0))
        if send.numel():
            works.append(group.send([send], (self.rank + 1) % self.size, 0))
        return works if self._on_host else [group._end_coalescing()]

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[ranks, *tensor.shape]"""
        if self.size == 1:
            return tensor[None]
        self.partial_bytes_sent += tensor.nbytes * (self.size - 1)
        if self._shared and tensor.nbytes <= SLOT_BYTES:
            return self._timing(self._shared.exchange, tensor).to(tensor.device, copy=True)
        send = (tensor.cpu() if self._on_host else tensor).contiguous()
        gathered = send.new_empty(self.size, *send.shape)
        work = self._group._allgather_base(gathered.view(-1), send.view(-1))
        self._timing(wait_for, work, self._on_host)
        return gathered.to(tensor.device)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, with the same bits on each. It may overwrite `tensor`."""
        if self.size == 1 or not tensor.numel():
            return tensor
        self.partial_bytes_sent += 2 * tensor.nbytes * (self.size - 1) // self.size
        if self._shared and tensor.nbytes <= SLOT_BYTES:
            return self._timing(self._shared.exchange, tensor).sum(0).to(tensor.device)
        total = (tensor.cpu() if self._on_host else tensor).contiguous()
        self._timing(wait_for, self._group.allreduce([total]), self._on_host)
        return total.to(tensor.device)

    def _timing[T](self, wait: Callable[..., T], *arguments: Any) -> T:
        if not self.timed:
            return wait(*arguments)
        if not self._on_host:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            result = wait(*arguments)
            after.record()
            self._waits.append(lambda: before.elapsed_time(after) / 1000)
        else:
            started = time.perf_counter()
            result = wait(*arguments)
            seconds = time.perf_counter() - started
            self._waits.append(lambda: seconds)
        return result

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
        if self._shared:
            self._shared.close()
            self._shared = None
