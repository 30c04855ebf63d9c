"""Sizes the tiers at startup, and tests the copies."""

import errno

import numpy as np
import torch
from torch import Tensor

from pagemill.engine import memory
from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.notices import Notices
from pagemill.engine.offloading.copier import Copier
from pagemill.engine.offloading.disk import DiskTier
from pagemill.engine.offloading.host import HostTier
from pagemill.engine.offloading.root_key import root_key
from pagemill.engine.offloading.threads import CopyThreads
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.runner import Runner
from pagemill.engine.sizing import GIB
from pagemill.kernels.weights import Matrix
from pagemill.scheduler.offloading.transfers import Tier

# On a GPU, the host tier takes this share of the free host memory by default, up to this many bytes.
HOST_SHARE, MOST_HOST_BYTES = 0.2, 32 * GIB


def start_offloading(
    options: EngineOptions, runner: Runner, matrices: list[Matrix], tp_group: TpGroup, notices: Notices
) -> Copier | None:
    """Returns None if every tier is off. All ranks call this together, and end up with the same tiers."""
    pool, block_bytes = runner.pool.data, runner.pool.layout.block_bytes
    tiers: dict[Tier, HostTier | DiskTier] = {}
    blocks = min(tp_group.each(_host_bytes(options, pool) // tp_group.shard.size // block_bytes))
    if blocks > runner.limits.state_blocks:
        tiers["host"] = HostTier(blocks, block_bytes)
    elif options.kv_offloading_size:
        notices.warnings.append("--kv-offloading-size is too small for one prefix, so there is no host tier.")
    if options.prefix_cache_dir is not None:
        disk = _open_disk(options, block_bytes, tp_group, notices)
        if all(tp_group.each(disk is not None)) and disk:
            tiers["disk"] = disk
    if not tiers:
        return None
    if pool.is_cuda and not all(tp_group.each(passes_self_test(pool, notices))):
        return None
    # Only files can outlive this model, so the host tier alone needs no root key.
    key = root_key(options, runner, matrices, tp_group) if "disk" in tiers else b""
    return Copier(pool, runner.tables.slots.num_updates, tiers, key)


def _host_bytes(options: EngineOptions, pool: Tensor) -> int:
    """Returns the size of the host tier, over all ranks."""
    if options.kv_offloading_size is None:
        # A GPU with unified memory already has its pool in host memory.
        if not pool.is_cuda or torch.cuda.get_device_properties(pool.device).is_integrated:
            return 0
        return min(int(HOST_SHARE * memory.free_host_bytes()) // (options.replicas or 1), MOST_HOST_BYTES)
    # On a CPU, the pool has not taken its pages yet.
    free = max(memory.free_host_bytes() - (0 if pool.is_cuda else pool.nbytes * options.tensor_parallel_size), 0)
    if options.kv_offloading_size * GIB > free:
        raise TooLittleMemory(
            f"Too little memory: --kv-offloading-size asks for {options.kv_offloading_size:g} GiB, "
            f"and {free / GIB:.1f} GiB of host memory are free. Lower it."
        )
    return int(options.kv_offloading_size * GIB)


def _open_disk(options: EngineOptions, block_bytes: int, tp_group: TpGroup, notices: Notices) -> DiskTier | None:
    assert options.prefix_cache_dir is not None
    if not options.enable_prefix_caching:
        notices.warnings.append("--prefix-cache-dir is not used, since prefix caching is off.")
        return None
    limit, shard = int(options.prefix_cache_size * GIB), tp_group.shard
    try:
        return DiskTier(options.prefix_cache_dir, limit, block_bytes, shard.rank, shard.size)
    except OSError as error:
        message = f"--prefix-cache-dir {options.prefix_cache_dir} cannot be used: {error}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise StartupError(message) from None
        notices.warnings.append(message)
        return None


def passes_self_test(pool: Tensor, notices: Notices) -> bool:
    """Sends block 1 to a host tier and back into block 0, as serving would. No sequence has a block yet."""
    blocks, threads = pool.view(torch.uint8), CopyThreads(pool, 1)
    tier = HostTier(1, blocks.shape[1])
    sent = torch.from_numpy(np.random.default_rng(0).integers(256, size=blocks.shape[1], dtype=np.uint8))
    sent = sent.to(pool.device)
    # The host does not wait for these two writes, so the test also checks that a copy waits for the steps' stream.
    blocks[0].zero_()
    blocks[1].copy_(sent)
    try:
        threads.submit_after_steps(lambda: tier.write(b"", 1, threads.read([1]))).result()
        threads.submit_after_steps(lambda: threads.write([0], tier.read(b"", 1))).result()
        fault = None if same_bytes(blocks[0], sent) else "a block came back changed"
    except RuntimeError as error:
        fault = f"it does not run ({str(error).splitlines()[0]})"
    threads.close()
    blocks[:2].zero_()
    if fault:
        notices.fall_back("offloading", f"The self-test of KV offloading FAILED: {fault}. Every tier is off.")
    return fault is None


def same_bytes(found: Tensor, wanted: Tensor) -> bool:
    return torch.equal(found.cpu(), wanted.cpu())
