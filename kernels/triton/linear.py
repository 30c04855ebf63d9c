"""Which product a linear layer takes: the one that was chosen for it by measurement, or else the plain one."""

import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.narrow import narrow_product
from pagemill.kernels.triton.product import product
from pagemill.kernels.triton.tuning import NarrowTile, Tuning, Widened, product_key
from pagemill.kernels.triton.widened import widened_product
from pagemill.kernels.weights import Matrix, Norm


def linear(x: Tensor, matrix: Matrix, norm: Norm | None, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    role = "swiglu" if swiglu else "add" if add_to is not None else "plain" if norm is None else "norm"
    chosen = tuning.products.get(product_key(matrix.bits, role, x.shape[1], x.shape[0]))
    if norm is not None:
        x = rowwise.norm(x, norm, tuning)
    if isinstance(chosen, NarrowTile):
        return narrow_product(x, matrix, swiglu, add_to, chosen, tuning)
    if isinstance(chosen, Widened):
        return widened_product(x, matrix, swiglu, add_to, tuning)
    # cuBLAS picks its order of summing by the number of tokens, so it cannot be deterministic.
    if chosen or matrix.bits or tuning.deterministic:
        return product(x, matrix, swiglu, add_to, chosen or tuning.product_tile(len(x), x.element_size()), tuning)
    if add_to is not None:
        add_to.addmm_(x, matrix.data.T)
        return add_to if matrix.bias is None else add_to.add_(matrix.bias)
    y = F.linear(x, matrix.data, matrix.bias)
    return rowwise.swiglu(y, tuning) if swiglu else y
