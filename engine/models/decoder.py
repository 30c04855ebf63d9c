"""A decoder-only language model: Qwen3.5, Qwen3, Qwen2 and Llama differ only in their blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, Step
from pagemill.engine.models.mtp import MtpHead
from pagemill.kernels.weights import Matrix, Norm


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    blocks: list[Block]
    norm: Norm
    head: Matrix  # the embedding itself, when they are tied
    mtp: MtpHead | None
    dtype: torch.dtype  # of activations
    matrices: list[Matrix]  # every one above, once
    step_bytes: int  # of the weights that a step without drafts reads

    def __call__(self, step: Step) -> Tensor:
        """The batch's hidden states after the last norm, [tokens, width]."""
        embedded = self.embed(step)
        stream = embedded if self.mtp is None else self.embed(step)
        for block in self.blocks:
            block(stream, step)
        hidden = step.kernels.norm(stream, self.norm)
        if self.mtp is not None:
            self.mtp.remember(embedded, hidden, step)
        return hidden

    def embed(self, step: Step) -> Tensor:
        return step.kernels.embed(step.batch.token, self.embedding, self.dtype)
