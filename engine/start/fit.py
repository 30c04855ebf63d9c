"""Fits the model to the GPU before its weights are loaded, and says what was given up for that."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from pagemill.engine import memory, sizing
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.fitting import Fitter, Memory, as_flags, changes_of, is_given, pool_bytes_for
from pagemill.engine.host_weights import driver_limit, pinnable_bytes
from pagemill.engine.model import weights_for
from pagemill.engine.models.sizes import WeightSizes
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.options import EngineOptions
from pagemill.engine.sizing import GIB
from pagemill.kernels.layout import Layout

# If steps need more memory than was estimated, the default --gpu-memory-utilization may be exceeded by this much.
EXTRA_UTILIZATION = 0.02


@dataclass(frozen=True)
class Fit:
    """The result of fitting a model to the GPU."""

    fitter: Fitter
    asked: EngineOptions  # The user gave these.
    options: EngineOptions  # The engine starts with these.
    pinning_notice: str = ""  # This is set if the driver would not pin all that was wanted.

    def notices(self) -> list[str]:
        """Returns the log's lines about the options that were changed."""
        fitter, options, changes = self.fitter, self.options, changes_of(self.asked, self.options)
        lines = [self.pinning_notice] if self.pinning_notice else []
        goal, placement = fitter.goal(options), fitter.estimate(options).placement
        if self.asked.quantize_to_fit and changes and not fitter.config.quantization:
            form = f"in {changes.pop('quantization')}" if options.quantization else "unquantised"
            reason = f"the most precise form that leaves a context of {goal:,} tokens on this GPU"
            if not fitter.holds(options, goal, slack=0):
                reason = "its smallest form"
            lines.append(f"The model is served {form}, {reason}. Name a --quantization to choose.")
        if changes:
            lines.append(f"The context would be under {goal:,} tokens, so this start uses {as_flags(changes)}.")
        if placement.nbytes and "cpu_offload_gb" in changes:
            lines[-1] += f" That keeps {placement} in host memory."
        if placement.nbytes < (self.asked.cpu_offload_gb or 0) * GIB:
            lines.append(
                f"--cpu-offload-gb moves only {placement.nbytes / GIB:.2f} GiB of this model. Only an untied "
                "embedding, the vision tower and routed experts can be in host memory."
            )
        return lines

    def topped_up(self, pool: int, free: int, layout: Layout) -> int:
        """Returns the pool's size in bytes, raised to hold a useful context if `pool` falls just short of one."""
        options = self.options
        if options.kv_cache_memory_bytes or is_given(options, "gpu_memory_utilization"):
            return pool
        needed = pool_bytes_for(layout, self.fitter.goal(options))
        within_reach = needed <= min(free, pool + EXTRA_UTILIZATION * self.fitter.memory.total)
        return max(pool, needed) if within_reach else pool

    def warnings(self, length: int, pool: int) -> list[str]:
        """Returns a warning if the context that the start ended with is short, with the flags that would fix it."""
        options, fitter = self.options, self.fitter
        wanted = options.max_model_len or fitter.goal(options)
        if length >= wanted or options.kv_cache_memory_bytes:
            return []
        # The advice allows for what the steps measured beyond their estimate.
        excess = max(fitter.estimate(options).pool - pool, 0)
        fitter = replace(fitter, memory=replace(fitter.memory, measured_excess=excess))
        return [f"The GPU has room for a context of only {length:,} tokens. {fitter.remedy(self.asked, wanted)}"]


def fit_to_gpu(
    options: EngineOptions, config: ModelConfig, dtype: torch.dtype, device: torch.device, tp_group: TpGroup
) -> Fit:
    """Raises if the model cannot fit. All ranks get the same result, since each assumes the least memory of any."""
    total, free = torch.cuda.mem_get_info(device)[1], memory.free_bytes(device)
    own = total, free, pinnable_bytes(options, device)
    least = Memory(*map(min, zip(*tp_group.each(own))))
    with weights_for(options, config, dtype, device, tp_group.shard) as weights:

        @cache
        def sizes_for(quantization: str | None) -> WeightSizes:
            return (weights if quantization == options.quantization else weights.quantised(quantization)).sizes

        fitter = Fitter(weights.config, sizes_for, least, dtype.itemsize)
    fitted, notice = fitter.fitted(options), ""
    wanted = fitter.estimate(fitted).placement.nbytes
    if 0 < wanted <= least.host and (granted := min(tp_group.each(driver_limit(wanted)))) < wanted:
        notice = f"Under WSL, the driver pins only {granted / GIB:.1f} GiB of host memory for weights."
        fitter = replace(fitter, memory=replace(least, host=granted))
        fitted = fitter.fitted(options)

    def refusal(reason: str) -> TooLittleMemory:
        return TooLittleMemory(f"Too little memory: {reason} {notice}".strip())

    estimate = fitter.estimate(fitted)
    if estimate.placement.nbytes > fitter.memory.host:
        raise refusal(
            f"--cpu-offload-gb moves {estimate.placement.nbytes / GIB:.1f} GiB to host memory, "
            f"which has {fitter.memory.host / GIB:.1f} GiB to spare for this GPU. Lower it, or leave it out."
        )
    # If the estimate is only a little short, the start goes on, and the profile run decides.
    if estimate.pool < -sizing.GPU_MARGIN and not options.kv_cache_memory_bytes:
        raise refusal(f"the {fitter.shortage(fitted)} {fitter.remedy(options)}")
    return Fit(fitter, options, fitted, notice)
