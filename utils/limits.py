"""The memory and the processors that this process may use, which a container may limit."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in some files, for this process's control group and each one above it.

    Version 2 has one tree for all controllers, whose name is empty. "max" and -1 mean no limit.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in own, *own.parents:
                with suppress(OSError, ValueError):
                    texts = [(CGROUPS / controller / folder / name).read_text() for name in names]
                    numbers = [int(word) for text in texts for word in text.split()]
                    if numbers[0] > 0:
                        yield numbers


def memory_limit() -> int:
    """Returns the bytes of the machine's memory, or of the control group's if that has less."""
    import psutil

    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def cpu_limit() -> int:
    """Returns how many threads can run at once, under the affinity and the CPU quota."""
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *(math.floor(quota / period) for quota, period in quotas)]), 1)


def limit_threads() -> None:
    """Lowers torch's threads to `cpu_limit`, unless OMP_NUM_THREADS sets their number.

    torch counts all of the host's cores. Its threads spin while they wait, which uses up a quota.
    """
    import torch

    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > cpu_limit():
        torch.set_num_threads(cpu_limit())
