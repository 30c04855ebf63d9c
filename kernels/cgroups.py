"""Reads the limits that Linux control groups (version 1 or 2) put on this process, as in a container."""

import math
from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path) -> float:
    """Returns the CPU time that the tightest control group allows, in cores, or infinity if there is no limit."""
    least = math.inf
    for group in _groups(root, "cpu"):
        version_1 = f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (read(group / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            least = min(least, int(quota) / int(period))
    return least


def memory_left(root: Path) -> Iterator[int]:
    """Yields the free bytes of each control group with a memory limit. Page cache is reclaimable, so it is free."""
    for group in _groups(root, "memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        usage = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and usage.isdecimal():
            stat = read_table(group / "memory.stat")
            # In version 1, only the entries that start with "total_" include the group's children.
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("inactive_file", "active_file"))
            yield int(limit) - int(usage) + cache


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of its ancestors, in the hierarchies of both versions."""
    paths: dict[str, str] = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    # Version 2 has one hierarchy for all controllers, and its name is empty.
    for hierarchy in ("", controller):
        own = Path(paths.get(hierarchy, "").lstrip("/"))
        for group in (own, *own.parents):
            yield root / "sys/fs/cgroup" / hierarchy / group


def read(file: Path) -> str:
    """Returns the text of a file in /proc or /sys, or an empty string if this system does not have it."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def read_table(file: Path) -> dict[str, int]:
    """Parses a file with a name and a number on each line, such as /proc/meminfo."""
    return {words[0]: int(words[1]) for words in map(str.split, read(file).splitlines())}
