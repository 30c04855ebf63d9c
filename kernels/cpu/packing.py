"""Matrices in the layout of `native/matrix.h`."""

import ctypes
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.cpu.library import Library
from pagemill.kernels.cpu.structs import FORMATS, MatrixStruct, address
from pagemill.kernels.weights import Matrix

GROUP = 32


@dataclass(frozen=True)
class Packed(Matrix):
    """The tensors keep their shapes, but may be views of larger ones that are padded to whole panels and groups."""

    @cached_property
    def struct(self) -> MatrixStruct:
        scale_count = 0 if self.scales is None else self.scales.shape[1]
        parts = (address(part) for part in (self.data, self.scales, self.zeros, self.bias))
        kind = FORMATS[self.bits or self.data.dtype]
        return MatrixStruct(kind, self.rows, self.columns, -(-self.columns // GROUP), scale_count, *parts)

    @cached_property
    def call(self) -> tuple[int, int, int]:
        """The struct's address, rows and columns: all that a product needs, in one look-up."""
        return ctypes.addressof(self.struct), self.rows, self.columns


def pack(matrix: Matrix, library: Library) -> Packed:
    """In place, unless the matrix has to be padded, which no published shape needs."""
    if isinstance(matrix, Packed):
        return matrix
    if matrix.bits and matrix.group % GROUP:
        raise ValueError(f"A quantised group must be a multiple of {GROUP} columns, not {matrix.group}.")
    rows = -matrix.rows % library.panel_rows()
    packed = Packed(
        data=_padded(matrix.data, rows, -matrix.columns % GROUP),
        bits=matrix.bits,
        scales=None if matrix.scales is None else _padded(matrix.scales.to(torch.float16), rows, 0),
        zeros=None if matrix.zeros is None else _padded(matrix.zeros, rows, 0),
        bias=None if matrix.bias is None else matrix.bias.float().contiguous(),
        packed=True,
    )
    library.pack(packed.call[0])
    return packed


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    if not rows and not columns:
        return tensor.contiguous()
    return F.pad(tensor, (0, columns, 0, rows)).contiguous()[: tensor.shape[0], : tensor.shape[1]]
