"""Allocates matrices in the inner layout, and cuts them into slabs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from pagemill.kernels.weights import Matrix

# Weights in a slab. A CPU's temporaries should stay in its cache; a GPU should not wait for launches.
CPU_SLAB = 1 << 18
GPU_SLAB = 1 << 23


@dataclass(frozen=True)
class Format:
    """Matrices of one format can be stacked."""

    bits: int = 0  # 0 when not quantised
    group: int = 0
    zeros: bool = False

    def allocate(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Matrix:
        if not self.bits:
            return Matrix(torch.empty(rows, columns, dtype=dtype, device=device))
        groups = (rows, columns // self.group)
        return Matrix(
            torch.empty(rows, columns * self.bits // 8, dtype=torch.uint8, device=device),
            self.bits,
            torch.empty(groups, dtype=torch.float16, device=device),
            torch.empty(groups, dtype=torch.uint8, device=device) if self.zeros else None,
        )


def row_view(matrix: Matrix, rows: slice) -> Matrix:
    scales, zeros = (None if part is None else part[rows] for part in (matrix.scales, matrix.zeros))
    return Matrix(matrix.data[rows], matrix.bits, scales, zeros)


def slabs(matrix: Matrix) -> Iterator[slice]:
    """Runs of rows that are small enough to convert at once. They start at multiples of 8, as packed rows do."""
    step = max((CPU_SLAB if matrix.data.is_cpu else GPU_SLAB) // matrix.columns // 8, 1) * 8
    return (slice(start, min(start + step, matrix.rows)) for start in range(0, matrix.rows, step))
