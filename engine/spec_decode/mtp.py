"""Qwen3.5's multi-token prediction (MTP) head. It drafts the next token from a token and the hidden state before it.

The KV for that pair is stored at the token's own position, so a block depends only on its prefix and can be shared.
Position 0 has no hidden state before it, and is masked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Block, ForwardContext, Linear
from pagemill.engine.models.spec import DRAFT_HEAD_BITS, AttentionSpec
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.weights import quantize
from pagemill.engine.weights.build import Builder
from pagemill.kernels.batch import Batch, DraftFields
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Attention, Matrix, MatrixFormat, Norm

# With more rows than this, the output head's GEMM is compute-bound, and its int4 copy is the slower of the two.
INT4_HEAD_ROWS = 64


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
    int4_head: Matrix | None  # This is a copy of the output head. It is None if the model's own is in int4.
    target_layers = (0,)

    def gemms(self, limits: Capacity) -> list[tuple[Linear, str, int]]:
        gemms = [(self.fc, "plain", limits.max_step_tokens), (self.kv, "norm", limits.max_step_tokens)]
        if self.int4_head:
            gemms.append((Linear([self.int4_head]), "plain", min(limits.slots, INT4_HEAD_ROWS)))
        return gemms

    def with_group(self, group: TpGroup) -> "MtpDrafter":
        return replace(self, blocks=[group.all_reduced(block) for block in self.blocks])

    def observe(self, step: ForwardContext, hidden: Tensor, layers: list[Tensor]) -> None:
        """Writes the head's KV for the step's tokens."""
        kernels, batch, slots, pool = step
        residual = self.fc(step, kernels.mtp_input(layers[0], hidden, self.input_norms, batch, slots, pool))
        kernels.attention_prologue(self.kv(step, residual, self.kv_norm), self.kv_only, batch, slots, pool)

    def passes(self, count: int) -> list[int]:
        return [count]

    def draft(
        self,
        model: Decoder,
        step: ForwardContext,
        rows: int,
        kind: int,
        token_count: int,
        with_mrope: Callable[[Batch], Batch] | None,
    ) -> Tensor:
        """Drafts tokens with the MTP head.

        A draft is sampled with its row's own settings and noise, so it is accepted whenever the logits agree.
        """
        kernels, batch, slots, _ = step
        head = self.int4_head if self.int4_head and rows <= INT4_HEAD_ROWS else model.head
        token = hidden = None
        for table in kernels.begin_drafts(batch, rows, kind):
            fields = DraftFields(*table[:, :rows])
            one_each = Batch(
                decode_rows=rows,
                token=fields.token if token is None else token,
                position=fields.position,
                row=fields.row,
                slot=batch.slot[:rows],
                offset=fields.index,
                count=fields.count,
                start=fields.position,
                first_sample=fields.index,
            )
            drafting = step._replace(batch=with_mrope(one_each) if with_mrope else one_each)
            hidden = self.forward(model.embed(drafting), hidden, drafting)
            logits = kernels.linear(hidden, head)
            if head is not model.head:  # Without rescoring, int4 would lose about one accepted draft in twelve.
                kernels.rescore(logits, hidden, model.head)
            logits = model.tp_group.all_gather(logits)
            sampled = kernels.sample_draft(logits, fields.logits_indices, batch, slots, token_count)
            token = model.tp_group.broadcast(sampled)
        return model.tp_group.broadcast(batch.token)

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
    config, layer, head = builder.config, "mtp.layers.0", builder.unpacked_head
    draft_format = MatrixFormat.integer(DRAFT_HEAD_BITS)
    int4_head = None if head.format is draft_format else builder.packed(quantize(head, draft_format))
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
        int4_head=int4_head,
    )
