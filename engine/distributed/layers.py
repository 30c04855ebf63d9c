"""Connects one rank's shard to the others, with an all-reduce after the embedding and one after each block.

Every rank has the same, complete residual. A block's output is all-reduced before it is added to the residual, since a
GEMM with a fused addition would count the residual once for each rank.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext, Linear, MlpBlock
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.tp_group import TpGroup
from pagemill.kernels.weights import Experts, Matrix, Norm


class ShardedGroup(TpGroup):
    """Runs one rank's shard with no collectives, which gives the right launches and wrong answers."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def all_reduced(self, block: Block) -> Block:
        if isinstance(block, ExpertsBlock):
            return SummedExperts(block.router, block.stacks, block, self)
        if isinstance(block, MlpBlock):
            return replace(block, down=SummedLinear(block.down.parts, block.down, self))
        return replace(block, out=SummedLinear(block.out.parts, block.out, self))

    def embed(self, step: ForwardContext, embedding: Matrix, dtype: torch.dtype) -> Tensor:
        """Looks up the step's embeddings across the ranks.

        Each rank has one range of the vocabulary, and contributes zeros for the other tokens.
        """
        tokens = step.batch.token - self.shard.rank * embedding.rows
        held = tokens.clamp(0, embedding.rows - 1)
        embedded = step.kernels.embed(held, embedding, dtype)
        return self.all_reduce(embedded.masked_fill_((held != tokens)[:, None], 0))

    def without_collectives(self) -> TpGroup:
        return ShardedGroup(Shard(0, self.shard.size))

    def all_gather(self, x: Tensor) -> Tensor:
        return x.repeat(1, self.shard.size)


@dataclass(frozen=True)
class SummedLinear(Linear):
    """x += sum over ranks of W_rank y_rank. This is an output projection of which each rank has some columns."""

    own: Linear
    tp_group: TpGroup

    def fuses(self, role: str) -> str:
        return self.own.fuses("plain")

    def __call__(
        self,
        step: ForwardContext,
        x: Tensor,
        norm: Norm | None = None,
        swiglu: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert add_to is not None
        return add_to.add_(self.tp_group.all_reduce(self.own(step, x)))


@dataclass(frozen=True)
class SummedExperts(ExpertsBlock):
    """Every rank routes every token, and has some channels of each expert."""

    own: ExpertsBlock
    tp_group: TpGroup

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        return self.own.projections

    def with_stacks(self, stacks: tuple[Experts, ...]) -> ExpertsBlock:
        return replace(self, stacks=stacks, own=self.own.with_stacks(stacks))

    def __call__(self, residual: Tensor, step: ForwardContext) -> None:
        residual.add_(self.tp_group.all_reduce(self.own.add(residual, step, torch.zeros_like(residual))))
