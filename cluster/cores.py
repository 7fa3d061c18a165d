"""How many threads a worker computes on, and how long they spin when they run out of work."""

import math
import os
from contextlib import suppress

import psutil

from ..workers.cgroup import CGROUP

# The files that hold a container's CPU quota and its period, in cgroups v2 and in v1.
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
# How often an idle OpenMP thread spins before it sleeps. It bridges the gap between two operations.
SPINS = 10_000


def usable_cores() -> int:
    """Count the CPUs that this process may run on, and that its container's quota can keep busy."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # there is no such cgroup, or the quota is "max"
            text = " ".join((CGROUP / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def rank_threads(node_cpus: int, ranks: int) -> int:
    """Return the user's OMP_NUM_THREADS, or else one rank's share of the node's cores."""
    # Ray sets the variable to 1 in a worker that lacks it. The worker's parent, the raylet, has the
    # user's own environment.
    user_environment = psutil.Process(os.getppid()).environ()
    asked = user_environment.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    physical_cores = psutil.cpu_count(logical=False) or 1
    cores = min(node_cpus, usable_cores(), physical_cores)
    return max(1, cores // ranks)


def limit_spinning() -> None:
    """Keep idle threads from spinning on cores that other stages need.

    This must be called before torch is imported.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return
    os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    # The same for builds of torch with Intel's or LLVM's OpenMP.
    os.environ.setdefault("KMP_BLOCKTIME", "0")


def use_batch_scheduling() -> None:
    """Keep this thread, and those that it starts, from preempting another thread when they wake.

    Call it before joining a gloo group. gloo's socket thread spins while another thread holds a
    connection's lock. On busy cores it would preempt that very thread, and spin for a time slice.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
