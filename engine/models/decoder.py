"""A decoder-only language model: Qwen3.5, Qwen3, Qwen2 and Llama differ only in their blocks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext
from pagemill.engine.models.lora import Bank
from pagemill.engine.models.mtp import MtpHead
from pagemill.engine.models.ranks import ALONE, Ranks
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.vision import Tower
from pagemill.kernels.weights import Matrix, Norm


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Matrix
    blocks: list[Block]
    norm: Norm
    head: Matrix  # the embedding itself, when they are tied
    mtp: MtpHead | None
    dtype: torch.dtype  # of activations
    matrices: list[Matrix]  # every one above, once
    step_bytes: int  # of the weights that a step of one token reads
    unchosen_bytes: int = 0  # of the experts that it passes by
    bank: Bank | None = None  # of adapters
    ranks: Ranks = ALONE  # with others, this is one rank's share, and `config` has that share's blocks
    tower: Tower | None = None

    def __call__(self, step: ForwardContext, given: Tensor | None = None) -> Tensor:
        """The batch's hidden states after the last norm, [tokens, width]. `given` stands for its embeddings."""
        embedded = self.embed(step) if given is None else given
        stream = embedded if self.mtp is None else self.embed(step) if given is None else given.clone()
        for block in self.blocks:
            block(stream, step)
        hidden = step.kernels.norm(stream, self.norm)
        if self.mtp is not None:
            self.mtp.remember(embedded, hidden, step)
        return hidden

    def bytes_read(self, tokens: int) -> int:
        """Of the weights, by a step of `tokens`. Of experts, it is the number that they are expected to choose."""
        if not self.unchosen_bytes:
            return self.step_bytes
        return self.step_bytes + int(self.unchosen_bytes * self.config.sparsity.reached(tokens))

    @property
    def all_blocks(self) -> list[Block]:
        """With the MTP head's."""
        return [*self.blocks, self.mtp.attention, self.mtp.mlp] if self.mtp else self.blocks

    def abridged(self) -> "Decoder":
        """With one block of each kind. It launches the whole model's kernels in a fraction of the time."""

        def kind(block: Block) -> tuple[object, ...]:
            parts = [part for linear, _ in block.products for part in linear.parts]
            parts += block.matrices if isinstance(block, ExpertsBlock) else []
            return type(block), *(part.form for part in parts)

        return replace(self, blocks=list({kind(block): block for block in self.blocks}.values()))

    def embed(self, step: ForwardContext) -> Tensor:
        return step.kernels.embed(step.batch.token, self.embedding, self.dtype)
