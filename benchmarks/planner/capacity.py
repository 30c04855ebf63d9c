"""Splits a device's memory between weights, activations and the pool, by the engine's own sizing rules."""

import math
from dataclasses import dataclass, replace
from functools import cache

from pagemill.benchmarks.planner.hardware import Hardware, Model, precision_of
from pagemill.benchmarks.planner.links import link_of
from pagemill.benchmarks.planner.simulation import Simulation
from pagemill.engine import sizing
from pagemill.engine.errors import StartupError
from pagemill.engine.fitting import Changes, Fitter, Memory, changes_of, is_given, pool_bytes_for
from pagemill.engine.models.placement import Placement
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.sizes import Precision, WeightSizes, predicted_sizes
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions
from pagemill.engine.sizing import GIB
from pagemill.kernels.layout import Layout
from pagemill.scheduler.cost import Load
from pagemill.scheduler.plan import SchedulerConfig

CUDA_CONTEXT_BYTES = GIB // 2


@dataclass(frozen=True)
class Capacity:
    """Sizes are in bytes and describe one rank. Only `config` describes the whole model."""

    hardware: Hardware
    model: Model
    weights: int  # These are on the device.
    # This estimates the bytes for activations and CUDA graphs, which a real server measures at start.
    scratch: int
    layout: Layout
    limits: SchedulerConfig
    config: ModelConfig
    ranks: int
    placement: Placement
    changes: Changes  # The start makes these changes to the options by itself.

    def step_seconds(self, load: Load) -> float:
        link, rows = link_of(self.hardware.name, self.hardware.is_gpu), load.decode_rows + load.prefill_rows
        return self.model.work(load).seconds(self.hardware) + link.seconds(self.config, self.ranks, load.tokens, rows)

    def simulation(self, prompt_tokens: int, output_tokens: int) -> Simulation:
        if prompt_tokens + output_tokens > self.limits.max_length:
            raise StartupError(
                f"The longest context that fits is {self.limits.max_length:,} tokens, and the prompt and output "
                f"come to {prompt_tokens + output_tokens:,}. Shorten them."
            )
        return Simulation(self.limits, self.step_seconds, prompt_tokens, output_tokens)


def fitter_for(
    config: ModelConfig, hardware: Hardware, precision: Precision | None = None, host: float = math.inf, ranks: int = 1
) -> Fitter:
    """Assumes 16-bit activations, and that a hybrid model has the MTP head that it is published with."""

    @cache
    def sizes_for(quantization: str | None) -> WeightSizes:
        return predicted_sizes(config, precision or precision_of(config, quantization), ranks)

    return Fitter(config, sizes_for, Memory(hardware.memory, hardware.memory - CUDA_CONTEXT_BYTES, host / ranks))


def capacity_of(whole: ModelConfig, asked: EngineOptions, hardware: Hardware, fitter: Fitter | None = None) -> Capacity:
    ranks = asked.tensor_parallel_size
    config = replace(Shard(0, ranks).config(whole), vocab_size=whole.vocab_size // ranks)
    if not hardware.is_gpu:
        # On a CPU, the ranks share one machine's memory and cores.
        rates = {name: getattr(hardware, name) / ranks for name in ("bandwidth", "pool_bandwidth", "flops")}
        hardware = replace(hardware, memory=hardware.memory // ranks, **rates)
        asked = replace(asked, cpu_offload_gb=None, quantize_to_fit=False)
    fitter = fitter or fitter_for(whole, hardware, ranks=ranks)
    options = fitter.fitted(asked) if hardware.is_gpu else asked
    estimate = fitter.estimate(options)
    weights, scratch, pool = estimate.weights, estimate.scratch, estimate.pool
    if not hardware.is_gpu:
        scratch, pool = 0, sizing.host_pool_bytes(ranks * (hardware.memory - weights)) // ranks
    if pool < pool_bytes_for(estimate.layout, 1):
        raise StartupError(_no_room(fitter, asked, options, hardware))
    if options.kv_cache_memory_bytes:
        pool = options.kv_cache_memory_bytes
        if pool > (estimate.pool if hardware.is_gpu else hardware.memory - weights):
            raise StartupError(f"A pool of {pool / GIB:.1f} GiB does not fit. Lower --kv-cache-memory-bytes.")
    defaults = sizing.defaults_for(hardware.memory if hardware.is_gpu else None)
    layout = estimate.layout
    if not hardware.is_gpu:
        layout = sizing.choose_layout(config, options, 2, estimate.drafts, defaults, pool)
    limits = sizing.scheduler_config(config, options, layout, estimate.drafts, defaults, pool)
    model = Model(config, layout, estimate.sizes, estimate.placement.expert_bytes(estimate.sizes))
    changes = changes_of(asked, options)
    return Capacity(hardware, model, weights, scratch, layout, limits, whole, ranks, estimate.placement, changes)


def _no_room(fitter: Fitter, asked: EngineOptions, options: EngineOptions, hardware: Hardware) -> str:
    if hardware.is_gpu:
        fewer = " Try a lower --max-num-seqs." if (asked.max_num_seqs or 0) > sizing.LARGE_GPU.slots else ""
        return f"The {fitter.shortage(options)}{fewer} {fitter.remedy(asked)}"
    smaller = "" if is_given(asked, "quantization") or fitter.config.quantization else "--quantization int4 or "
    return (
        f"The weights take {fitter.estimate(options).weights / GIB:.1f} GiB, which leaves no pool in "
        f"{hardware.memory / GIB:.1f} GiB. Try {smaller}a smaller model."
    )
