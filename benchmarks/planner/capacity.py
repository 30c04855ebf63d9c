"""Splits a device's memory between weights, activations and the pool, by the engine's own sizing rules."""

import math
from dataclasses import dataclass, replace

from pagemill.benchmarks.planner.hardware import Hardware, Model, weight_bytes
from pagemill.benchmarks.planner.links import link_of
from pagemill.benchmarks.planner.simulation import Simulation
from pagemill.engine import sizing
from pagemill.engine.errors import StartupError
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.inputs import LOGIT_ROWS
from pagemill.engine.sizing import GIB
from pagemill.engine.spec_decode import choose_drafts
from pagemill.kernels.layout import Layout
from pagemill.scheduler.cost import Load
from pagemill.scheduler.plan import SchedulerConfig


@dataclass(frozen=True)
class Capacity:
    """Sizes are in bytes and describe one rank. Only `config` describes the whole model."""

    hardware: Hardware
    model: Model
    weights: int
    # This estimates the bytes for activations and CUDA graphs, which a real server measures at start.
    scratch: int
    layout: Layout
    limits: SchedulerConfig
    config: ModelConfig
    ranks: int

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


def capacity_of(whole: ModelConfig, options: EngineOptions, hardware: Hardware) -> Capacity:
    """Assumes 16-bit activations, and that a hybrid model has the MTP head that it is published with."""
    ranks = options.tensor_parallel_size
    config = replace(Shard(0, ranks).config(whole), vocab_size=whole.vocab_size // ranks)
    if not hardware.is_gpu:
        # On a CPU, the ranks share one machine's memory and cores.
        rates = {name: getattr(hardware, name) / ranks for name in ("bandwidth", "pool_bandwidth", "flops")}
        hardware = replace(hardware, memory=hardware.memory // ranks, **rates)
    drafts = choose_drafts(options, whole, has_mtp=bool(config.mtp_blocks))
    defaults = sizing.defaults_for(hardware.memory if hardware.is_gpu else None)
    weights = weight_bytes(config, options.quantization, drafts, ranks).stored
    if whole.vision:
        weights += 2 * sum(map(math.prod, whole.vision.shapes.values()))
    if hardware.is_gpu:
        slots = options.max_num_seqs or defaults.slots
        activations = defaults.step_tokens * (3 * config.intermediate_size + 8 * config.hidden_size) * 2
        logits_and_counts = (4 * LOGIT_ROWS + 2 * slots) * whole.vocab_size
        scratch = sizing.GPU_MARGIN + activations + logits_and_counts
        room = int(options.gpu_memory_utilization * hardware.memory) - weights
        if whole.vision:
            layout = sizing.choose_layout(config, options, 2, drafts, defaults, hardware.memory)
            most = sizing.scheduler_config(config, options, layout, drafts, defaults, hardware.memory)
            vision = sizing.affordable_images(whole.vision, options, most, 2, room - scratch)
            scratch += sizing.image_bytes(vision, most, "cuda", 2)
        pool = room - scratch
    else:
        scratch, pool = 0, sizing.host_pool_bytes(ranks * (hardware.memory - weights)) // ranks
    if pool <= 0:
        steps = f", and steps and graphs {scratch / GIB:,.1f} GiB" if scratch else ""
        fewer = "a lower --max-num-seqs, " if scratch and options.max_num_seqs else ""
        raise StartupError(
            f"The weights take {weights / GIB:.1f} GiB{' on each rank' if ranks > 1 else ''}{steps}, "
            f"which leaves no pool in {hardware.memory / GIB:.1f} GiB. "
            f"Try {fewer}--quantization int4, a larger device or a greater --tensor-parallel-size."
        )
    pool = options.kv_cache_memory_bytes or pool
    if pool > hardware.memory - weights - scratch:
        raise StartupError(f"A pool of {pool / GIB:.1f} GiB does not fit. Lower --kv-cache-memory-bytes.")
    layout = sizing.choose_layout(config, options, 2, drafts, defaults, pool)
    limits = sizing.scheduler_config(config, options, layout, drafts, defaults, pool)
    return Capacity(
        hardware, Model(config, layout, options.quantization), weights, scratch, layout, limits, whole, ranks
    )
