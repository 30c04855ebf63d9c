"""LoRA slots: each projection has room for a few adapters, and `Batch.adapter` selects one for each token."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ForwardContext, Linear
from pagemill.engine.models.spec import AttentionSpec, DeltaNetSpec, MlpSpec, ModelConfig
from pagemill.kernels.weights import RANK_STEP, Lora, Norm

# For each kind of block, this gives its module's and its output projection's names in a checkpoint, and then the
# block's fields for its input and output projections.
ADAPTABLE = {
    AttentionSpec: ("self_attn", "o_proj", "qkv", "out"),
    DeltaNetSpec: ("linear_attn", "out_proj", "project", "out"),
    MlpSpec: ("mlp", "down_proj", "gate_up", "down"),
}


class Target(NamedTuple):
    """A `Linear` that adapters may change."""

    block: int
    field: str
    # This maps each module's name in a checkpoint to its number of rows.
    modules: dict[str, int]
    columns: int


# These are an adapter's weights: for each target, the used rows of one slot of `Lora.a` and `Lora.b`.
Factors = list[tuple[Tensor, Tensor]]


def targets_of(config: ModelConfig) -> list[Target]:
    targets = []
    for index, spec in enumerate(config.blocks):
        if type(spec) in ADAPTABLE:
            module, output, input_field, output_field = ADAPTABLE[type(spec)]
            name = f"layers.{index // 2}.{module}"
            inputs = {f"{name}.{projection}": rows for projection, rows in spec.inputs.items()}
            outputs = {f"{name}.{output}": config.hidden_size}
            targets.append(Target(index, input_field, inputs, config.hidden_size))
            targets.append(Target(index, output_field, outputs, spec.intermediate_size))
    return targets


def padded(rank: int) -> int:
    return rank + -rank % RANK_STEP


@dataclass(frozen=True)
class AdaptedLinear(Linear):
    """y = W x + B A x, with each token's own A and B. The GEMM can fuse neither the norm nor the later SwiGLU."""

    lora: Lora

    def fuses(self, role: str) -> str:
        return super().fuses("add" if role == "add" else "plain")

    def __call__(
        self,
        step: ForwardContext,
        x: Tensor,
        norm: Norm | None = None,
        swiglu: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert step.batch.adapter is not None
        x = x if norm is None else step.kernels.norm(x, norm)
        return step.kernels.lora(x, super().__call__(step, x, add_to=add_to), self.lora, step.batch.adapter, swiglu)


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
    def __init__(self, config: ModelConfig, slots: int, rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self.targets, self.slots, self.rank, self.dtype, self.device = targets_of(config), slots, rank, dtype, device
        self.loras = [self._empty(tuple(target.modules.values()), target.columns) for target in self.targets]

    @property
    def nbytes(self) -> int:
        return sum(lora.a.nbytes + lora.b.nbytes for lora in self.loras)

    def adapted(self, blocks: list[Block]) -> list[Block]:
        changed: list[Any] = list(blocks)
        for (index, field, _, _), lora in zip(self.targets, self.loras):
            linear = AdaptedLinear(getattr(blocks[index], field).parts, lora)
            changed[index] = replace(changed[index], **{field: linear})
        return changed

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
