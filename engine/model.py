"""Loads the decoder together with the features that the options ask for: a drafter, LoRA slots and a vision tower."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine import memory, sizing
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.host_weights import HostWeights
from pagemill.engine.lora import LoraSlots, make_slots, merging
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Block, ForwardContext
from pagemill.engine.models.placement import placement_for
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.models.sizes import WeightSizes
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.multimodal import ImageRunner, Tower, load_tower
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import Buckets
from pagemill.engine.runner.runner import Runner
from pagemill.engine.sizing import GIB
from pagemill.engine.spec_decode import DraftConfig, choose_drafts
from pagemill.engine.spec_decode.drafter import DRAFTERS, Drafter, run_model
from pagemill.engine.spec_decode.head import DraftHead, load_draft_head
from pagemill.engine.weights import Weights, open_weights
from pagemill.engine.weights.build import Builder
from pagemill.kernels.batch import Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Matrix


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    drafts: DraftConfig
    drafters: dict[str, Drafter]  # The keys are the names of their sources.
    draft_head: DraftHead
    lora_slots: LoraSlots | None
    tower: Tower | None
    matrices: list[Matrix]  # This lists each matrix of the decoder and the drafters exactly once.
    host_weights: HostWeights | None = None

    def __call__(self, step: ForwardContext) -> Tensor:
        return run_model(self.decoder, self.drafters.values(), step)

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.dtype

    @property
    def device(self) -> torch.device:
        return self.decoder.head.data.device

    @property
    def all_blocks(self) -> list[Block]:
        return [*self.decoder.blocks, *(block for drafter in self.drafters.values() for block in drafter.blocks)]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.matrices, self.lora_slots, self.tower) if part)

    def abridged(self) -> "Model":
        return replace(self, decoder=self.decoder.abridged())

    def with_group(self, group: TpGroup) -> "Model":
        """Connects this rank's shard of the model to the other ranks."""
        blocks = [group.all_reduced(block) for block in self.decoder.blocks]
        drafters = {name: drafter.with_group(group) for name, drafter in self.drafters.items()}
        return replace(self, decoder=replace(self.decoder, blocks=blocks, tp_group=group), drafters=drafters)

    def runner(self, kernels: Kernels, pool: Pool, limits: Capacity, token_count: int, graph_tokens: int = 0) -> Runner:
        buckets = Buckets(limits, graph_tokens)
        images = ImageRunner(self.tower, max(buckets.most_tokens, limits.max_step_tokens)) if self.tower else None
        drafting, with_lora = (self.drafters, self.draft_head), self.lora_slots is not None
        return Runner(self.decoder, kernels, pool, limits, token_count, buckets, *drafting, images, with_lora)


def load_model(
    options: EngineOptions,
    config: ModelConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    warn: Callable[[list[str]], object] = lambda warnings: None,
    shard: Shard = WHOLE,
) -> Model:
    # The LoRA slots are made before the weights are loaded, so that an invalid adapter is refused at once.
    lora_slots = make_slots(options, config, shard, dtype, device) if options.enable_lora else None
    rotary = rotary_table(config, sizing.wanted_length(config, options), device)
    with weights_for(options, config, dtype, device, shard) as stored, merging(stored, options, device) as weights:
        drafts = choose_drafts(options, config, bool(config.mtp_blocks) and weights.has("mtp.fc"))
        host = _place(options, weights.sizes.loaded(drafts.kv_layers > 0, config.vision, dtype.itemsize), device)
        builder = Builder(weights.config, weights, kernels, dtype, rotary)
        builder.placer = host or builder.placer
        names = [source.name for source in drafts.sources if source.name in DRAFTERS]
        drafters = {name: DRAFTERS[name](builder, drafts.block_drafter) for name in names}
        # This copies the output head, so it comes before the decoder, while most memory is still free.
        draft_head = load_draft_head(builder) if drafters else DraftHead()
        decoder = builder.decoder()
        warn(weights.unused_warnings(options.kv_cache_dtype == "fp8"))
        if lora_slots:
            decoder = lora_slots.adapted(decoder, builder)
        tower = load_tower(options, config.vision, kernels, dtype, rotary, weights.overlay) if config.vision else None
    if host:
        tower = tower and host.tower(tower)
        decoder = host.with_staging(decoder)
    return Model(decoder, drafts, drafters, draft_head, lora_slots, tower, builder.matrices, host)


def weights_for(
    options: EngineOptions, config: ModelConfig, dtype: torch.dtype, device: torch.device, shard: Shard
) -> AbstractContextManager[Weights]:
    dummy = options.load_format == "dummy"
    return open_weights(
        options.folder, config, device=device, dtype=dtype, quantization=options.quantization, dummy=dummy, shard=shard
    )


def _place(options: EngineOptions, sizes: WeightSizes, device: torch.device) -> HostWeights | None:
    """Checks that the weights have room before any is read. Returns None if they all stay on the device."""
    placement = placement_for(sizes, options.cpu_offload_gb)
    needed, free = placement.device_bytes(sizes), memory.free_bytes(device)
    if needed > free and device.type != "meta":
        each = " on each rank" if options.tensor_parallel_size > 1 else ""
        raise TooLittleMemory(
            f"Too little memory: the weights take {needed / GIB:.1f} GiB{each}, "
            f"and {free / GIB:.1f} GiB are free. Use --quantization int4, more GPUs or a smaller model."
        )
    return HostWeights(placement, device) if placement.nbytes else None
