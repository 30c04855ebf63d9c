"""How a pool's bytes become blocks, seats and a longest context. No torch, so that a planner can ask too."""

from dataclasses import dataclass, replace

from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.options import EngineOptions
from pagemill.engine.spec_decode import DraftConfig
from pagemill.kernels.layout import BLOCK_TOKENS, Layout
from pagemill.scheduler.plan import SchedulerConfig

GIB = 2**30
TYPICAL_TOKENS = 384  # the length at which seats are counted, where one figure is needed
UNCHUNKED_TOKENS = 16384  # the default longest context when a prompt has to fit one step
# Beside the measured peak of a step: the graphs themselves, cuBLAS's second workspace, and the allocator's slack.
GPU_MARGIN = GIB // 2
IMAGE_SHARE = 0.25  # of the room for the pool, which images may take by default
LEAST_IMAGE_CAP = 2**18  # pixels
ADAPTER_SLOTS = 8  # by default, unless fewer adapters are given
CPU_POOL_BYTES = 4 * GIB
CPU_POOL_SHARE = 0.6  # of the free memory; the rest is for activations, the HTTP process and the page cache


@dataclass(frozen=True)
class Defaults:
    slots: int
    step_tokens: int
    max_updates: int  # entries in a state's log: each saves a write of the state, and costs 1.5% of its size


CPU = Defaults(slots=64, step_tokens=512, max_updates=3)
SMALL_GPU = Defaults(slots=256, step_tokens=2048, max_updates=6)
LARGE_GPU = Defaults(slots=256, step_tokens=8192, max_updates=6)


def defaults_for(gpu_bytes: int | None) -> Defaults:
    return CPU if gpu_bytes is None else LARGE_GPU if gpu_bytes >= 40 * GIB else SMALL_GPU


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
    """Drafts need the log. Without them it only saves traffic, and is left out if seats are worth more."""
    depth = 0 if drafts.method == "off" else options.num_speculative_tokens

    def with_log(entries: int) -> Layout:
        return Layout(
            item_bytes=item_bytes,
            kv_layers=config.attention_layers + drafts.kv_layers,
            kv_heads=config.attention.kv_heads,
            head_dim=config.attention.head_dim,
            state_layers=config.recurrent_layers,
            key_heads=config.deltanet.key_heads,
            value_heads=config.deltanet.value_heads,
            state_dim=config.deltanet.head_dim,
            max_drafts=depth,
            max_updates=entries,
            hidden=drafts.hidden_size,
            state_item_bytes=2 if options.mamba_ssm_cache_dtype == "float16" else 4,
            fp8_kv=options.kv_cache_dtype == "fp8",
        )

    layout = with_log(max(depth, defaults.max_updates))
    roomy = slots_at(layout, pool_bytes // layout.block_bytes, TYPICAL_TOKENS) >= (
        options.max_num_seqs or defaults.slots
    )
    return layout if depth or roomy else with_log(0)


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
    """The operator's limits, cut down to what the pool can hold."""
    blocks = pool_bytes // layout.block_bytes
    if not slots_at(layout, blocks, BLOCK_TOKENS) > 0:
        least = (layout.state_blocks + 2) * layout.block_bytes
        raise TooLittleMemory(
            f"Too little memory: {max(pool_bytes, 0) / 2**20:.0f} MiB are left for the pool, and one sequence needs "
            f"{least / 2**20:.1f} MiB. Raise --kv-cache-memory-bytes or --gpu-memory-utilization, "
            f"or use --quantization{' or --language-model-only' * bool(config.vision)}."
        )
    length = min(wanted_length(config, options), (blocks - 1 - layout.state_blocks) * BLOCK_TOKENS)
    step_tokens = options.max_num_batched_tokens or max(defaults.step_tokens, options.max_num_seqs or 0)
    if options.deterministic:  # its chunks are whole blocks
        step_tokens = max(step_tokens, BLOCK_TOKENS)
    slots = min(options.max_num_seqs or defaults.slots, slots_at(layout, blocks, BLOCK_TOKENS), step_tokens)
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
        drafts=drafts.method,
        adaptive_drafts=options.speculation == "auto",
        max_drafts=layout.max_drafts,
        sparsity=config.sparsity,
        image_tokens=min(config.vision.most_tokens, length) if config.vision else 0,
    )


def image_bytes(vision: VisionSpec | None, limits: SchedulerConfig, device: str, item_bytes: int) -> int:
    """The most that the scheduler lets images take, beside the tower's weights."""
    if vision is None:
        return 0
    limits = replace(limits, image_tokens=min(vision.most_tokens, limits.max_length))
    return vision.peak_bytes(limits.kept_image_tokens, limits.encoding_image_tokens, device, item_bytes)


def affordable_images(
    vision: VisionSpec, options: EngineOptions, limits: SchedulerConfig, item_bytes: int, room: int
) -> VisionSpec:
    """On a GPU that the weights nearly fill, images of the published size would leave no pool. So they shrink."""
    if options.max_pixels or options.kv_cache_memory_bytes:
        return vision
    while vision.most_pixels > LEAST_IMAGE_CAP and image_bytes(vision, limits, "cuda", item_bytes) > IMAGE_SHARE * room:
        vision = vision.within(max(vision.most_pixels // 2, LEAST_IMAGE_CAP))
    return vision


def sequence_bytes(layout: Layout) -> tuple[int, int]:
    """What a decode step has to move for a sequence: for its state, and for each token of its context."""
    matrices = layout.state_layers * layout.value_heads * layout.matrix_words * 4
    return matrices + matrices // (layout.max_updates + 1), layout.token_bytes
