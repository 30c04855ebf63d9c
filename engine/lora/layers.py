"""The layers that add LoRA updates to the base model's, with each token's own A and B."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pagemill.engine.models.layers import ExpertsBlock, ForwardContext, Linear
from pagemill.engine.transfer import unthreaded
from pagemill.kernels.weights import Lora, Norm


@dataclass(frozen=True)
class AdaptedLinear(Linear):
    """y = W x + B A x. The GEMM can fuse neither the norm nor the later SwiGLU."""

    lora: Lora

    def fuses(self, role: str) -> str:
        return super().fuses("add" if role == "add" else "plain")

    def __call__(
        self,
        step: ForwardContext,
        x: Tensor,
        norm: Norm | None = None,
        swiglu: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert step.batch.adapter is not None
        x = x if norm is None else step.kernels.norm(x, norm)
        return step.kernels.lora(x, super().__call__(step, x, add_to=add_to), self.lora, step.batch.adapter, swiglu)


@dataclass(frozen=True)
class AdaptedExperts(ExpertsBlock):
    """Runs a second copy of the shared expert as a dense MLP, which can be adapted, for the tokens that need it.

    Each token gives one of the two copies a weight of zero. So a token without such an adapter gets bitwise the same
    result as in a step without any.
    """

    gate_up: AdaptedLinear
    down: AdaptedLinear
    gate: Lora | None

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        return [(self.gate_up, "swiglu"), (self.down, "add")]

    def add(self, residual: Tensor, step: ForwardContext, add_to: Tensor) -> Tensor:
        kernels, slots = step.kernels, step.batch.extra_adapter
        if slots is None:
            return super().add(residual, step, add_to)
        normed, ids, weights = kernels.route(residual, self.router, step.batch.row)
        activated, weight = self.gate_up(step, normed, swiglu=True), weights[:, -1:]
        with unthreaded(residual.device):
            if self.gate:
                # The router has applied the gate's sigmoid already, so that is undone to add the update.
                update = kernels.lora(normed, normed.new_zeros((len(normed), 1)), self.gate, slots, False)
                # This uses float64, because a CPU's float32 sigmoid rounds by the token's place in the batch.
                weight = weight.double().logit_().add_(update).sigmoid_().float()
            adapted = slots[:, None] >= 0
            # The down projection is linear, so its input can take the weight, and its GEMM can add the residual.
            activated.mul_(weight * adapted)
            weights[:, -1:].masked_fill_(adapted, 0)
        return self.down(step, activated, add_to=kernels.experts(normed, ids, weights, self.stacks, add_to))


class AdaptedVocabulary:
    """Adds the updates of the embedding and the output head. It implements `models.decoder.ExtraLora`."""

    def __init__(self, embedding: Lora | None, head: Lora | None) -> None:
        self._head, self._lookup = head, None
        if embedding:
            # A x is one column of A, which is looked up. The LoRA kernel gets an identity matrix in A's place.
            slots, rank, _ = embedding.a.shape
            identity = torch.eye(rank, dtype=embedding.a.dtype, device=embedding.a.device).repeat(slots, 1, 1)
            self._lookup = embedding.a.transpose(1, 2), replace(embedding, a=identity)

    def add_to_embeddings(self, step: ForwardContext, embedded: Tensor) -> None:
        if self._lookup and (slots := step.batch.extra_adapter) is not None:
            columns, lora = self._lookup
            with unthreaded(embedded.device):
                # The entries past an adapter's rank are uninitialised. They are multiplied by zero, so must be finite.
                shrunk = columns[slots, step.batch.token].to(embedded.dtype).nan_to_num().contiguous()
            step.kernels.lora(shrunk, embedded, lora, slots, False)

    def add_to_logits(self, step: ForwardContext, tokens: Tensor | slice, hidden: Tensor, logits: Tensor) -> None:
        if self._head and (slots := step.batch.extra_adapter) is not None:
            # A slice is copied, because Triton compiles a kernel again for a pointer that is not aligned.
            step.kernels.lora(hidden, logits, self._head, slots[tokens].clone(), False)
