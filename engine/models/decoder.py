"""A decoder-only language model: Qwen3.5, Qwen3, Qwen2 and Llama differ only in their blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import SINGLE_RANK, TpGroup
from pagemill.kernels.weights import Matrix, Norm


class ExtraLora(Protocol):
    """Adds the LoRA updates of the embedding and the output head in place, if the batch has `extra_adapter`."""

    def add_to_embeddings(self, step: ForwardContext, embedded: Tensor) -> None: ...

    def add_to_logits(self, step: ForwardContext, tokens: Tensor | slice, hidden: Tensor, logits: Tensor) -> None:
        """`tokens` selects the batch's tokens to which the rows of `hidden` and of this rank's `logits` belong."""


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Matrix
    blocks: list[Block]
    norm: Norm
    # With tied weights, this is the same matrix as `embedding`.
    head: Matrix
    dtype: torch.dtype  # This is the dtype of activations.
    # A step of one token reads this many bytes of weights.
    step_bytes: int
    # This is the size of the experts that one token does not choose.
    unchosen_bytes: int = 0
    tp_group: TpGroup = SINGLE_RANK  # With several ranks, this decoder and its `config` are one rank's shard.
    # This is set if the shared expert, its gate, the embedding or the head has LoRA slots.
    extra_lora: ExtraLora | None = None
    # If experts are in host memory, this yields the blocks of a pass, and copies their experts ahead of them.
    prefetch: Callable[[list[Block], ForwardContext], Iterable[Block]] | None = None

    def __call__(
        self, step: ForwardContext, embedded: Tensor | None = None, layers: tuple[int, ...] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the final hidden states, and the residual after each number of layers in `layers`.

        Each is [tokens, hidden_size]. `embedded` replaces the batch's embeddings, and is overwritten.
        """
        residual = self.embed(step) if embedded is None else embedded
        kept = []
        if 0 in layers:
            # The embedding lookup is repeated instead of copied, because a Triton kernel can use PDL and a copy cannot.
            can_repeat = embedded is None and self.tp_group.shard.size == 1
            kept.append(self.embed(step) if can_repeat else residual.clone())
        for done, block in enumerate(self.prefetch(self.blocks, step) if self.prefetch else self.blocks, 1):
            block(residual, step)
            if done / 2 in layers:  # Each layer has two blocks: attention or DeltaNet, and then an MLP.
                kept.append(residual.clone())
        # An abridged model lacks the later layers, so its last residual stands in for theirs.
        kept += [residual] * (len(layers) - len(kept))
        return step.kernels.norm(residual, self.norm), kept

    def bytes_read(self, tokens: int) -> int:
        """Returns the expected bytes of weights that a step of `tokens` tokens reads."""
        if not self.unchosen_bytes:
            return self.step_bytes
        return self.step_bytes + int(self.unchosen_bytes * self.config.sparsity.reached(tokens))

    def abridged(self) -> "Decoder":
        """Returns a decoder with one block of each kind, which launches the same kernels in a fraction of the time."""

        def kind(block: Block) -> tuple[object, ...]:
            parts = [part for linear, _ in block.projections for part in linear.parts]
            experts = block.form if isinstance(block, ExpertsBlock) else ()
            return type(block), *experts, *(part.form for part in parts)

        return replace(self, blocks=list({kind(block): block for block in self.blocks}.values()))

    def embed(self, step: ForwardContext) -> Tensor:
        embedded = self.tp_group.embed(step, self.embedding, self.dtype)
        if self.extra_lora:
            self.extra_lora.add_to_embeddings(step, embedded)
        return embedded
