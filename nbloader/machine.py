"""The cores and memory that this process may really use, which in a container is less than the host has."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def local_ranks() -> int:
    """How many ranks share this machine, as torchrun and its kin report it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def cores_of_rank() -> int:
    return max(usable_cores() // local_ranks(), 1)


def available_memory() -> int:
    """Bytes that can still be taken without swapping or meeting the container's limit."""
    try:
        import psutil

        available = psutil.virtual_memory().available
    except ImportError:  # a local loader runs with torch, torchvision, NumPy and Pillow alone
        available = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes"):
        available = min(available, limit - _container_memory_in_use())
    return max(available, 0)


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, so with many threads it adds up."""
    with suppress(AttributeError, TypeError):  # another C library; Windows
        ctypes.CDLL(None).malloc_trim(0)


def _container_memory_in_use() -> int:
    # The usage counters include the page cache, which the kernel gives back on demand.
    words = _words("memory.stat") or _words("memory/memory.stat")
    stats = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(stats.get(name, 0)) for name in ("anon", "shmem", "total_rss"))


def _words(name: str) -> list[str]:
    path = _CGROUP / name
    return path.read_text().split() if path.exists() else []


def _numbers(name: str) -> list[int]:
    """The limits in a control group's file. "max" and -1 mean that there is none."""
    return [int(word) for word in _words(name) if word.isdigit()]
