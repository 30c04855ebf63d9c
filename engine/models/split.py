"""Joins one rank's share of a model to the others: an all-reduce after the embedding, and one after each block.

The residual stream is whole, and the same on every rank. A block's result is summed before it is added to the stream,
since a product that added it by itself would count the residual once for each rank.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext, Linear, MlpBlock
from pagemill.engine.models.ranks import Ranks
from pagemill.kernels.weights import Norm


def joined(model: Decoder, ranks: Ranks) -> Decoder:
    if ranks.share.size == 1:
        return model

    def summed(block: Block) -> Block:
        if isinstance(block, ExpertsBlock):
            return SummedExperts(block.router, block.stacks, ranks)
        if isinstance(block, MlpBlock):
            return replace(block, down=SummedLinear(block.down.parts, block.down, ranks))
        return replace(block, out=SummedLinear(block.out.parts, block.out, ranks))

    mtp = model.mtp and replace(model.mtp, **{name: summed(getattr(model.mtp, name)) for name in ("attention", "mlp")})  # type: ignore[arg-type]
    return SplitDecoder(**vars(replace(model, blocks=list(map(summed, model.blocks)), mtp=mtp, ranks=ranks)))


@dataclass(frozen=True)
class SummedLinear(Linear):
    """x += sum over ranks of W_rank y_rank: a projection back into the stream, of which each rank has some columns."""

    own: Linear
    ranks: Ranks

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
        return add_to.add_(self.ranks.all_reduce(self.own(step, x)))


@dataclass(frozen=True)
class SummedExperts(ExpertsBlock):
    """Every rank routes every token, and has some channels of each expert."""

    ranks: Ranks

    def __call__(self, stream: Tensor, step: ForwardContext) -> None:
        chosen = step.kernels.route(stream, self.router, step.batch.row)
        stream.add_(self.ranks.all_reduce(step.kernels.experts(*chosen, self.stacks, torch.zeros_like(stream))))


class SplitDecoder(Decoder):
    """`embedding` and `head` have this rank's run of the vocabulary."""

    def __call__(self, step: ForwardContext, given: Tensor | None = None) -> Tensor:
        """The MTP head's embeddings are then a copy, and not a second all-reduce."""
        return super().__call__(step, self.embed(step) if given is None else given)

    def embed(self, step: ForwardContext) -> Tensor:
        rows = self.embedding.rows
        tokens = step.batch.token - self.ranks.share.rank * rows
        held = tokens.clamp(0, rows - 1)
        embedded = step.kernels.embed(held, self.embedding, self.dtype)
        return self.ranks.all_reduce(embedded.masked_fill_((held != tokens)[:, None], 0))
