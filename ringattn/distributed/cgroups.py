"""The memory that a container, a systemd unit or a Slurm job leaves to this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # keys of memory.stat; the kernel gives these bytes back when it must


# By the controller that /proc/self/cgroup names: none in version 2.
_VERSIONS = {
    "": _Version("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Version(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit: that of this process's group, and those of the groups above it."""
    with suppress(OSError):  # a system without cgroups
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if version := _VERSIONS.get(controller):
                group = Path(name.lstrip("/"))
                for each in (group, *group.parents):
                    with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                        yield _free(root / version.mount / each, version)


def _free(group: Path, version: _Version) -> int:
    free = int((group / version.limit).read_text()) - int((group / version.usage).read_text())
    with suppress(FileNotFoundError):  # gVisor has no statistics
        statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        free += sum(int(statistics.get(key, 0)) for key in version.file_cache)
    return max(0, free)
