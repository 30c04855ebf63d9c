"""Chooses the number of threads for the CPU kernels."""

import math
import os
from pathlib import Path

from pagemill.kernels import cgroups


def thread_count(root: Path = Path("/")) -> int:
    """Returns one thread for each usable physical core, within the container's CPU quota and OMP_NUM_THREADS."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        wanted = min(int(asked), len(cpus))
    else:
        # Hyperthreads do not help, since they share their core's arithmetic units and memory bandwidth.
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        wanted = len({cgroups.read(root / topology.format(cpu)) or cpu for cpu in cpus})
    return max(1, math.floor(min(wanted, cgroups.cpu_quota(root))))
