"""The `torch` backend, which gives each operation's contract and a plain implementation. The others inherit from it.

Activations are contiguous, and have the dtype that `activations` returns. Sums accumulate in float32, except that
cuBLAS may reduce the parts of a split-K GEMM in 16 bits, as it does for any torch program.
"""

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.reference import attention, block_drafts, deltanet, dense, drafts, experts, lora, sampling, step
from pagemill.kernels.weights import Attention, Convolution, DeltaNet, Experts, Lora, Matrix, Norm, Router, Selector

# The reference versions of these operations read the batch on the host, so a CUDA graph cannot capture them.
READ_ON_THE_HOST = {"attention_prologue", "attention", "deltanet", "experts", "mtp_input"}
READ_ON_THE_HOST |= {"sample", "end_step", "copy_blocks"}


class ReferenceKernels:
    """Add a new operation here first. Every backend then inherits it, until it overrides it with a faster one."""

    name = "torch"
    # Warm-up compiles every kernel variant by running steps of these token counts, and a prefill chunk for which
    # `needs_eager` is true.
    row_counts: tuple[int, ...] = ()
    # Warm-up also runs these token counts for a mixture of experts.
    expert_row_counts: tuple[int, ...] = ()

    @property
    def graph_safe(self) -> bool:
        """Returns whether a CUDA graph can capture a step.

        That requires that no operation reads the batch on the host.
        """
        in_use = {getattr(getattr(self, name), "__func__", None) for name in READ_ON_THE_HOST}
        return in_use.isdisjoint(getattr(ReferenceKernels, name) for name in READ_ON_THE_HOST)

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype of activations and logits when the weights and the pool are in `dtype`."""
        return dtype

    def needs_eager(self, start: int, count: int) -> bool:
        """Returns whether this prefill row should run outside a CUDA graph.

        It should if it is faster with launches that depend on its length, which no graph can replay.
        """
        return False

    def pack(self, matrix: Matrix) -> Matrix:
        """Prepares a loaded matrix for `linear` and `embed`. It may reorder tensors in place, keeping shapes."""
        return matrix

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """Looks up the tokens' embeddings: int32 [tokens] -> [tokens, columns]."""
        return matrix.dense(tokens.long()).to(dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Applies an RMS norm to each token of `x`, which is [tokens, hidden_size]."""
        return dense.rms_norm(x, norm).to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """A GEMM, [tokens, columns] -> [tokens, rows], with the neighbouring operations that a backend may fuse into
        it.

        `norm` is applied to `x` first. With `swiglu`, the result is silu(first half) * second half. With `add_to`, the
        result is added to that tensor in place, which is returned. `add_to` is never combined with the other two.
        """
        y = dense.gemm(x if norm is None else self.norm(x, norm), matrix)
        if swiglu:
            return dense.swiglu(y)
        return y if add_to is None else add_to.add_(y)

    def lora(self, x: Tensor, y: Tensor, layer: Lora, slots: Tensor, swiglu: bool) -> Tensor:
        """Adds each token's LoRA update of `x` to `y` [tokens, rows] in place. Returns `y`, or its SwiGLU.

        `slots` is `Batch.adapter`. The output of a token without an adapter stays bitwise unchanged.
        """
        y.copy_(y + lora.update(x, layer, slots))
        return dense.swiglu(y) if swiglu else y

    def route(self, x: Tensor, router: Router, token_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the normalised `x`, int32 expert ids [tokens, top_k + 1], and their float32 weights.

        The first `top_k` experts have the largest float32 logits, with ties going to the lower id, and are weighted by
        the softmax of those logits. The last is the shared expert, weighted by the sigmoid of its logit. A token's ids
        are distinct and in range for any input, but are all -1 for padding (`token_rows` is `Batch.row`).
        """
        x = self.norm(x, router.norm)
        return x, *experts.choose(dense.gemm(x.float(), router.matrix), router.top_k, token_rows)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor) -> Tensor:
        """Adds the weighted sum of each token's experts to `add_to` in place, and returns it. The inputs are from
        `route`.

        Only the experts in `ids` are read, so padding reads none. Together the stacks cover every column of `ids`.
        """
        return add_to.add_(experts.mix(x, ids, weights, stacks))

    def copy_experts(self, ids: Tensor, source: Tensor, target: Tensor) -> None:
        """Copies each row of `source` that `ids` names to `target`, and maybe others. Both are uint8 [experts, n]."""
        target.copy_(source)

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        """Normalises queries and keys, applies RoPE to them, and writes keys and values to the pool.

        [tokens, queries (with their gates) | keys | values] -> queries [tokens, heads, head_dim]
        """
        return attention.prologue(qkv, layer, batch, slots, pool)

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        """Attention for decode and prefill rows, with its gates from `qkv` -> [tokens, heads * head_dim]"""
        return attention.attend(queries, qkv, layer, batch, slots, pool)

    def full_attention(self, qkv: Tensor, queries: slice) -> Tensor:
        """Non-causal attention of a slice of queries, for the vision tower. `qkv` has the weights' dtype.

        [3, heads, length, head_dim] -> [queries, heads * head_dim]
        """
        return attention.attend_to_all(qkv, queries)

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        """Runs the convolution, gates, recurrence and gated norm for decode and prefill rows, updating the state in
        place.

        [tokens, queries | keys | values | z | a | b] -> [tokens, value_heads * dim]

        The update buffer is empty before and after a prefill row. A decode row first applies the buffer's
        `slots.num_updates` entries. If its tokens make at most `max_updates` with those, it appends them and does not
        write the matrix. Otherwise it writes back the matrix as it is after the row's first token, and restarts the
        buffer with the drafts. Both ways give bitwise the same result.

        A float16 matrix is rounded when it is written. To make results independent of when that happens, a
        deterministic backend also rounds it after every decode token, and after every prefill chunk, whose size divides
        a block.
        """
        return deltanet.deltanet(mixed, layer, batch, slots, pool)

    def mtp_input(
        self, embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        """Concatenates each token's normalised embedding with the previous token's normalised hidden state.

        A row's first token takes the hidden state from the pool, or zeros at position 0. `hidden` is [tokens,
        hidden_size], and may be None if no row has a second token. The result is [tokens, 2 * hidden_size].
        """
        return self.norm_pair(embedded, step.hidden_before(embedded, hidden, batch, slots, pool), norms)

    def begin_step(self, batch: Batch, slots: Slots) -> None:
        """Replaces each FROM_SLOT in the batch with the slot's length or token, and writes every token's position."""
        step.begin(batch, slots)

    def sample(self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int) -> Tensor:
        """Samples int32 token ids [samples], each below `token_count` or INVALID. `logits` is not modified.

        `logits` is [samples, vocabulary].
        `logits_indices` (int32 [samples]) gives the batch index of the token that each row of logits follows. An index
        of -1 is padding, and samples 0.
        """
        return sampling.sample(logits, logits_indices, batch, slots, token_count)

    def begin_draft(self, batch: Batch, drafted: Tensor, first: bool) -> Tensor:
        """Returns the `DraftFields` of each row's next draft, as int32 [6, rows padded to a multiple of 4].

        `drafted` is int32 [rows], for the batch's first rows. It is set to the number of drafts before this one: 0 if
        this is the `first`, and otherwise one more than it held. A row that has all its drafts is padding.
        """
        return drafts.begin(batch, drafted, first)

    def norm_pair(self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        """Normalises two [tokens, hidden_size] tensors and concatenates them: `mtp_input` for later drafts."""
        return torch.cat((self.norm(left, norms[0]), self.norm(right, norms[1])), -1)

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        """Recomputes the largest `logits` with `head`, in place. They came from a quantised copy of `head`.

        Tokens are grouped by id modulo RESCORED, and the first largest logit of each group is recomputed.
        """
        tokens = drafts.likeliest(logits)
        weights = self.embed(tokens.flatten().int(), head, x.dtype).unflatten(0, tokens.shape)
        logits.scatter_(1, tokens, (weights @ x[:, :, None])[:, :, 0])

    def sample_draft(
        self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int
    ) -> Tensor:
        """Samples as `sample` does, with 0 for INVALID, and writes each draft to `batch.token[logits_index + 1]`.

        The batch's last token must be padding, since it may be overwritten with 0.
        """
        return drafts.keep(self.sample(logits, logits_indices, batch, slots, token_count), logits_indices, batch)

    def begin_block(self, batch: Batch, tokens: int, mask_token: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a block drafter's `token`, `row` and `logits_indices` for the batch's first `tokens` tokens.

        A decode row keeps its first token, and has a mask token for each draft. Every other token becomes padding.
        A mask's logits index is that of the token before it, and every other index is -1.
        """
        return block_drafts.begin(batch, tokens, mask_token)

    def convolve(
        self, x: Tensor, offsets: Tensor, layer: Convolution, token_rows: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        """Convolves each row's tokens, with zeros before them. `token_rows` is `Batch.row`. `add_to` is as in `linear`.

        [tokens, hidden_size], [tokens, 2 * taps * groups] -> [tokens, hidden_size]
        """
        y = block_drafts.convolve(x, offsets, layer, token_rows)
        return y.to(x.dtype) if add_to is None else add_to.copy_(add_to + y)

    def top_logits(self, logits: Tensor, top_k: int, token_count: int) -> tuple[Tensor, Tensor]:
        """Returns the largest logits of ids below `token_count` and their int64 ids: [tokens, top_k], unsorted."""
        return logits[:, :token_count].topk(min(top_k, token_count), sorted=False)

    def select_drafts(
        self, logits: Tensor, candidates: Tensor, projected: Tensor, selector: Selector, batch: Batch, depth: int
    ) -> None:
        """Writes each decode row's drafts, of which it has at most `depth`, to `batch.token`, from left to right.

        A token's `logits` and `candidates` come from `top_logits`, and `projected` is [tokens, rank]. The best
        candidate has the largest `logit + sum(predecessor[token before] * projected * successor[candidate])`.
        The batch's last token must be padding, since it may be overwritten with 0.
        """
        block_drafts.select(logits, candidates, projected, selector, batch, depth)

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool) -> None:
        """Accepts the drafts that equal their samples, marks later samples REJECTED, and updates the slots' tables.

        If the layout has room for it, each row's last accepted `hidden` state is also saved in the pool.
        """
        step.end(sampled, hidden, batch, slots, pool)

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        """Copies blocks bitwise, in any order. `pairs` is int32 [copies, 2 (source, destination)]."""
        for source, destination in pairs.tolist():
            pool.data[destination].copy_(pool.data[source])
