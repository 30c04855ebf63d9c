"""Measures free memory and its bandwidth, and sizes and allocates the pool."""

import os
from pathlib import Path

import torch

from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.options import EngineOptions
from pagemill.engine.sizing import GIB, host_pool_bytes
from pagemill.engine.transfer import Stopwatch
from pagemill.engine.weights.layout import empty_tensor
from pagemill.kernels import cgroups
from pagemill.kernels.batch import Pool
from pagemill.kernels.layout import Layout


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    # On unified memory, CUDA counts the page cache as used, and reading the weights has just filled it.
    return max(free, free_host_bytes()) if torch.cuda.get_device_properties(device).is_integrated else free


def free_host_bytes(root: Path = Path("/")) -> int:
    """Returns the free memory of the machine, or of a control group that holds this process if that is less."""
    available = cgroups.read_table(root / "proc/meminfo").get("MemAvailable:")
    if available is None:
        # macOS has no such figure. It makes room by compressing idle memory, so most of its RAM can be had.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    return min([available * 1024, *cgroups.memory_left(root)])


def pool_bytes(device: torch.device, options: EngineOptions, reserve: int) -> int:
    """Returns the bytes that the pool may take, given that `reserve` bytes must stay free for activations."""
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
    """Allocates the pool.

    The pool is left uninitialised, so on a CPU a page takes no memory until it is first written.
    """
    return Pool(layout, empty_tensor((blocks, layout.block_bytes // dtype.itemsize), dtype, device))


def copy_bandwidth(device: torch.device) -> float:
    """Measures the bytes read and written per second in a copy that is too large for any cache."""
    source, target = torch.zeros((2, 2**28 if device.type == "cuda" else 2**25), dtype=torch.uint8, device=device)
    stopwatches = []
    # All copies are queued before any wait, because on an idle GPU the timing would include the launch.
    for _ in range(4):
        stopwatches.append(Stopwatch(device))
        target.copy_(source)
        stopwatches[-1].stop()
    return 2 * source.nbytes / min(stopwatch.wait() for stopwatch in stopwatches)
