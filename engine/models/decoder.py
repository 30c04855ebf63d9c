"""A decoder-only language model: Qwen3.5, Qwen3, Qwen2 and Llama differ only in their blocks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import SINGLE_RANK, TpGroup
from pagemill.kernels.weights import Matrix, Norm


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Matrix
    blocks: list[Block]
    norm: Norm
    head: Matrix  # the embedding itself, when they are tied
    dtype: torch.dtype  # This is the dtype of activations.
    step_bytes: int  # A step of one token reads so many bytes of weights.
    unchosen_bytes: int = 0  # The experts that one token does not choose have so many bytes.
    tp_group: TpGroup = SINGLE_RANK  # With several ranks, this decoder and its `config` are one rank's shard.

    def __call__(
        self, step: ForwardContext, embedded: Tensor | None = None, layers: tuple[int, ...] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the hidden states after the last norm, and those after each number of `layers`.

        Each is [tokens, hidden_size]. `embedded` replaces the batch's embeddings, and is overwritten.
        """
        residual, kept = self.embed(step) if embedded is None else embedded, []
        if 0 in layers:  # A second lookup is a Triton launch, which unlike a copy can use PDL.
            kept.append(self.embed(step) if embedded is None and self.tp_group.shard.size == 1 else residual.clone())
        for done, block in enumerate(self.blocks, 1):
            block(residual, step)
            if done / 2 in layers:  # A layer is two blocks.
                kept.append(residual.clone())
        kept += [residual] * (len(layers) - len(kept))  # An abridged model lacks the later layers.
        return step.kernels.norm(residual, self.norm), kept

    def bytes_read(self, tokens: int) -> int:
        """Of the weights, by a step of `tokens`. Of experts, it is the number that they are expected to choose."""
        if not self.unchosen_bytes:
            return self.step_bytes
        return self.step_bytes + int(self.unchosen_bytes * self.config.sparsity.reached(tokens))

    def abridged(self) -> "Decoder":
        """With one block of each kind. It launches the whole model's kernels in a fraction of the time."""

        def kind(block: Block) -> tuple[object, ...]:
            parts = [part for linear, _ in block.projections for part in linear.parts]
            parts += block.matrices if isinstance(block, ExpertsBlock) else []
            return type(block), *(part.form for part in parts)

        return replace(self, blocks=list({kind(block): block for block in self.blocks}.values()))

    def embed(self, step: ForwardContext) -> Tensor:
        return self.tp_group.embed(step, self.embedding, self.dtype)
