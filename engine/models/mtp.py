"""Qwen3.5's multi-token prediction head: from a token and the hidden state before it, a guess at the next token.

Its KV for that pair lies at the token's own position, so a block depends only on its prefix and can be shared.
Position 0 has no state before it, and is masked.
"""

from dataclasses import dataclass

from torch import Tensor

from pagemill.engine.models.layers import AttentionBlock, Block, ForwardContext, Linear
from pagemill.kernels.weights import Attention, Matrix, Norm


@dataclass(frozen=True)
class MtpHead:
    input_norms: tuple[Norm, Norm]  # for the embedding and the hidden state
    fc: Linear
    attention: AttentionBlock
    mlp: Block
    norm: Norm
    kv: Linear  # the rows of `attention.qkv` that make keys and values
    kv_only: Attention
    head: Matrix  # the model's output head in int4: a poor draft costs only speed

    def remember(self, embedded: Tensor, hidden: Tensor, step: ForwardContext) -> None:
        """Write the head's KV for tokens that the model has just computed, whether or not this step drafted."""
        kernels, batch, seats, pool = step
        stream = self.fc(step, kernels.mtp_input(embedded, hidden, self.input_norms, batch, seats, pool))
        kernels.attention_prologue(self.kv(step, stream, self.attention.norm), self.kv_only, batch, seats, pool)

    def __call__(self, embedded: Tensor, before: Tensor | None, step: ForwardContext) -> Tensor:
        """One token for each row. `before` is this head's last result; for a first draft, the pool has the model's."""
        kernels, batch, seats, pool = step
        if before is None:
            pair = kernels.mtp_input(embedded, None, self.input_norms, batch, seats, pool)
        else:
            pair = kernels.norm_pair(embedded, before, self.input_norms)
        stream = self.fc(step, pair)
        self.attention(stream, step)
        self.mlp(stream, step)
        return kernels.norm(stream, self.norm)
