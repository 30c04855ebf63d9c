"""The kernel set for GPUs. On CPU tensors it runs in Triton's interpreter, which is only for debugging."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import (
    attention,
    block_drafts,
    deltanet,
    drafts,
    experts,
    linear,
    long_context,
    lora,
    prologue,
    routing,
    rowwise,
    sampling,
    staging,
    step,
)
from pagemill.kernels.triton.token_ranges import LEAST_EXPERT_TOKENS, LEAST_TOKENS, UNGROUPED_TOKENS
from pagemill.kernels.triton.tuning import Tuning, for_device
from pagemill.kernels.weights import Attention, Convolution, DeltaNet, Experts, Lora, Matrix, Norm, Router, Selector


class TritonKernels(ReferenceKernels):
    name = "triton"
    row_counts, expert_row_counts = LEAST_TOKENS, LEAST_EXPERT_TOKENS

    def __init__(self, device: torch.device, deterministic: bool = False, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or for_device(device, deterministic)

    def with_tuning(self, tuning: Tuning) -> Self:
        other = copy(self)
        other.tuning = tuning
        return other

    def needs_eager(self, start: int, count: int) -> bool:
        return long_context.cudnn_keys(start, count, self.tuning) > 0

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return rowwise.embed(tokens, matrix, dtype, self.tuning.for_call("embed", tokens.shape[0]))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.norm(x, norm, self.tuning.for_call("norm", x.shape[0]))

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        return linear.linear(x, matrix, norm, swiglu, add_to, self.tuning.for_call("linear", x.shape[0]))

    def route(self, x: Tensor, router: Router, token_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return routing.route(x, router, token_rows, self.tuning.for_call("route", x.shape[0]))

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor) -> Tensor:
        # A few tokens read each expert once, in place. More may read it once for each tile, so it is copied first.
        if stacks[0].staging and x.shape[0] > UNGROUPED_TOKENS:
            routed, staged = stacks[0], stacks[0].staging[0]
            for pair in zip(routed.tensors, staged.tensors):
                self.copy_experts(ids, *(each.view(torch.uint8).view(routed.count, -1) for each in pair))
            stacks = (staged, *stacks[1:])
        return experts.experts(x, ids, weights, stacks, add_to, self.tuning.for_call("experts", x.shape[0]))

    def copy_experts(self, ids: Tensor, source: Tensor, target: Tensor) -> None:
        staging.copy_experts(ids, source, target, self.tuning.for_call("copy_experts", ids.shape[0]))

    def lora(self, x: Tensor, y: Tensor, layer: Lora, slots: Tensor, swiglu: bool) -> Tensor:
        tuning = self.tuning.for_call("lora", x.shape[0])
        lora.add_update(x, y, layer, slots, tuning)
        return rowwise.swiglu(y, tuning) if swiglu else y

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        tuning = self.tuning.for_call("attention_prologue", batch.tokens)
        return prologue.attention_prologue(qkv, layer, batch, slots, pool, tuning)

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        tuning = self.tuning.for_call("attention", batch.tokens)
        return attention.attention(queries, qkv, layer, batch, slots, pool, tuning)

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        return deltanet.deltanet(mixed, layer, batch, slots, pool, self.tuning.for_call("deltanet", batch.tokens))

    def mtp_input(
        self, embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        tuning = self.tuning.for_call("mtp_input", batch.tokens)
        return step.mtp_input(embedded, hidden, norms, batch, slots, pool, tuning)

    def begin_step(self, batch: Batch, slots: Slots) -> None:
        step.begin_step(batch, slots, self.tuning.for_call("begin_step", batch.tokens))

    def sample(self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int) -> Tensor:
        tuning = self.tuning.for_call("sample", logits.shape[0])
        return sampling.sample(logits, logits_indices, batch, slots, token_count, tuning)

    def begin_draft(self, batch: Batch, drafted: Tensor, first: bool) -> Tensor:
        return drafts.begin_draft(batch, drafted, first, self.tuning.for_call("begin_draft", len(drafted)))

    def norm_pair(self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        return drafts.norm_pair(left, right, norms, self.tuning.for_call("norm_pair", left.shape[0]))

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        drafts.rescore(logits, x, head, self.tuning.for_call("rescore", x.shape[0]))

    def sample_draft(
        self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int
    ) -> Tensor:
        tuning = self.tuning.for_call("sample_draft", logits.shape[0])
        return sampling.sample(logits, logits_indices, batch, slots, token_count, tuning, drafting=True)

    def begin_block(self, batch: Batch, tokens: int, mask_token: int) -> tuple[Tensor, Tensor, Tensor]:
        return block_drafts.begin_block(batch, tokens, mask_token, self.tuning.for_call("begin_block", tokens))

    def convolve(
        self, x: Tensor, offsets: Tensor, layer: Convolution, token_rows: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        tuning = self.tuning.for_call("convolve", x.shape[0])
        return block_drafts.convolve(x, offsets, layer, token_rows, add_to, tuning)

    def select_drafts(
        self, logits: Tensor, candidates: Tensor, projected: Tensor, selector: Selector, batch: Batch, depth: int
    ) -> None:
        tuning = self.tuning.for_call("select_drafts", logits.shape[0])
        block_drafts.select_drafts(logits, candidates, projected, selector, batch, tuning)

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool) -> None:
        step.end_step(sampled, hidden, batch, slots, pool, self.tuning.for_call("end_step", batch.tokens))

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        step.copy_blocks(pairs, pool, self.tuning)
