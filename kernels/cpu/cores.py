"""How many threads the kernels may use."""

import math
import os
from pathlib import Path


def thread_count(root: Path = Path("/")) -> int:
    """One for each physical core that this process may run on, within a container's limit and OMP_NUM_THREADS."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        wanted = min(int(asked), len(cpus))
    else:  # two threads on one core share its arithmetic units and its path to memory
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        wanted = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    return max(1, math.floor(min(wanted, _quota(root))))


def _quota(root: Path) -> float:
    """The cores' worth of time that the tightest control group above this process allows, in version 1 or 2."""
    mount, least = root / "sys/fs/cgroup", math.inf
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(root / "proc/self/cgroup").splitlines()]
    for group in {Path(), *groups, *(parent for own in groups for parent in own.parents)}:
        old = mount / "cpu" / group
        limit = (
            _read(mount / group / "cpu.max") or f"{_read(old / 'cpu.cfs_quota_us')} {_read(old / 'cpu.cfs_period_us')}"
        )
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            least = min(least, int(quota) / int(period))
    return least


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
