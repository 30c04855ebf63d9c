"""Which of three products a linear layer takes: the fused matrix-vector kernel, cuBLAS, or the tensor-core kernel."""

import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.matvec import matvec
from pagemill.kernels.triton.product import product
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix, Norm


def linear(x: Tensor, matrix: Matrix, norm: Norm | None, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    # cuBLAS picks its order of summing by the number of tokens, so it cannot be deterministic.
    own_product = bool(matrix.bits) or tuning.deterministic
    if not own_product and len(x) <= tuning.matvec_tokens:
        return matvec(x, matrix, norm, swiglu, add_to, tuning.matvec)
    if norm is not None:
        x = rowwise.norm(x, norm, tuning)
    if own_product:
        return product(x, matrix, swiglu, add_to, tuning)
    if add_to is not None:
        add_to.addmm_(x, matrix.data.T)
        return add_to if matrix.bias is None else add_to.add_(matrix.bias)
    y = F.linear(x, matrix.data, matrix.bias)
    return rowwise.swiglu(y, tuning) if swiglu else y
