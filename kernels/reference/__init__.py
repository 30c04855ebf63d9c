"""The `torch` set: each operation's contract, and its arithmetic written plainly. The other sets inherit from it.

Activations are contiguous, and all of the dtype that `activations` names. Sums are taken in float32, except that cuBLAS
may join the parts of a split sum in 16 bits, as it does for any torch program.
"""

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.reference import attention, deltanet, dense, drafts, experts, lora, sampling, step
from pagemill.kernels.weights import Attention, DeltaNet, Experts, Lora, Matrix, Norm, Router

# These wait for the device to read the batch, so no graph can hold them.
READ_ON_THE_HOST = {
    "attention_prologue",
    "attention",
    "deltanet",
    "experts",
    "mtp_input",
    "sample",
    "end_step",
    "copy_blocks",
}


class ReferenceKernels:
    """A new operation starts here. It then works in every set, until that set overrides it with a faster one."""

    name = "torch"
    # Token counts that warm-up must visit: with the chunks that `needs_eager`, they compile every kernel variant.
    row_counts: tuple[int, ...] = ()
    expert_row_counts: tuple[int, ...] = ()  # and these too, for a mixture of experts

    @property
    def graph_safe(self) -> bool:
        """Whether a CUDA graph can hold a step: no operation in use is a reference that reads the batch on the host."""
        in_use = {getattr(getattr(self, name), "__func__", None) for name in READ_ON_THE_HOST}
        return in_use.isdisjoint(getattr(ReferenceKernels, name) for name in READ_ON_THE_HOST)

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of activations and logits, for weights and a pool of `dtype`."""
        return dtype

    def needs_eager(self, start: int, count: int) -> bool:
        """Whether this prefill row is faster with launches that depend on its length, which no graph can replay."""
        return False

    def pack(self, matrix: Matrix) -> Matrix:
        """Ready a loaded matrix for `linear` and `embed`. May reorder its tensors in place, but keeps their shapes."""
        return matrix

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """int32 [tokens] -> [tokens, columns]"""
        return matrix.dense(tokens.long()).to(dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        return dense.rms_norm(x, norm).to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """[tokens, columns] -> [tokens, rows], with what comes before and after a product, so that a set may fuse them.

        `norm` is applied to `x` first. With `swiglu`, the result is silu(first half) * second half. With `add_to`,
        which never comes with the other two, the result is added to that tensor in place, and it is returned.
        """
        y = dense.gemm(x if norm is None else self.norm(x, norm), matrix)
        if swiglu:
            return dense.swiglu(y)
        return y if add_to is None else add_to.add_(y)

    def lora(self, x: Tensor, y: Tensor, layer: Lora, slots: Tensor, swiglu: bool) -> Tensor:
        """Add each token's adapter's update of `x` to `y` [tokens, rows] in place. Returns `y`, or its SwiGLU.

        `slots` is `Batch.adapter`. A token without one keeps its bits.
        """
        y.copy_(y + lora.update(x, layer, slots))
        return dense.swiglu(y) if swiglu else y

    def route(self, x: Tensor, router: Router, token_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, width] -> `x` normed, int32 ids of experts [tokens, top_k + 1], and their float32 weights

        First come the experts with the greatest float32 logits, the lower id first among equals, weighted by the
        softmax of those logits. The last is the shared expert, weighted by the sigmoid of its own. A token's ids are
        distinct and in range whatever it holds, but all -1 if it is padding (`token_rows` is `Batch.row`).
        """
        x = self.norm(x, router.norm)
        return x, *experts.choose(dense.gemm(x.float(), router.matrix), router.top_k, token_rows)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor) -> Tensor:
        """Add the weighted sum of each token's experts to `add_to` in place, and return that. `route` gives the rest.

        Only the experts that are named are read, so padding costs none. The stacks' slots cover all of a token's.
        """
        return add_to.add_(experts.mix(x, ids, weights, stacks))

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        """Norm and rotate queries and keys, and write keys and values to the pool.

        [tokens, queries (with their gates) | keys | values] -> queries [tokens, heads, head_dim]
        """
        return attention.prologue(qkv, layer, batch, slots, pool)

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        """Causal attention over the pool, for rows of both kinds, gated from `qkv` -> [tokens, heads * head_dim]"""
        return attention.attend(queries, qkv, layer, batch, slots, pool)

    def full_attention(self, qkv: Tensor, queries: slice) -> Tensor:
        """For the vision tower: those queries attend to every key. `qkv` has the weights' dtype.

        [3, heads, length, head_dim] -> [queries, heads * head_dim]
        """
        return attention.attend_to_all(qkv, queries)

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        """Convolution, gates, recurrence and gated norm for rows of both kinds, with the state updated in place.

        [tokens, queries | keys | values | z | a | b] -> [tokens, value_heads * dim]

        A prefill row finds an empty log and leaves one. A decode row first applies `slots.num_updates` entries. If its
        tokens fit behind those, it appends them and leaves the matrix alone. If not, it writes back the matrix as it is
        after the row's first token, and starts the log again with the drafts. Both ways give the same bits.

        A float16 matrix is rounded when it is written. So that its bits do not depend on when that is, a deterministic
        set also rounds it after every decode token, and after every prefill chunk, whose size divides a block.
        """
        return deltanet.deltanet(mixed, layer, batch, slots, pool)

    def mtp_input(
        self, embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        """Each token's normed embedding, beside the normed hidden state of the token before -> [tokens, 2 * width]

        A row's first token takes the hidden state from the pool, or zeros at position 0. `hidden` is [tokens, width],
        and may be None when no row has a second token.
        """
        return self.norm_pair(embedded, step.hidden_before(embedded, hidden, batch, slots, pool), norms)

    def begin_step(self, batch: Batch, slots: Slots) -> None:
        """Replace each FROM_SLOT in the batch by the seat's length or token, and write every token's position."""
        step.begin(batch, slots)

    def sample(self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int) -> Tensor:
        """[samples, vocabulary] -> int32 [samples], each below `token_count`, or INVALID. Leaves `logits` as they are.

        `logits_indices` (int32 [samples]) names the batch's token that each row of logits follows; -1 is padding, and gives 0.
        """
        return sampling.sample(logits, logits_indices, batch, slots, token_count)

    def begin_drafts(self, batch: Batch, rows: int, depth: int) -> Tensor:
        """What the MTP head needs for each draft of the first `rows` rows -> int32 [depth, 6, rows rounded up to 4]

        The six are `DraftFields`. A row that takes no draft at a depth is padding there.
        """
        return drafts.begin(batch, rows, depth)

    def norm_pair(self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        """Two [tokens, width], each normed, side by side: `mtp_input` for a draft that follows a draft."""
        return torch.cat((self.norm(left, norms[0]), self.norm(right, norms[1])), -1)

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        """Correct the likeliest of `logits`, which came from a coarser copy of `head`, in place.

        Among the tokens whose ids are equal modulo RESCORED, the first with the greatest logit gets `head`'s.
        """
        tokens = drafts.likeliest(logits)
        weights = self.embed(tokens.flatten().int(), head, x.dtype).unflatten(0, tokens.shape)
        logits.scatter_(1, tokens, (weights @ x[:, :, None])[:, :, 0])

    def sample_draft(
        self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int
    ) -> Tensor:
        """As `sample`, with 0 for INVALID. Each sample also becomes the batch's token after its pick.

        The batch's last token has to be a spare one, and may be overwritten with 0.
        """
        return drafts.keep(self.sample(logits, logits_indices, batch, slots, token_count), logits_indices, batch)

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool) -> None:
        """Accept the drafts that equal their samples, mark later samples REJECTED, and bring the seats up to date.

        Also keeps each row's last accepted `hidden` state in the pool, if the layout has room for one.
        """
        step.end(sampled, hidden, batch, slots, pool)

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        """int32 [copies, 2 (source, destination)], copied bit for bit and in any order."""
        for source, destination in pairs.tolist():
            pool.data[destination].copy_(pool.data[source])
