"""Putting a matrix into the layout of `native/matrix.h`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.cpu.library import Library
from pagemill.kernels.cpu.structs import GROUP, of_matrix
from pagemill.kernels.weights import Matrix


def pack(matrix: Matrix, library: Library) -> Matrix:
    """In place, unless the matrix has to be padded to whole panels and groups, which no published shape needs."""
    if matrix.packed:
        return matrix
    if matrix.bits and matrix.group % GROUP:
        raise ValueError(f"A quantised group must be a multiple of {GROUP} columns, not {matrix.group}.")
    rows = -matrix.rows % library.panel_rows()
    scale_dtype = torch.float32 if matrix.fp8 else torch.float16
    packed = Matrix(
        data=_padded(matrix.data, rows, -matrix.columns % GROUP),
        format=matrix.format,
        scales=None if matrix.scales is None else _padded(matrix.scales.to(scale_dtype), rows, 0),
        zeros=None if matrix.zeros is None else _padded(matrix.zeros, rows, 0),
        bias=None if matrix.bias is None else matrix.bias.float().contiguous(),
        packed=True,
        block_rows=matrix.block_rows,
        tail=matrix.tail and pack(matrix.tail, library),
    )
    library.pack(of_matrix(packed))
    return packed


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """The same shape, as a view of a contiguous tensor with that many more rows and columns of zeros."""
    if not rows and not columns:
        return tensor.contiguous()
    return F.pad(tensor, (0, columns, 0, rows)).contiguous()[: tensor.shape[0], : tensor.shape[1]]
