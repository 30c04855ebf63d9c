"""Derives the pool's blocks, the slots and the longest context from a memory budget. It imports no torch."""

from dataclasses import dataclass, replace

from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.options import EngineOptions
from pagemill.engine.spec_decode import FEW_DRAFTS, DraftConfig
from pagemill.kernels.layout import BLOCK_TOKENS, Layout
from pagemill.scheduler.plan import SchedulerConfig

GIB = 2**30
TYPICAL_TOKENS = 384  # This sequence length is assumed where one figure for the number of slots is needed.
UNCHUNKED_TOKENS = 16384  # This is the default longest context when chunked prefill is off.
# Beyond a step's measured peak, this covers the CUDA graphs, cuBLAS's second workspace and the allocator's slack.
GPU_MARGIN = GIB // 2
IMAGE_SHARE = 0.25  # By default, images may take this fraction of the memory that is left for the pool.
LEAST_IMAGE_CAP = 2**18  # The limit on an image's pixels is never lowered below this.
ADAPTER_SLOTS = 8  # This is the default number of LoRA slots, unless fewer adapters are given.
CPU_POOL_BYTES = 4 * GIB
# The pool takes at most this fraction of free memory. The rest is for activations, the server and the page cache.
CPU_POOL_SHARE = 0.6


@dataclass(frozen=True)
class Defaults:
    slots: int
    step_tokens: int
    # Each entry of the update buffer saves one write of the state, and adds 1.5% to its size.
    max_updates: int
    # Drafts fill the buffer sooner. On a CPU, applying more entries would cost more than the writes that they save.
    max_updates_with_drafts: int


CPU = Defaults(slots=64, step_tokens=512, max_updates=3, max_updates_with_drafts=3)
SMALL_GPU = Defaults(slots=256, step_tokens=2048, max_updates=6, max_updates_with_drafts=8)
LARGE_GPU = Defaults(slots=256, step_tokens=8192, max_updates=6, max_updates_with_drafts=8)


def defaults_for(gpu_bytes: int | None) -> Defaults:
    if gpu_bytes is None:
        return CPU
    return LARGE_GPU if gpu_bytes >= 40 * GIB else SMALL_GPU


def host_pool_bytes(free: int) -> int:
    return min(CPU_POOL_BYTES, int(CPU_POOL_SHARE * free))


def choose_layout(
    config: ModelConfig,
    options: EngineOptions,
    item_bytes: int,
    drafts: DraftConfig,
    defaults: Defaults,
    pool_bytes: int,
) -> Layout:
    """Chooses the pool's layout.

    Each draft and each entry of the update buffer makes every state larger. So if the pool has too few slots, the
    buffer is shortened, or dropped if there are no drafts, and the default number of drafts is lowered.
    """
    max_drafts = drafts.max_drafts
    draft_kv = None
    if drafts.block_drafter:
        draft_kv = drafts.block_drafter.kv(options.tensor_parallel_size, wanted_length(config, options))
    layout = Layout(
        item_bytes=item_bytes,
        kv_layers=config.attention_layers + drafts.kv_layers,
        kv_heads=config.attention.kv_heads,
        head_dim=config.attention.head_dim,
        state_layers=config.recurrent_layers,
        key_heads=config.deltanet.key_heads,
        value_heads=config.deltanet.value_heads,
        state_dim=config.deltanet.head_dim,
        max_drafts=max_drafts,
        max_updates=defaults.max_updates_with_drafts if max_drafts else defaults.max_updates,
        hidden=drafts.hidden_size,
        state_item_bytes=2 if options.mamba_ssm_cache_dtype == "float16" else 4,
        fp8_kv=options.kv_cache_dtype == "fp8",
        draft_kv=draft_kv,
    )
    slots = slots_at(layout, pool_bytes // layout.block_bytes, TYPICAL_TOKENS)
    if not layout.state_layers or slots >= (options.max_num_seqs or defaults.slots):
        return layout
    if not max_drafts:
        return replace(layout, max_updates=0)
    if options.num_speculative_tokens or any(source.whole_block for source in drafts.sources):
        return replace(layout, max_updates=defaults.max_updates)
    return replace(layout, max_updates=defaults.max_updates, max_drafts=FEW_DRAFTS)


def slots_at(layout: Layout, blocks: int, tokens: int) -> int:
    return (blocks - 1) // (layout.state_blocks + -(-tokens // BLOCK_TOKENS))


def wanted_length(config: ModelConfig, options: EngineOptions) -> int:
    if options.max_model_len is None:
        whole = options.max_num_batched_tokens or UNCHUNKED_TOKENS
        return config.max_positions if options.enable_chunked_prefill else min(config.max_positions, whole)
    if options.max_model_len > config.max_positions:
        raise StartupError(
            f"--max-model-len {options.max_model_len} is beyond the model's {config.max_positions} positions. "
            "Lower it, or turn on YaRN with --hf-overrides."
        )
    return options.max_model_len


def scheduler_config(
    config: ModelConfig,
    options: EngineOptions,
    layout: Layout,
    drafts: DraftConfig,
    defaults: Defaults,
    pool_bytes: int,
) -> SchedulerConfig:
    """Returns the limits that the flags ask for, reduced to what the pool can hold."""
    blocks = pool_bytes // layout.block_bytes
    if slots_at(layout, blocks, BLOCK_TOKENS) <= 0:
        least = (layout.state_blocks + 2) * layout.block_bytes
        flags = "--quantization or --language-model-only" if config.vision else "--quantization"
        raise TooLittleMemory(
            f"Too little memory: {max(pool_bytes, 0) / 2**20:.0f} MiB are left for the pool, and one sequence needs "
            f"{least / 2**20:.1f} MiB. Raise --kv-cache-memory-bytes or --gpu-memory-utilization, or use {flags}."
        )
    length = min(wanted_length(config, options), (blocks - 1 - layout.state_blocks) * BLOCK_TOKENS)
    step_tokens = options.max_num_batched_tokens or max(defaults.step_tokens, options.max_num_seqs or 0)
    # In deterministic mode, prefill chunks are whole blocks.
    if options.deterministic:
        step_tokens = max(step_tokens, BLOCK_TOKENS)
    slots = min(options.max_num_seqs or defaults.slots, slots_at(layout, blocks, BLOCK_TOKENS), step_tokens)
    sources = [source._replace(max_drafts=min(source.max_drafts, layout.max_drafts)) for source in drafts.sources]
    return SchedulerConfig(
        blocks=blocks,
        state_blocks=layout.state_blocks,
        slots=slots,
        max_length=length,
        max_step_tokens=step_tokens if options.enable_chunked_prefill else max(step_tokens, length + slots),
        prefix_caching=options.enable_prefix_caching,
        chunked_prefill=options.enable_chunked_prefill,
        target_step_seconds=None if options.target_step_ms is None else options.target_step_ms / 1000,
        deterministic=options.deterministic,
        draft_sources=tuple(sources),
        adaptive_drafts=options.speculation == "auto",
        max_drafts=layout.max_drafts,
        sparsity=config.sparsity,
        image_tokens=min(config.vision.most_tokens, length) if config.vision else 0,
    )


def image_bytes(vision: VisionSpec | None, limits: SchedulerConfig, device: str, item_bytes: int) -> int:
    """Returns the peak memory that the scheduler lets images use, not counting the tower's weights."""
    if vision is None:
        return 0
    limits = replace(limits, image_tokens=min(vision.most_tokens, limits.max_length))
    return vision.peak_bytes(limits.kept_image_tokens, limits.encoding_image_tokens, device, item_bytes)


def affordable_images(
    vision: VisionSpec, options: EngineOptions, limits: SchedulerConfig, item_bytes: int, room: int
) -> VisionSpec:
    """Lowers the limit on pixels if images of the published size would take too much of the pool's memory."""
    if options.max_pixels or options.kv_cache_memory_bytes:
        return vision
    while vision.most_pixels > LEAST_IMAGE_CAP and image_bytes(vision, limits, "cuda", item_bytes) > IMAGE_SHARE * room:
        vision = vision.within(max(vision.most_pixels // 2, LEAST_IMAGE_CAP))
    return vision


def sequence_bytes(layout: Layout) -> tuple[int, int]:
    """Returns the bytes that a decode step moves for a sequence's state, and for each token of its context."""
    matrices = layout.state_layers * layout.value_heads * layout.matrix_words * 4
    return matrices + matrices // (layout.max_updates + 1), layout.token_bytes
