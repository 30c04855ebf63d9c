"""Packs a matrix into the layout that `native/matrix.h` describes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.cpu.library import Library
from pagemill.kernels.cpu.structs import GROUP, of_matrix
from pagemill.kernels.weights import Matrix


def pack(matrix: Matrix, library: Library) -> Matrix:
    """Packs in place, unless the matrix must be padded to whole blocks of rows and groups of columns.

    No published shape needs padding.
    """
    if matrix.packed:
        return matrix
    if matrix.quantised and matrix.group % GROUP:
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
        layout=matrix.layout,
    )
    library.pack(of_matrix(packed))
    return packed


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """Returns a view of the same shape into a contiguous copy that has `rows` and `columns` of zero padding."""
    if not rows and not columns:
        return tensor.contiguous()
    return F.pad(tensor, (0, columns, 0, rows)).contiguous()[: tensor.shape[0], : tensor.shape[1]]
