"""Which product a linear layer takes: the one that was chosen for it by measurement, or else the plain one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.dequant_gemm import dequant_gemm
from pagemill.kernels.triton.fp8_gemm import fp8_gemm, has_fp8_gemm, has_scaled_mm, scaled_mm
from pagemill.kernels.triton.gemm import gemm
from pagemill.kernels.triton.tuning import (
    MEMORY_BOUND_TOKENS,
    DequantGemm,
    Fp8Tile,
    Gemm,
    ScaledMm,
    TorchGemm,
    Tuning,
    WeightOnlyTile,
    gemm_key,
)
from pagemill.kernels.triton.weight_only_gemm import weight_only_gemm
from pagemill.kernels.weights import Matrix, Norm


def linear(x: Tensor, matrix: Matrix, norm: Norm | None, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    chosen = chosen_gemm(matrix, role_of(norm, swiglu, add_to), x.shape[0], x.dtype, tuning)
    if isinstance(chosen, TorchGemm):
        return ReferenceKernels().linear(x, matrix, norm=norm, swiglu=swiglu, add_to=add_to)
    if norm is not None:
        x = rowwise.norm(x, norm, tuning)
    if isinstance(chosen, WeightOnlyTile):
        return weight_only_gemm(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, DequantGemm):
        return dequant_gemm(x, matrix, swiglu, add_to, tuning)
    if isinstance(chosen, Fp8Tile):
        return fp8_gemm(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, ScaledMm):
        return scaled_mm(x, matrix, swiglu, add_to, tuning)
    # cuBLAS picks its order of summing by the number of tokens, so it cannot be deterministic.
    if chosen or matrix.bits or tuning.deterministic:
        return gemm(x, matrix, swiglu, add_to, chosen or tuning.gemm_tile(len(x), x.element_size()), tuning)
    if add_to is not None:
        add_to.addmm_(x, matrix.data.T)
        return add_to if matrix.bias is None else add_to.add_(matrix.bias)
    y = F.linear(x, matrix.data, matrix.bias)
    return rowwise.swiglu(y, tuning) if swiglu else y


def role_of(norm: Norm | None, swiglu: bool, add_to: Tensor | None) -> str:
    return "swiglu" if swiglu else "add" if add_to is not None else "plain" if norm is None else "norm"


def chosen_gemm(matrix: Matrix, role: str, tokens: int, dtype: torch.dtype, tuning: Tuning) -> Gemm | None:
    """None stands for the plain one."""
    chosen = tuning.gemms.get(gemm_key(matrix.bits, role, matrix.columns, tokens))
    if takes_fp8_arithmetic(matrix, tokens, dtype, tuning):
        unfit = isinstance(chosen, ScaledMm) and not has_scaled_mm(matrix, dtype, tuning)
        return tuning.fp8_tile(tokens) if chosen is None or unfit else chosen
    return None if isinstance(chosen, Fp8Tile | ScaledMm) else chosen  # int8 has the same keys


def takes_fp8_arithmetic(matrix: Matrix, tokens: int, dtype: torch.dtype, tuning: Tuning) -> bool:
    """Never in deterministic mode, where a token's rounding must not depend on the size of its batch."""
    wanted = tuning.fp8_arithmetic and not tuning.deterministic and tokens > MEMORY_BOUND_TOKENS
    return wanted and has_fp8_gemm(matrix) and dtype.itemsize == 2
