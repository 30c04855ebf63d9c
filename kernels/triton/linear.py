"""Dispatches a linear layer to the GEMM that autotuning chose for it, or else to the default one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.block_gemm import block_gemm
from pagemill.kernels.triton.dequant_gemm import dequant_gemm
from pagemill.kernels.triton.fp8_gemm import can_use_fp8, fp8_gemm, has_scaled_mm, scaled_mm
from pagemill.kernels.triton.gemm import gemm
from pagemill.kernels.triton.tiles import DequantGemm, Fp8Tile, Gemm, GemmTile, ScaledMm, TorchGemm, WeightOnlyTile
from pagemill.kernels.triton.token_ranges import MEMORY_BOUND_TOKENS
from pagemill.kernels.triton.tuning import Tuning, gemm_key
from pagemill.kernels.triton.weight_only_gemm import weight_only_gemm
from pagemill.kernels.weights import Matrix, Norm


def linear(x: Tensor, matrix: Matrix, norm: Norm | None, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    chosen = chosen_gemm(matrix, role_of(norm, swiglu, add_to), x.shape[0], x.dtype, tuning)
    if isinstance(chosen, TorchGemm):
        return ReferenceKernels().linear(x, matrix, norm=norm, swiglu=swiglu, add_to=add_to)
    if norm is not None:
        x = rowwise.norm(x, norm, tuning)
    if matrix.layout:
        chosen = chosen or tuning.block_gemm(len(x), x.element_size(), add_to is not None)
        if isinstance(chosen, GemmTile | WeightOnlyTile):
            return block_gemm(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, WeightOnlyTile):
        return weight_only_gemm(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, DequantGemm):
        return dequant_gemm(x, matrix, swiglu, add_to, tuning)
    if isinstance(chosen, Fp8Tile):
        return fp8_gemm(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, ScaledMm):
        return scaled_mm(x, matrix, swiglu, add_to, tuning)
    # cuBLAS's order of summation depends on the number of tokens, so deterministic mode cannot use it.
    if chosen or matrix.quantised or tuning.deterministic:
        return gemm(x, matrix, swiglu, add_to, chosen or tuning.gemm_tile(len(x), x.element_size()), tuning)
    if add_to is not None:
        add_to.addmm_(x, matrix.data.T)
        return add_to if matrix.bias is None else add_to.add_(matrix.bias)
    y = F.linear(x, matrix.data, matrix.bias)
    return rowwise.swiglu(y, tuning) if swiglu else y


def role_of(norm: Norm | None, swiglu: bool, add_to: Tensor | None) -> str:
    if swiglu:
        return "swiglu"
    if add_to is not None:
        return "add"
    return "plain" if norm is None else "norm"


def chosen_gemm(matrix: Matrix, role: str, tokens: int, dtype: torch.dtype, tuning: Tuning) -> Gemm | None:
    """Returns the tuned GEMM, or None for the default one."""
    chosen = tuning.gemms.get(gemm_key(matrix.format, role, matrix.columns, tokens))
    if takes_fp8_arithmetic(matrix, tokens, dtype, tuning):
        unfit = isinstance(chosen, ScaledMm) and not has_scaled_mm(matrix, dtype, tuning)
        return tuning.fp8_tile(tokens) if chosen is None or unfit else chosen
    # An FP8 matrix that cannot use FP8 arithmetic may share its key with one that can.
    return None if isinstance(chosen, Fp8Tile | ScaledMm) else chosen


def takes_fp8_arithmetic(matrix: Matrix, tokens: int, dtype: torch.dtype, tuning: Tuning) -> bool:
    return tokens > MEMORY_BOUND_TOKENS and can_use_fp8(matrix, dtype, tuning)
