"""The one interface of the three kernel sets. `reference/` is the definition of each function's arithmetic.

Activations are contiguous, and all of the dtype that `activations` names. Sums are taken in float32, except that cuBLAS
may join the parts of a split sum in 16 bits, as it does for any torch program.
"""

from typing import Protocol

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats
from pagemill.kernels.weights import Attention, DeltaNet, Matrix, Norm


class Kernels(Protocol):
    name: str

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of activations and logits, for weights and a pool of `dtype`."""

    def shuns_graphs(self, start: int, count: int) -> bool:
        """Whether this prefill row is faster with launches that depend on its length, which no graph can replay."""

    def pack(self, matrix: Matrix) -> Matrix:
        """Ready a loaded matrix for `linear` and `embed`. May reorder its tensors in place, but keeps their shapes."""

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """int32 [tokens] -> [tokens, columns]"""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """[tokens, width] -> [tokens, width]"""

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """[tokens, columns] -> [tokens, rows], with what comes before and after a product, so that a set may fuse them.

        `norm` is applied to `x` first. With `swiglu`, the result is silu(first half) * second half. With `add_to`,
        which never comes with the other two, the result is added to that tensor in place, and it is returned.
        """

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool) -> Tensor:
        """Norm and rotate queries and keys, and write keys and values to the pool.

        [tokens, queries (with their gates) | keys | values] -> queries [tokens, heads, head_dim]
        """

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool
    ) -> Tensor:
        """Causal attention over the pool, for rows of both kinds, gated from `qkv` -> [tokens, heads * head_dim]"""

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, seats: Seats, pool: Pool) -> Tensor:
        """Convolution, gates, recurrence and gated norm for rows of both kinds, with the state updated in place.

        [tokens, queries | keys | values | z | a | b] -> [tokens, value_heads * dim]

        A prefill row finds an empty log and leaves one. A decode row first applies `seats.logged` entries. If its
        tokens fit behind those, it appends them and leaves the matrix alone. If not, it writes back the matrix as it is
        after the row's first token, and starts the log again with the drafts. Both ways give the same bits.

        A float16 matrix is rounded when it is written. So that its bits do not depend on when that is, a deterministic
        set also rounds it after every generated token, and after every chunk of a prompt, whose size divides a block.
        """

    def mtp_input(
        self, embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, seats: Seats, pool: Pool
    ) -> Tensor:
        """Each token's normed embedding, beside the normed hidden state of the token before -> [tokens, 2 * width]

        A row's first token takes the hidden state from the pool, or zeros at position 0. `hidden` is [tokens, width],
        and may be None when no row has a second token.
        """

    def begin_step(self, batch: Batch, seats: Seats) -> None:
        """Replace each FROM_SEAT in the batch by the seat's length or token, and write every token's position."""

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, seats: Seats, token_count: int) -> Tensor:
        """[samples, vocabulary] -> int32 [samples], each below `token_count`, or INVALID. Leaves `logits` as they are.

        `picks` (int32 [samples]) names the batch's token that each row of logits follows; -1 is padding, and gives 0.
        """

    def begin_drafts(self, batch: Batch, rows: int, depth: int) -> Tensor:
        """What the MTP head needs for each draft of the first `rows` rows -> int32 [depth, 6, rows rounded up to 4]

        The six are `DraftFields`. A row that takes no draft at a depth is padding there.
        """

    def norm_pair(self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        """Two [tokens, width], each normed, side by side: `mtp_input` for a draft that follows a draft."""

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        """Correct the likeliest of `logits`, which came from a coarser copy of `head`, in place.

        Among the tokens whose ids are equal modulo RESCORED, the first with the greatest logit gets `head`'s.
        """

    def sample_draft(self, logits: Tensor, picks: Tensor, batch: Batch, seats: Seats, token_count: int) -> Tensor:
        """As `sample`, with 0 for INVALID. Each sample also becomes the batch's token after its pick.

        The batch's last token has to be a spare one, and may be overwritten with 0.
        """

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, seats: Seats, pool: Pool) -> None:
        """Accept the drafts that equal their samples, mark later samples REJECTED, and bring the seats up to date.

        Also keeps each row's last accepted `hidden` state in the pool, if the layout has room for one.
        """

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        """int32 [copies, 2 (source, destination)], copied bit for bit and in any order."""
