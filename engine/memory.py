"""How much memory there is, and the pool that takes it."""

import os
from pathlib import Path

import torch

from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.options import EngineOptions
from pagemill.engine.sizing import GIB, host_pool_bytes
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels.batch import Pool
from pagemill.kernels.layout import Layout

# A control group's limit, its usage, and the line of memory.stat that can be reclaimed; for version 2 and version 1.
CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    # On unified memory CUDA counts the page cache as taken, and reading the weights has just filled that.
    return max(free, free_host_bytes()) if torch.cuda.get_device_properties(device).is_integrated else free


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least that the machine, or any control group that holds this process, has left."""
    try:
        free = _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):  # macOS, which makes room by compressing what is idle
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    try:
        groups = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
    except OSError:
        return free
    for controller, limit, usage, reclaimable in CGROUP_FILES:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _numbers(folder / "memory.stat")
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            free = min(free, left + stat.get(reclaimable, 0) + stat.get(reclaimable.replace("inactive", "active"), 0))
    return free


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def pool_bytes(device: torch.device, options: EngineOptions, reserve: int) -> int:
    """What the pool may take now, if `reserve` bytes have to stay free for steps."""
    sharers = 1 if device.type == "cuda" else options.tensor_parallel_size
    free = free_bytes(device) // sharers
    if options.kv_cache_memory_bytes is not None:
        if options.kv_cache_memory_bytes > free - reserve:
            raise TooLittleMemory(
                f"Too little memory: --kv-cache-memory-bytes asks for {options.kv_cache_memory_bytes / GIB:.1f} GiB, "
                f"and {max(free - reserve, 0) / GIB:.1f} GiB are left beside the weights. Lower it, or leave it out."
            )
        return options.kv_cache_memory_bytes
    if device.type != "cuda":
        return host_pool_bytes((free - reserve) * sharers) // sharers
    share = int(options.gpu_memory_utilization * torch.cuda.mem_get_info(device)[1])
    return min(free, share - torch.cuda.memory_reserved(device)) - reserve


def make_pool(layout: Layout, blocks: int, dtype: torch.dtype, device: torch.device) -> Pool:
    """Left as it comes, so that on a CPU a page costs nothing until it is used."""
    return Pool(layout, torch.empty((blocks, layout.block_bytes // dtype.itemsize), dtype=dtype, device=device))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, over more memory than a cache holds."""
    source, target = torch.zeros((2, 2**28 if device.type == "cuda" else 2**25), dtype=torch.uint8, device=device)
    stopwatches = []
    for _ in range(4):  # all are queued before any is waited for: an idle GPU would time the launch too
        stopwatches.append(Stopwatch(device))
        target.copy_(source)
        stopwatches[-1].stop()
    return 2 * source.nbytes / min(stopwatch.wait() for stopwatch in stopwatches)
