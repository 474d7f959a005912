"""Sharing a machine's cores among its ranks."""

import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import psutil

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def own_cpus() -> frozenset[int]:
    """Return the logical CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    """Return how many CPUs this process can keep busy, within a container's quota."""
    count = len(own_cpus())
    return min(count, _container_quota() or count)


def threads_for_each(cpu_ranks: int) -> int:
    """Return the threads for each of several ranks that train on this process's CPUs."""
    return max(len(own_cpus()) // cpu_ranks, 1)


def share_of_cores(own: frozenset[int], on_machine: Sequence[frozenset[int]]) -> int:
    """Return how many physical cores fall to one rank, given the CPUs that each rank of its machine may use.

    A scheduler may have bound each rank to CPUs of its own, or all of them to the same ones.
    """
    ranks_per_cpu = Counter(cpu for cpus in on_machine for cpu in cpus)
    logical_share = sum(Fraction(1, ranks_per_cpu[cpu]) for cpu in own)
    # An optimizer's step is bound by memory, so a second thread on a core gains nothing.
    logical_cpus = psutil.cpu_count() or 1
    physical_cores = psutil.cpu_count(logical=False) or logical_cpus
    share = int(logical_share * physical_cores / logical_cpus)
    quota = _container_quota()
    if quota:
        share = min(share, quota // len(on_machine))
    return max(share, 1)


def has_user_chosen_threads() -> bool:
    """Return whether the user has set OMP_NUM_THREADS. torch's launcher, which ours uses too, sets it to 1."""
    threads = os.environ.get("OMP_NUM_THREADS")
    is_launchers_default = threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return bool(threads) and not is_launchers_default


def _container_quota() -> int | None:
    """Return how many CPUs' time the container may use. It sees all of the host's, and is throttled beyond that."""
    try:
        quota, period = _CPU_QUOTA.read_text().split()
        return max(int(quota) // int(period), 1)
    except (OSError, ValueError):  # without a limit, the quota is "max"
        return None
