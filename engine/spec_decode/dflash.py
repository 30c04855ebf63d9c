"""DFlash and DFlash 2, which draft a whole block of tokens in one pass.

The drafter never runs on the context. For each token that the target model has processed, it takes the target's hidden
states after a few layers, computes c = norm(fc(those states)), and projects c to the keys and values of all its layers.

A block is a row's first token followed by a mask token for each draft, and each mask predicts the token at its own
position. The block's own keys and values go to the pool too, where the same step's `observe` then overwrites them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.drafter_spec import DrafterSpec
from pagemill.engine.models.layers import AttentionBlock, Block, ForwardContext, Linear, MlpBlock
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.spec_decode.draft_pass import DraftPass
from pagemill.kernels.batch import Batch
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.weights import Attention, Convolution, Norm, Selector

# Logits exist for at most this many tokens at a time.
LOGIT_TOKENS = 512


@dataclass(frozen=True)
class Convolutions:
    """DFlash 2's dynamic convolutions over a row's tokens, before and after one attention or MLP block.

    With u = norm(x), the block becomes x += after(block(before(u))). Each token adds project(u) to their weights.
    """

    project: Linear
    before: Convolution
    after: Convolution

    def around(self, block: Block, residual: Tensor, step: ForwardContext, group: TpGroup) -> None:
        """Runs `block` between the two convolutions, and adds the result to `residual`."""
        assert isinstance(block, AttentionBlock | MlpBlock)
        kernels, batch, slots, pool = step
        normed = kernels.norm(residual, block.norm)
        offsets = self.project(step, normed)
        x = kernels.convolve(normed, offsets, self.before, batch.row)
        if isinstance(block, MlpBlock):
            y = block.down(step, block.gate_up(step, x, swiglu=True))
        else:
            qkv = block.qkv(step, x)
            queries = kernels.attention_prologue(qkv, block.attention, batch, slots, pool)
            y = block.out(step, kernels.attention(queries, qkv, block.attention, batch, slots, pool))
        kernels.convolve(group.all_reduce(y), offsets, self.after, batch.row, add_to=residual)


@dataclass(frozen=True)
class DFlashDrafter:
    spec: DrafterSpec
    fc: Linear
    context_norm: Norm
    context_kv: Linear  # This stacks every layer's projections to keys and values.
    layers: list[Block]  # Each layer is an attention block and then an MLP.
    norm: Norm
    # Only DFlash 2 has these. There are convolutions around each entry of `layers`.
    convolutions: list[Convolutions]
    selector: tuple[Linear, Selector] | None
    whole_block = True

    @property
    def target_layers(self) -> tuple[int, ...]:
        return tuple(layer + 1 for layer in self.spec.target_layer_ids)

    @property
    def blocks(self) -> list[Block]:
        """This is empty, because the layers never see a prompt. `gemms` lists their projections, with fewer tokens."""
        return []

    def gemms(self, limits: Capacity) -> list[tuple[Linear, str, int]]:
        tokens = min(limits.slots * (1 + limits.max_drafts), limits.max_step_tokens)
        gemms = [(self.fc, "plain", limits.max_step_tokens), (self.context_kv, "norm", limits.max_step_tokens)]
        for block in self.layers:
            for linear, role in block.projections:
                gemms.append((linear, "plain" if self.convolutions and role != "swiglu" else role, tokens))
        gemms += [(each.project, "plain", tokens) for each in self.convolutions]
        if self.selector:
            gemms.append((self.selector[0], "plain", tokens))
        return gemms

    def with_group(self, group: TpGroup) -> "DFlashDrafter":
        """DFlash 2 convolves a block's result before it adds it, so `Convolutions.around` does the all-reduce."""
        return self if self.convolutions else replace(self, layers=[group.all_reduced(each) for each in self.layers])

    def attention(self, index: int, layout: Layout) -> Attention:
        """Returns one layer's attention, with the place that its KV has in the target's layout."""
        block, sliding = self.layers[2 * index], self.spec.sliding
        assert isinstance(block, AttentionBlock)
        index_in_kind = sliding[:index].count(sliding[index])
        if sliding[index]:
            return replace(block.attention, layer=0, ring=layout.draft_ring(index_in_kind))
        return replace(block.attention, layer=layout.draft_page(index_in_kind))

    def observe(self, step: ForwardContext, hidden: Tensor, layers: list[Tensor]) -> None:
        """Writes the context's KV for the step's tokens. The drafter has one position for each, even in an image."""
        kernels, batch, slots, pool = step
        stacked = self.context_kv(step, self.fc(step, torch.cat(layers, -1)), self.context_norm)
        by_layer = stacked.unflatten(1, (len(self.spec.sliding), -1)).transpose(0, 1).contiguous()
        batch = replace(batch, angles=None)
        for index, kv in enumerate(by_layer):
            kv_only = replace(self.attention(index, pool.layout), heads=0)
            kernels.attention_prologue(kv, kv_only, batch, slots, pool.for_drafter)

    def draft(self, model: Decoder, step: ForwardContext, draft_pass: DraftPass) -> Tensor:
        """DFlash samples its drafts as the MTP head does. DFlash 2's selector is greedy at any temperature."""
        kernels, batch, slots, pool = step
        hidden, logits_indices = self.forward(model, step, draft_pass.tokens)
        pieces = hidden.split(LOGIT_TOKENS)
        if self.selector:
            project, selector = self.selector
            tops = [kernels.top_logits(draft_pass.logits(x), selector.top_k, draft_pass.token_count) for x in pieces]
            logits, candidates = tops[0] if len(tops) == 1 else map(torch.cat, zip(*tops))
            kernels.select_drafts(logits, candidates, project(step, hidden), selector, batch, pool.layout.max_drafts)
        else:
            # In a decode row, the penalties count the drafts before each sample. Here those are still being written, so
            # the sampler gets the rows as prefill rows.
            as_prefill = replace(batch, decode_rows=0)
            for x, indices in zip(pieces, logits_indices.split(LOGIT_TOKENS)):
                kernels.sample_draft(draft_pass.logits(x), indices, as_prefill, slots, draft_pass.token_count)
        return model.tp_group.broadcast(batch.token)

    def forward(self, model: Decoder, step: ForwardContext, tokens: int) -> tuple[Tensor, Tensor]:
        """Returns the final hidden states and the logits indices of the blocks in the first `tokens` tokens."""
        kernels, batch, slots, pool = step
        token, row, logits_indices = kernels.begin_block(batch, tokens, self.spec.mask_token)
        row_fields = batch.slot, batch.offset, batch.count, batch.start, batch.first_sample
        slot, offset, count, start, first_sample = (field[: batch.decode_rows] for field in row_fields)
        blocks = Batch(batch.decode_rows, token, batch.position[:tokens], row, slot, offset, count, start, first_sample)
        drafting = ForwardContext(kernels, blocks, slots, pool.for_drafter)
        residual = model.embed(drafting)
        for index, block in enumerate(self.layers):
            if isinstance(block, AttentionBlock):
                block = replace(block, attention=self.attention(index // 2, pool.layout))
            if self.convolutions:
                self.convolutions[index].around(block, residual, drafting, model.tp_group)
            else:
                block(residual, drafting)
        return kernels.norm(residual, self.norm), logits_indices
