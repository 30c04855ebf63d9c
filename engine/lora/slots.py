"""LoRA slots: each projection has room for a few adapters, and `Batch.adapter` selects one for each token."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from pagemill.engine.lora.layers import AdaptedExperts, AdaptedLinear, AdaptedVocabulary
from pagemill.engine.lora.targets import Target, targets_of
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ExpertsBlock
from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.models.spec import MlpSpec, ModelConfig
from pagemill.engine.weights.build import Builder
from pagemill.kernels.weights import RANK_STEP, Lora

# These are an adapter's weights: for each target, the used rows of one slot of `Lora.a` and `Lora.b`.
Factors = list[tuple[Tensor, Tensor]]


def padded(rank: int) -> int:
    return rank + -rank % RANK_STEP


class SlotStore(Protocol):
    """The slots as the manager sees them, whether they are on one rank or on several."""

    targets: list[Target]
    slots: int
    rank: int
    dtype: torch.dtype
    device: torch.device

    def put(self, slot: int, factors: Factors) -> None: ...

    def get(self, slot: int) -> Factors: ...


class LoraSlots:
    def __init__(
        self,
        config: ModelConfig,
        slots: int,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
        extras: Collection[str] = (),
        shard: Shard = WHOLE,
    ) -> None:
        self.slots, self.rank, self.dtype, self.device = slots, rank, dtype, device
        self.targets = targets_of(config, extras, shard)
        self.loras = [self._empty(tuple(target.modules.values()), target.columns) for target in self.targets]

    @property
    def nbytes(self) -> int:
        return sum(lora.a.nbytes + lora.b.nbytes for lora in self.loras)

    def adapted(self, decoder: Decoder, builder: Builder) -> Decoder:
        """Returns a decoder that adds the updates. `builder` made `decoder`, and loads the shared experts again."""
        by_block: dict[int | None, dict[str, Lora]] = defaultdict(dict)
        for target, lora in zip(self.targets, self.loras):
            by_block[target.block][target.field] = lora
        blocks: list[Any] = []
        for index, block in enumerate(decoder.blocks):
            loras = by_block[index]
            if isinstance(block, ExpertsBlock) and loras:
                blocks.append(_adapted_experts(block, f"layers.{index // 2}.mlp.shared_expert", loras, builder))
            else:
                linears: dict[str, Any] = {
                    field: AdaptedLinear(getattr(block, field).parts, lora) for field, lora in loras.items()
                }
                blocks.append(replace(block, **linears))
        vocabulary = AdaptedVocabulary(by_block[None].get("embedding"), by_block[None].get("head"))
        has_extras = any(target.extra for target in self.targets)
        return replace(decoder, blocks=blocks, extra_lora=vocabulary if has_extras else None)

    def put(self, slot: int, factors: Factors) -> None:
        for lora, (a, b) in zip(self.loras, factors, strict=True):
            lora.a[slot, : len(a)].copy_(a)
            lora.b[slot, : len(b)].copy_(b)
            lora.ranks[slot].fill_(len(b))

    def get(self, slot: int) -> Factors:
        """Returns a host copy of the adapter in a slot."""
        ranks = [int(lora.ranks[slot]) for lora in self.loras]
        return [
            (lora.a[slot, : rank * len(lora.parts)].to("cpu", copy=True), lora.b[slot, :rank].to("cpu", copy=True))
            for lora, rank in zip(self.loras, ranks)
        ]

    def _empty(self, parts: tuple[int, ...], columns: int) -> Lora:
        shapes = (len(parts) * padded(self.rank), columns), (padded(self.rank), sum(parts))
        a, b = (torch.empty((self.slots, *shape), dtype=self.dtype, device=self.device) for shape in shapes)
        return Lora(a, b, torch.zeros(self.slots, dtype=torch.int32, device=self.device), parts)


def _adapted_experts(block: ExpertsBlock, module: str, loras: dict[str, Lora], builder: Builder) -> AdaptedExperts:
    assert builder.config.experts is not None
    size = builder.config.experts.shared_size
    gate_up = AdaptedLinear(builder.inputs(module, MlpSpec(size, bias=False)).parts, loras["gate_up"])
    down = AdaptedLinear(builder.output(f"{module}.down_proj", size).parts, loras["down"])
    return AdaptedExperts(block.router, block.stacks, gate_up, down, loras.get("gate"))
