"""The `cpu` set: C++ kernels, compiled at first use for this processor."""

import torch
from torch import Tensor

from pagemill.kernels.cpu import packing
from pagemill.kernels.cpu.build import Unavailable
from pagemill.kernels.cpu.library import load
from pagemill.kernels.cpu.limits import read_bandwidth
from pagemill.kernels.cpu.packing import Packed
from pagemill.kernels.reference import ReferenceKernels, dense
from pagemill.kernels.weights import Matrix, Norm

__all__ = ["CpuKernels", "Unavailable", "read_bandwidth"]

PLAIN, SWIGLU, ADD = range(3)


class CpuKernels(ReferenceKernels):
    """A token's bits never depend on its batch or on the number of threads, so `deterministic` changes nothing."""

    name = "cpu"

    def __init__(self, deterministic: bool = False, path: str | None = None) -> None:
        self._native = load(path)
        self._panel_rows = self._native.panel_rows()
        self.path, self.threads = self._native.path, self._native.threads

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, matrix: Matrix) -> Matrix:
        return packing.pack(matrix, self._native)

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if not isinstance(matrix, Packed):
            return super().embed(tokens, matrix, dtype)
        struct, rows, columns = matrix.call
        out = _empty(tokens.shape[0], columns)
        if not self._native.embed(struct, _address(tokens, torch.int32), tokens.shape[0], out.data_ptr()):
            raise IndexError(f"A token lies outside the embedding's {rows} rows.")
        return out.to(dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        self._native.norm(_address(x), *x.shape, _address(norm.weight), norm.eps, out.data_ptr())
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        if not isinstance(matrix, Packed):
            return super().linear(x, matrix, norm=norm, swiglu=swiglu, add_to=add_to)
        struct, rows, columns = matrix.call
        tokens, given = x.shape
        if given != columns or (add_to is not None and add_to.shape != (tokens, rows)):
            raise ValueError(f"The activations do not fit a matrix of {rows} rows and {columns} columns.")
        if swiglu and rows % (2 * self._panel_rows):
            return torch.stack([dense.swiglu(row) for row in self.linear(x, matrix, norm=norm)])
        if add_to is None:
            out, ending = (_empty(tokens, rows // 2), SWIGLU) if swiglu else (_empty(tokens, rows), PLAIN)
        else:
            out, ending = add_to, ADD
        weight, eps = (None, 0.0) if norm is None else (norm.weight.data_ptr(), norm.eps)
        self._native.linear(struct, _address(x), tokens, weight, eps, ending, _address(out))
        return out


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"The CPU kernels need a contiguous {dtype} tensor, not {tensor.dtype} {tensor.stride()}.")
    return tensor.data_ptr()
