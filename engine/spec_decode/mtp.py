"""Qwen3.5's multi-token prediction (MTP) head. It drafts the next token from a token and the hidden state before it.

The KV for that pair is stored at the token's own position, so a block depends only on its prefix and can be shared.
Position 0 has no hidden state before it, and is masked.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Block, ForwardContext, Linear
from pagemill.engine.models.spec import AttentionSpec
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.spec_decode.draft_pass import DraftPass
from pagemill.engine.weights.build import Builder
from pagemill.kernels.batch import Batch, DraftFields, Slots
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Attention, Norm


@dataclass(frozen=True)
class MtpDrafter:
    input_norms: tuple[Norm, Norm]  # The first is for the embedding, and the second for the hidden state.
    fc: Linear
    blocks: list[Block]  # These are one decoder layer: attention, and then an MLP or a mixture of experts.
    norm: Norm
    attention: Attention
    kv_only: Attention  # This is the same attention without queries.
    kv_norm: Norm
    kv: Linear  # These are the rows of the attention block's projection that make keys and values.
    # Each row's number of drafts so far and its last hidden state stay on the device between passes, so that one CUDA
    # graph serves every pass after the first. Runners may differ in size, so the key is the number of slots.
    _carried: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    target_layers = (0,)
    whole_block = False

    def gemms(self, limits: Capacity) -> list[tuple[Linear, str, int]]:
        return [(self.fc, "plain", limits.max_step_tokens), (self.kv, "norm", limits.max_step_tokens)]

    def with_group(self, group: TpGroup) -> "MtpDrafter":
        return replace(self, blocks=[group.all_reduced(block) for block in self.blocks])

    def observe(self, step: ForwardContext, hidden: Tensor, layers: list[Tensor]) -> None:
        """Writes the head's KV for the step's tokens."""
        kernels, batch, slots, pool = step
        residual = self.fc(step, kernels.mtp_input(layers[0], hidden, self.input_norms, batch, slots, pool))
        kernels.attention_prologue(self.kv(step, residual, self.kv_norm), self.kv_only, batch, slots, pool)

    def draft(self, model: Decoder, step: ForwardContext, draft_pass: DraftPass) -> Tensor:
        """A draft is sampled with its row's own settings and noise, so it is accepted whenever the logits agree."""
        kernels, batch, slots, _ = step
        drafted, previous = (tensor[: draft_pass.rows] for tensor in self._carried_for(slots, model))
        fields = DraftFields(*kernels.begin_draft(batch, drafted, draft_pass.first)[:, : draft_pass.rows])
        one_each = Batch(
            decode_rows=draft_pass.rows,
            token=fields.token,
            position=fields.position,
            row=fields.row,
            slot=batch.slot[: draft_pass.rows],
            offset=fields.index,
            count=fields.count,
            start=fields.position,
            first_sample=fields.index,
        )
        if draft_pass.with_mrope:
            one_each = draft_pass.with_mrope(one_each)
        drafting = step._replace(batch=one_each)
        hidden = self.forward(model.embed(drafting), None if draft_pass.first else previous, drafting)
        kernels.sample_draft(draft_pass.logits(hidden), fields.logits_indices, batch, slots, draft_pass.token_count)
        previous.copy_(hidden)
        return model.tp_group.broadcast(batch.token)

    def _carried_for(self, slots: Slots, model: Decoder) -> tuple[Tensor, Tensor]:
        """Returns the buffers of `_carried`. A pass runs eagerly before its capture, so no graph allocates them."""
        rows = len(slots.length)
        if rows not in self._carried:
            hidden = slots.length.new_zeros((rows, model.config.hidden_size), dtype=model.dtype)
            self._carried[rows] = torch.zeros_like(slots.length), hidden
        return self._carried[rows]

    def forward(self, embedded: Tensor, previous: Tensor | None, step: ForwardContext) -> Tensor:
        """Runs one token for each row. `previous` is this head's last result. A first draft reads the pool instead."""
        kernels, batch, slots, pool = step
        if previous is None:
            pair = kernels.mtp_input(embedded, None, self.input_norms, batch, slots, pool)
        else:
            pair = kernels.norm_pair(embedded, previous, self.input_norms)
        residual = self.fc(step, pair)
        for block in self.blocks:
            block(residual, step)
        return kernels.norm(residual, self.norm)


def load_mtp(builder: Builder) -> MtpDrafter:
    config, layer = builder.config, "mtp.layers.0"
    spec, mlp = config.mtp_blocks
    assert isinstance(spec, AttentionSpec)
    queries = builder.inputs(f"{layer}.self_attn", spec, spec.qkv_bias, ["q_proj"])
    kv = builder.inputs(f"{layer}.self_attn", spec, spec.qkv_bias, ["k_proj", "v_proj"])
    block = builder.attention(layer, spec, config.attention_layers, Linear(queries.parts + kv.parts))
    attention = replace(block.attention, first_position=1)
    return MtpDrafter(
        input_norms=(builder.norm("mtp.pre_fc_norm_embedding"), builder.norm("mtp.pre_fc_norm_hidden")),
        fc=builder.linear({"mtp.fc": config.hidden_size}, 2 * config.hidden_size),
        blocks=[replace(block, attention=attention), builder.block(layer, mlp, 0)],
        norm=builder.norm("mtp.norm"),
        attention=attention,
        kv_only=replace(block.attention, heads=0),
        kv_norm=block.norm,
        kv=kv,
    )
