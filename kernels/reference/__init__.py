"""The `torch` set: each kernel written plainly."""

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats
from pagemill.kernels.reference import attention, deltanet, dense, drafts, sampling, step
from pagemill.kernels.weights import Attention, DeltaNet, Matrix, Norm

# These wait for the device to read the batch, so no graph can hold them.
READ_ON_THE_HOST = {"attention_prologue", "attention", "deltanet", "mtp_input", "sample", "end_step", "copy_blocks"}


class ReferenceKernels:
    name = "torch"

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def shuns_graphs(self, start: int, count: int) -> bool:
        return False

    def pack(self, matrix: Matrix) -> Matrix:
        return matrix

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return matrix.dense(tokens.long()).to(dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return dense.rms_norm(x, norm).to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        y = dense.product(x if norm is None else self.norm(x, norm), matrix)
        if swiglu:
            return dense.swiglu(y)
        return y if add_to is None else add_to.add_(y)

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool) -> Tensor:
        return attention.prologue(qkv, layer, batch, seats, pool)

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool
    ) -> Tensor:
        return attention.attend(queries, qkv, layer, batch, seats, pool)

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, seats: Seats, pool: Pool) -> Tensor:
        return deltanet.deltanet(mixed, layer, batch, seats, pool)

    def mtp_input(
        self, embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, seats: Seats, pool: Pool
    ) -> Tensor:
        return self.norm_pair(embedded, step.hidden_before(embedded, hidden, batch, seats, pool), norms)

    def begin_step(self, batch: Batch, seats: Seats) -> None:
        step.begin(batch, seats)

    def sample(self, logits: Tensor, picks: Tensor, batch: Batch, seats: Seats, token_count: int) -> Tensor:
        return sampling.sample(logits, picks, batch, seats, token_count)

    def begin_drafts(self, batch: Batch, rows: int, depth: int) -> Tensor:
        return drafts.begin(batch, rows, depth)

    def norm_pair(self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        return torch.cat((self.norm(left, norms[0]), self.norm(right, norms[1])), -1)

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        tokens = drafts.likeliest(logits)
        weights = self.embed(tokens.flatten().int(), head, x.dtype).unflatten(0, tokens.shape)
        logits.scatter_(1, tokens, (weights @ x[:, :, None])[:, :, 0])

    def sample_draft(self, logits: Tensor, picks: Tensor, batch: Batch, seats: Seats, token_count: int) -> Tensor:
        return drafts.keep(self.sample(logits, picks, batch, seats, token_count), picks, batch)

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, seats: Seats, pool: Pool) -> None:
        step.end(sampled, hidden, batch, seats, pool)

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        for source, destination in pairs.tolist():
            pool.data[destination].copy_(pool.data[source])
