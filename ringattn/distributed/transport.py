"""Tensors between the ranks."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn.distributed.groups import Membership, gloo_group, nccl_group, wait_for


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
        group = (nccl_group if use_nccl else gloo_group)(member, "ring", timeout) if member.size > 1 else None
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

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite `tensor`."""
        if self.size == 1 or not tensor.numel():
            return tensor
        total = (tensor.cpu() if self._on_host else tensor).contiguous()
        self._wait(self._group.allreduce([total]), total.device)
        self.partial_bytes_sent += 2 * total.nbytes * (self.size - 1) // self.size
        return total.to(tensor.device)

    def _wait(self, work: Any, device: torch.device) -> None:
        spin_seconds = 0.003 if self._on_host else 0
        if not self.timed:
            wait_for(work, spin_seconds)
        elif device.type == "cuda":
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            wait_for(work)
            after.record()
            self._waits.append(lambda: before.elapsed_time(after) / 1000)
        else:
            started = time.perf_counter()
            wait_for(work, spin_seconds)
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
