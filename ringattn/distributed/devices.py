"""The device that a rank runs on, and the memory that it has."""

import os
import platform
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ringattn.distributed.cgroups import free_in_cgroups
from ringattn.errors import InputError


def pick_device(wanted: str, local_rank: int) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        # After freeing a block this large, glibc keeps smaller ones for reuse. It would otherwise
        # return each activation to the kernel and fault it in again.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU here.")
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def memory_pool(device: torch.device) -> str:
    """A name that is equal on ranks that draw on the same memory."""
    return (
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()
    )


def free_memory(device: torch.device, sharers: int) -> int:
    """Bytes that this rank may still take, when `sharers` ranks draw on its memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] // sharers
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 // sharers
    free = min([_proc_bytes("/proc/meminfo", "MemAvailable"), *free_in_cgroups()]) // (2 * sharers)
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, cap - _proc_bytes("/proc/self/status", used))
    return free


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the parent's peak as well
        return _proc_bytes("/proc/self/status", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):  # Linux only
            Path("/proc/self/clear_refs").write_text("5")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def _proc_bytes(path: str, key: str) -> int:
    return int(Path(path).read_text().split(f"{key}:")[1].split()[0]) * 1024


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def on_out_of_memory(failure: Callable[[], Exception]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # Only CUDA's allocator has an exception class of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise failure() from None
        raise
