"""A reference that quantises activations too, since the 3% error of FP8 arithmetic would otherwise hide a fault."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pagemill.kernels.reference import ReferenceKernels, dense
from pagemill.kernels.triton.experts import gate_up_tile
from pagemill.kernels.triton.fp8_gemm import LEAST_PEAK, activation_group
from pagemill.kernels.triton.linear import chosen_gemm, role_of
from pagemill.kernels.triton.tiles import Fp8Tile, ScaledMm
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import FP8_BLOCK, FP8_MAX, Experts, Matrix, Norm


class RoundingReference(ReferenceKernels):
    """Rounds activations to FP8 wherever the Triton kernels do with `tuning`. If given, `norm` is used before that."""

    def __init__(self, tuning: Tuning, norm: Callable[[Tensor, Norm], Tensor] | None = None) -> None:
        self._tuning, self._norm = tuning, norm or self.norm

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        chosen = chosen_gemm(matrix, role_of(norm, swiglu, add_to), len(x), x.dtype, self._tuning)
        if not isinstance(chosen, Fp8Tile | ScaledMm):
            return super().linear(x, matrix, norm=norm, swiglu=swiglu, add_to=add_to)
        x = x if norm is None else self._norm(x, norm)
        inputs = torch.cat([_rounded(group) for group in x.float().split(activation_group(matrix, chosen), 1)], 1)
        y = dense.gemm(inputs, replace(matrix, tail=None)).to(x.dtype)
        if matrix.tail:
            return torch.cat((y, dense.gemm(x, matrix.tail)), 1)
        if swiglu:
            return dense.swiglu(y)
        return y if add_to is None else add_to.add_(y)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor) -> Tensor:
        for stack in stacks:
            # In 16 bits, the reference's own two roundings would use up half of the test's tolerance.
            inputs = x.float()
            if isinstance(gate_up_tile(stack, len(x), x.dtype, self._tuning), Fp8Tile):
                inputs = torch.cat([_rounded(group) for group in inputs.split(FP8_BLOCK, 1)], 1)
            super().experts(inputs, ids, weights, (stack,), add_to)
        return add_to


def _rounded(group: Tensor) -> Tensor:
    peak = group.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK.value)
    # torch divides a scalar by a tensor with a reciprocal and a multiplication, which would round twice.
    factor = torch.full_like(peak, FP8_MAX) / peak
    return (group * factor).to(torch.float8_e4m3fn).float() / factor
