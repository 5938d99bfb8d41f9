"""The memory and the cores that this process may use, within its job's or container's limits."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

PROC = Path("/proc/self")
# For cgroup v2 and v1: a limit's file, the usage's file, and the prefix of its statistics.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def available_memory() -> int:
    """In bytes. What other processes of the same job hold is not available."""
    rooms = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                # The kernel drops the page cache before it enforces a limit.
                stats = _words(group / "memory.stat")
                names = (f"{prefix}inactive_file", f"{prefix}active_file")
                droppable = sum(int(stats[stats.index(name) + 1]) for name in names)
                (most,), (used,) = _words(group / limit), _words(group / usage)
                rooms.append(int(most) - int(used) + droppable)
    if sys.platform == "linux":
        address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
        if address_space != resource.RLIM_INFINITY:
            rooms.append(address_space - psutil.Process().memory_info().vms)
    return max(0, int(min(rooms)))


def usable_cores() -> int:
    """Physical cores. More threads than a CPU quota allows would be throttled at every barrier."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in _words(group / name))
                if quota > 0:
                    counts.append(math.floor(quota / period))
    return max(1, min(counts))


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is fewer connections than one step's rollouts may open."""
    if sys.platform != "win32":
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(OSError, ValueError):  # macOS refuses an unlimited one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose limits all apply."""
    try:
        memberships = (PROC / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (PROC / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        for words in map(str.split, mounts):
            root, mount, kind, options = words[3], Path(words[4]), words[-3], words[-1]
            unified = kind == "cgroup2" and not controllers
            own = kind == "cgroup" and all(
                controller in names.split(",") for names in (controllers, options)
            )
            if (unified or own) and Path(path).is_relative_to(root):
                inner = Path(path).relative_to(root)
                yield from (mount / folder for folder in (inner, *inner.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()
