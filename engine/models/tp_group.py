"""The collectives of a tensor-parallel (TP) group. Every rank makes the same calls, in the same order."""

from typing import TypeVar

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ForwardContext
from pagemill.engine.models.shard import WHOLE
from pagemill.kernels.weights import Matrix

T = TypeVar("T")


class TpGroup:
    """This is the group of a single rank, which has the whole model. `distributed` has the groups of several."""

    shard = WHOLE

    def all_reduced(self, block: Block) -> Block:
        """Returns a block that adds the sum of every rank's result to the residual."""
        return block

    def embed(self, step: ForwardContext, embedding: Matrix, dtype: torch.dtype) -> Tensor:
        return step.kernels.embed(step.batch.token, embedding, dtype)

    def without_collectives(self) -> "TpGroup":
        """Returns a group that launches the same kernels, and talks to no other rank."""
        return self

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`. It may overwrite `x`."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenates every rank's `x`: [tokens, columns] -> [tokens, ranks * columns]."""
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites `x` with rank 0's, and returns it."""
        return x

    def each(self, value: T) -> list[T]:
        """Returns every rank's value, ordered by rank. It blocks the host, so it is used only at startup."""
        return [value]


SINGLE_RANK = TpGroup()
