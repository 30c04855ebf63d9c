"""Estimates what a GPU has left for the pool, and changes the options until that holds a useful context.

It imports no torch, so the engine and `pagemill plan` make the same choices.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from pagemill.engine import sizing
from pagemill.engine.models.placement import Placement, placement_for, placements
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.sizes import BYTES_PER_WEIGHT, WeightSizes, stored_format
from pagemill.engine.models.spec import DRAFT_HEAD_BITS, QWEN_VOCABULARY, RARE_TOKENS, ModelConfig, input_rows
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.inputs import LOGIT_ROWS
from pagemill.engine.sizing import GIB
from pagemill.engine.spec_decode import DraftConfig, choose_drafts
from pagemill.kernels.layout import BLOCK_TOKENS, Layout
from pagemill.scheduler.plan import SchedulerConfig

USEFUL_CONTEXT = 32_768  # A model that reasons, or an agent, needs this many tokens.
SLACK = 2**26  # A change of the options must leave this many bytes to spare, since a step's memory is only estimated.
SMALL_STEP_TOKENS = 1024
HIGH_UTILIZATION = 0.95
QUANTIZATIONS: tuple[Any, ...] = (None, "int8", "int4")  # These are in falling order of precision.
DEFAULTS = {field.name: field.default for field in fields(EngineOptions)}
# This maps the names of some `EngineOptions` to new values.
Changes = dict[str, Any]


@dataclass(frozen=True)
class Memory:
    """The memory that one rank has before any weight is loaded, in bytes. `total` and `free` are its GPU's."""

    total: int
    free: int
    # This many bytes of weights may be kept in host memory.
    host: float = math.inf
    measured_excess: int = 0  # The profile run measured this many bytes more than were estimated.


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes, and describe one rank."""

    sizes: WeightSizes
    placement: Placement
    drafts: DraftConfig
    layout: Layout
    weights: int  # These are on the GPU.
    scratch: int  # This is for activations, CUDA graphs and images.
    pool: int  # This is what the weights and the scratch memory leave. It may be negative.
    # A little more memory could raise the limit on pixels, and images would then take this much more of it.
    image_headroom: int


@dataclass(frozen=True)
class Fitter:
    """Chooses the options under which one model fits one GPU."""

    config: ModelConfig  # This is the whole model, with its vision tower.
    # This returns the sizes of the weights for a value of --quantization.
    sizes_for: Callable[[str | None], WeightSizes]
    memory: Memory
    item_bytes: int = 2  # This is the size of the activations' dtype.

    def fitted(self, options: EngineOptions) -> EngineOptions:
        """Returns the options to start with. They are unchanged if they leave a useful context."""
        if options.quantize_to_fit and not self.config.quantization:
            forms = [self.fitted(replace(options, quantization=each, quantize_to_fit=False)) for each in QUANTIZATIONS]
            return next((form for form in forms if self.holds(form, self.goal(options), slack=0)), forms[-1])
        if self.holds(options, self.goal(options), slack=0):
            return options
        candidates = [replace(options, **changes) for changes in self._savings(options)]
        # The first choice is to reach all of --max-model-len, the second a useful context, and the last the most room.
        for tokens in (options.max_model_len or self.goal(options), self.goal(options)):
            for candidate in candidates:
                if self.holds(candidate, tokens):
                    return candidate
        return max([options, *candidates], key=lambda each: self.estimate(each).pool)

    def advice(self, options: EngineOptions, tokens: int) -> Changes | None:
        """Returns the least harmful flags to add for a context of `tokens`, or None if no flags are enough.

        It never returns a flag that the user gave. Unlike `fitted`, it may choose flags that change answers.
        """
        quantizations = QUANTIZATIONS[:1] if self.config.quantization else QUANTIZATIONS
        choices: dict[str, tuple[Any, ...]] = {
            "language_model_only": (False, True) if self.config.vision else (False,),
            "quantization": quantizations,
            "kv_cache_dtype": ("auto", "fp8"),
        }
        choices = {name: values for name, values in choices.items() if not is_given(options, name)}
        for values in product(*choices.values()):
            lossy = {name: value for name, value in zip(choices, values) if value != DEFAULTS[name]}
            changed = replace(options, **lossy)
            candidates: list[Changes] = [{}, *self._savings(changed, for_advice=True)]
            if not self.holds(replace(changed, **candidates[-1]), tokens) and not self.holds(changed, tokens):
                continue
            # The start makes the other changes by itself for a context this short, so this one flag may be enough.
            if "gpu_memory_utilization" in candidates[-1] and tokens <= self.goal(options):
                candidates.insert(1, {"gpu_memory_utilization": HIGH_UTILIZATION})
            for changes in candidates:
                if self.holds(self.fitted(replace(changed, **changes)), tokens):
                    return lossy | changes
        return None

    def remedy(self, options: EngineOptions, tokens: int | None = None) -> str:
        """Returns `advice` as a sentence for the user."""
        tokens = tokens or self.goal(options)
        if changes := self.advice(options, tokens):
            return f"For a context of {tokens:,} tokens, add {as_flags(changes)}."
        more = "more GPUs" if is_given(options, "tensor_parallel_size") else "more GPUs with --tensor-parallel-size"
        host = "more free host memory, " if self.config.experts and self.memory.host < math.inf else ""
        return f"A context of {tokens:,} tokens needs a smaller model, {host}a larger GPU, or {more}."

    def shortage(self, options: EngineOptions) -> str:
        """Says why there is no room for a pool, in words that follow "the"."""
        estimate, each = self.estimate(options), " on each rank" if options.tensor_parallel_size > 1 else ""
        return (
            f"weights take {estimate.weights / GIB:,.1f} GiB{each}, and steps and graphs "
            f"{estimate.scratch / GIB:,.1f} GiB, which leaves no pool in {self.memory.total / GIB:.1f} GiB."
        )

    def goal(self, options: EngineOptions) -> int:
        """Returns the context length below which the start changes the options."""
        return min(USEFUL_CONTEXT, sizing.wanted_length(self.config, options))

    def holds(self, options: EngineOptions, tokens: int, slack: int = SLACK) -> bool:
        """Returns whether the pool has room for one sequence of `tokens` tokens, or for --kv-cache-memory-bytes."""
        estimate = self.estimate(options)
        needed = options.kv_cache_memory_bytes or pool_bytes_for(estimate.layout, tokens)
        if slack:
            needed += slack + estimate.image_headroom
        return estimate.pool >= needed

    def estimate(self, options: EngineOptions) -> Estimate:
        """Predicts how the engine's start will divide the GPU's memory, by the same rules but with no profile run."""
        whole, memory, item = self.config, self.memory, self.item_bytes
        config, defaults = Shard(0, options.tensor_parallel_size).config(whole), sizing.defaults_for(memory.total)
        vision, stored = None if options.language_model_only else whole.vision, self.sizes_for(options.quantization)
        drafts = choose_drafts(options, whole, has_mtp=bool(whole.mtp_blocks and stored.mtp))
        sizes = stored.loaded(drafts.kv_layers > 0, vision, item)
        placement = placement_for(sizes, options.cpu_offload_gb)
        weights = placement.device_bytes(sizes) + _drafting_bytes(whole, options, drafts, sizes)
        weights += _lora_bytes(config, options, item)

        room = memory.free - weights
        if not options.kv_cache_memory_bytes:
            room = min(room, int(options.gpu_memory_utilization * memory.total) - weights)
        layout = sizing.choose_layout(config, options, item, drafts, defaults, options.kv_cache_memory_bytes or room)
        least = max(options.kv_cache_memory_bytes or room, pool_bytes_for(layout, BLOCK_TOKENS))
        limits = sizing.scheduler_config(config, options, layout, drafts, defaults, least)
        scratch = _step_bytes(config, limits, vision is not None, item) + memory.measured_excess
        scratch += 4 * config.rotary_dim * sizing.wanted_length(config, options)  # This is the RoPE table.
        images = image_headroom = 0
        if vision:
            affordable = sizing.affordable_images(vision, options, limits, item, room - scratch)
            images, most = (sizing.image_bytes(each, limits, "cuda", item) for each in (affordable, vision))
            image_headroom = max(min(most, int(sizing.IMAGE_SHARE * (room - scratch))) - images, 0)
        scratch += images
        return Estimate(sizes, placement, drafts, layout, weights, scratch, room - scratch, image_headroom)

    def _savings(self, options: EngineOptions, for_advice: bool = False) -> Iterator[Changes]:
        """Yields ever larger sets of changes that save memory and alter no answer. Those that slow steps come last.

        Only advice raises --gpu-memory-utilization, because other programs may need the rest of the GPU.
        """
        offloads = self._offload_amounts(options)
        steps: list[tuple[str, Any]] = [("cpu_offload_gb", gib) for gib, each in offloads.items() if not each.layers]
        # A prefill step copies all the experts in host memory, so a mixture of experts keeps its large steps.
        may_shrink = options.enable_chunked_prefill and (options.max_num_seqs or 0) <= SMALL_STEP_TOKENS
        if may_shrink and not self.config.experts:
            steps.append(("max_num_batched_tokens", SMALL_STEP_TOKENS))
        if for_advice:
            steps.append(("gpu_memory_utilization", HIGH_UTILIZATION))
        steps += [("cpu_offload_gb", gib) for gib, each in offloads.items() if each.layers]
        changes: Changes = {}
        for name, value in steps:
            if not is_given(options, name):
                changes = changes | {name: value}
                yield changes

        drafts = self.estimate(options).drafts
        if drafts.kv_layers and not is_given(options, "speculation"):
            changes = changes | {"speculation": "dflash" if drafts.block_drafter else "ngram"}
            # The last amount included the MTP head's experts, which are no longer loaded.
            if "cpu_offload_gb" in changes:
                changes["cpu_offload_gb"] = max(self._offload_amounts(replace(options, **changes)), default=0)
            yield changes

    def _offload_amounts(self, options: EngineOptions) -> dict[float, Placement]:
        """Returns the placements that host memory has room for, by the value of --cpu-offload-gb that selects each."""
        within_host = [each for each in placements(self.estimate(options).sizes) if each.nbytes <= self.memory.host]
        # A value is rounded down, since it selects the smallest placement of at least that size.
        return {math.floor(100 * each.nbytes / GIB) / 100: each for each in within_host}


def is_given(options: EngineOptions, name: str) -> bool:
    """Returns whether the user chose this option, even if its value is the default."""
    if name == "quantization" and options.quantize_to_fit:
        return True
    return name in options.given or getattr(options, name) != DEFAULTS[name]


def changes_of(options: EngineOptions, fitted: EngineOptions) -> Changes:
    names = DEFAULTS.keys() - {"quantize_to_fit"}
    return {name: getattr(fitted, name) for name in sorted(names) if getattr(fitted, name) != getattr(options, name)}


def as_flags(changes: Changes) -> str:
    words = []
    for name, value in changes.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
    return " ".join(words)


def pool_bytes_for(layout: Layout, tokens: int) -> int:
    """Returns the size of the smallest pool that holds a sequence of `tokens` tokens. Block 0 is never allocated."""
    return (1 + layout.state_blocks + -(-tokens // BLOCK_TOKENS)) * layout.block_bytes


def _drafting_bytes(config: ModelConfig, options: EngineOptions, drafts: DraftConfig, sizes: WeightSizes) -> int:
    """Returns the size of a block drafter, and of the output head's copy that drafters read."""
    if not drafts.kv_layers and not drafts.block_drafter:
        return 0
    rows = config.vocab_size // options.tensor_parallel_size
    # If the head has 4 bits already (under 5 with its scales), the copy leaves out the rows of rare tokens.
    if 8 * sizes.head < 5 * rows * config.hidden_size:
        rows = rows - len(RARE_TOKENS) if rows == QWEN_VOCABULARY else 0
    total = int(rows * config.hidden_size * BYTES_PER_WEIGHT[f"int{DRAFT_HEAD_BITS}"])
    if drafter := drafts.block_drafter:
        settings = drafter.config.quantization
        each = BYTES_PER_WEIGHT[stored_format(settings) if settings else options.quantization]
        total += drafter.weight_bytes(each, options.tensor_parallel_size)
    return total


def _lora_bytes(config: ModelConfig, options: EngineOptions, item_bytes: int) -> int:
    """Assumes a rank of 16 unless one is given."""
    if not options.enable_lora:
        return 0
    # Unless all adapters are known at the start, the embedding and the head get slots too.
    slots, vocabulary = sizing.ADAPTER_SLOTS, 2 * config.vocab_size
    if options.adapters and not options.allow_runtime_lora_updating:
        slots, vocabulary = min(len(options.adapters), slots), 0
    widths = sum(
        (len(block.inputs) + 1) * config.hidden_size + input_rows(block) + block.intermediate_size
        for block in config.blocks
    )
    return (options.max_loras or slots) * (options.max_lora_rank or 16) * (widths + vocabulary) * item_bytes


def _step_bytes(config: ModelConfig, limits: SchedulerConfig, with_images: bool, item_bytes: int) -> int:
    """Estimates what the profile run measures: an eager step's peak, a graph's peak, and the graphs' results."""
    logits = min(limits.slots * (1 + limits.max_drafts), LOGIT_ROWS) * config.vocab_size * item_bytes
    token_bytes = (3 * config.intermediate_size + 6 * config.hidden_size) * item_bytes
    # Logprobs need a second copy of the logits, and two slabs of 64 rows in float32.
    eager = max(2 * logits + 2 * 64 * 4 * config.vocab_size, limits.max_step_tokens * token_bytes)
    graph = max(logits, min(limits.max_step_tokens, 1024) * token_bytes)
    # The graphs' sizes are about 128 tokens apart, and steps with images have graphs of their own.
    graph_tokens = (min(limits.max_step_tokens, 2048) ** 2 // 256 + 2048) * (2 if with_images else 1)
    return eager + graph + graph_tokens * config.hidden_size * item_bytes + sizing.GPU_MARGIN
