"""The blocks that every model family is made of. Each adds its output to the residual in place."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.interface import Kernels
from pagemill.kernels.weights import Attention, DeltaNet, Experts, Matrix, Norm, Router


class ForwardContext(NamedTuple):
    """The kernels, the batch and the device memory that one forward pass uses."""

    kernels: Kernels
    batch: Batch
    slots: Slots
    pool: Pool


@dataclass(frozen=True)
class Linear:
    """Projections that share an input. They are one matrix, unless a checkpoint quantises only some of them."""

    parts: list[Matrix]

    def fuses(self, role: str) -> str:
        """Returns what is fused into each of this projection's GEMMs, if its block asks for `role`."""
        return role if len(self.parts) == 1 else "plain"

    def __call__(
        self,
        step: ForwardContext,
        x: Tensor,
        norm: Norm | None = None,
        swiglu: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        kernels = step.kernels
        if len(self.parts) == 1:
            return kernels.linear(x, self.parts[0], norm=norm, swiglu=swiglu, add_to=add_to)
        x = x if norm is None else kernels.norm(x, norm)
        y = torch.cat([kernels.linear(x, part) for part in self.parts], -1)
        if swiglu:
            gate, up = y.chunk(2, -1)
            return F.silu(gate) * up
        return y


@dataclass(frozen=True)
class AttentionBlock:
    """q, gate, k, v = W norm(x);  q, k = rotary(norm(q)), rotary(norm(k))
    x += W_out (softmax(q K' / sqrt(d)) V * sigmoid(gate))
    """

    norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        """Each projection, with the operation that is fused into it, as `kernels/triton/tuning.py` names it."""
        return [(self.qkv, "norm"), (self.out, "add")]

    def __call__(self, residual: Tensor, step: ForwardContext) -> None:
        kernels, batch, slots, pool = step
        qkv = self.qkv(step, residual, self.norm)
        queries = kernels.attention_prologue(qkv, self.attention, batch, slots, pool)
        attended = kernels.attention(queries, qkv, self.attention, batch, slots, pool)
        self.out(step, attended, add_to=residual)


@dataclass(frozen=True)
class DeltaNetBlock:
    """q, k, v, z, a, b = W norm(x);  q, k, v = silu(conv(q, k, v));  q, k = q / |q| / sqrt(d), k / |k|
    S *= exp(rate * softplus(a + dt_bias));  S += sigmoid(b) k (v - S' k)'
    x += W_out (norm(S' q) * silu(z))
    """

    norm: Norm
    project: Linear
    deltanet: DeltaNet
    out: Linear

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        return [(self.project, "norm"), (self.out, "add")]

    def __call__(self, residual: Tensor, step: ForwardContext) -> None:
        kernels, batch, slots, pool = step
        mixed = self.project(step, residual, self.norm)
        self.out(step, kernels.deltanet(mixed, self.deltanet, batch, slots, pool), add_to=residual)


@dataclass(frozen=True)
class MlpBlock:
    """x += W_down (silu(W_gate norm(x)) * W_up norm(x))"""

    norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        return [(self.gate_up, "swiglu"), (self.down, "add")]

    def __call__(self, residual: Tensor, step: ForwardContext) -> None:
        gated = self.gate_up(step, residual, self.norm, swiglu=True)
        self.down(step, gated, add_to=residual)


@dataclass(frozen=True)
class ExpertsBlock:
    """h = norm(x);  p = softmax(top_k(W_router h))
    x += sum_e p_e MLP_e(h) + sigmoid(w_gate h) MLP_shared(h)
    """

    router: Router
    stacks: tuple[Experts, ...]

    @property
    def projections(self) -> list[tuple[Linear, str]]:
        return []

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for stack in self.stacks for matrix in (stack.gate_up, stack.down)]

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for blocks that use the same kernel variants."""
        return bool(self.stacks[0].staging), *(matrix.form for matrix in self.matrices)

    @property
    def unchosen_bytes(self) -> int:
        """The size of the experts that one token does not choose."""
        return sum(
            (stack.gate_up.nbytes + stack.down.nbytes) // stack.count * (stack.count - len(stack.slots))
            for stack in self.stacks
        )

    def with_stacks(self, stacks: tuple[Experts, ...]) -> "ExpertsBlock":
        return replace(self, stacks=stacks)

    def __call__(self, residual: Tensor, step: ForwardContext) -> None:
        self.add(residual, step, add_to=residual)

    def add(self, residual: Tensor, step: ForwardContext, add_to: Tensor) -> Tensor:
        """Adds the block's output to `add_to` in place, and returns that."""
        normed, ids, weights = step.kernels.route(residual, self.router, step.batch.row)
        return step.kernels.experts(normed, ids, weights, self.stacks, add_to)


Block = AttentionBlock | DeltaNetBlock | MlpBlock | ExpertsBlock
