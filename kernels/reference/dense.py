"""RMSNorm, GEMM and SwiGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.weights import Matrix, Norm

# A matrix is dequantised or upcast this many weights at a time, so that no full-size copy of it exists.
SLAB_ITEMS = 2**22


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalises over the last dimension, and returns float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def gemm(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.data.dtype == x.dtype:
        return F.linear(x, matrix.data, matrix.bias)
    rows = max(1, SLAB_ITEMS // matrix.columns)
    slabs = (matrix.dense(slice(first, first + rows)).to(x.dtype) for first in range(0, matrix.rows, rows))
    tail = [gemm(x, matrix.tail)] if matrix.tail else []
    y = torch.cat([F.linear(x, slab) for slab in slabs] + tail, -1)
    return y if matrix.bias is None else y + matrix.bias


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return (F.silu(gate) * up).to(gate_up.dtype)
