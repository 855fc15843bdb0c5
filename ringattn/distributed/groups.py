"""How ranks find each other and form groups.

Groups are built straight on a store and never registered with torch, so the caller's own process
group is untouched and several engines can share a process.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ringattn.errors import InputError, PeerError

_SPIN_SECONDS = 0.003


@dataclass(frozen=True)
class Membership:
    """This process's place among the ranks, and the store where they find each other."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Any = None
    loopback: bool = False

    def among(self, ranks: range, name: str) -> "Membership":
        """This rank's place in a new group of these ranks."""
        store = self.store and dist.PrefixStore(f"{name} from {ranks.start}", self.store)
        return replace(self, rank=ranks.index(self.rank), size=len(ranks), store=store)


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


def gloo_group(member: Membership, name: str, timeout: timedelta) -> Any:
    store = dist.PrefixStore(name, member.store)
    with _background_priority():
        if not member.loopback:
            return dist.ProcessGroupGloo(store, member.rank, member.size, timeout)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        options._threads = 1  # a group runs one collective at a time, and each thread reserves a stack
        return gloo(store, member.rank, member.size, options)


@contextmanager
def _background_priority() -> Iterator[None]:
    """Threads started in here never preempt a running one.

    gloo's socket thread otherwise displaces the thread whose lock it then spins on, which makes
    a small collective ten times slower on a host without idle cores.
    """
    with ExitStack() as restore:
        with suppress(OSError):  # sandboxes such as gVisor refuse it, which costs only speed
            if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def nccl_group(member: Membership, name: str, timeout: timedelta) -> Any:
    if member.loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # High priority, or a transfer queues behind an attention kernel that fills the GPU.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return dist.ProcessGroupNCCL(dist.PrefixStore(name, member.store), member.rank, member.size, options)


def spin_until(done: Callable[[], object]) -> None:
    """Or until a few milliseconds have passed. Waking from sleep takes longer than a small collective."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while not done() and time.perf_counter() < deadline:
        os.sched_yield()


def wait_for(work: Any, spins: bool = False) -> None:
    if spins:
        spin_until(work.is_completed)
    try:
        work.wait()
    except RuntimeError as error:
        raise peer_error(timed_out="imed out" in str(error)) from error


def peer_error(timed_out: bool) -> PeerError:
    if timed_out:
        return PeerError(
            "Another rank did not answer in time, so the ring cannot go on.",
            "distributed_timeout_seconds sets that time.",
        )
    return PeerError("Another rank has ended, so the ring cannot go on.")
