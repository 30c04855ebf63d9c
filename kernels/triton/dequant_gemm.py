"""For many tokens, quantised weights are dequantised into scratch, a slab of rows at a time, for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.gemm import dequantised
from pagemill.kernels.triton.launch import cdiv, launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix

# This is large enough for any of the 4B's matrices except its output head.
SCRATCH_ITEMS = 2**26
# Each program dequantises a tile of this shape.
ROWS, DEPTH = 16, 256


def dequant_gemm(x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    out = x.new_empty((len(x), matrix.outputs)) if add_to is None else add_to
    slab = min(matrix.rows, SCRATCH_ITEMS // matrix.columns // 256 * 256)
    scratch = x.new_empty((slab, matrix.columns))
    for first in range(0, matrix.rows, slab):
        rows = min(slab, matrix.rows - first)
        launch(
            _dequantise, (cdiv(rows, ROWS), cdiv(matrix.columns, DEPTH)), scratch,  # [slab, columns]
            data=matrix.data, scales=matrix.scales, zeros=matrix.zeros, first=first, rows=rows,
            COLUMNS=matrix.columns, BITS=matrix.bits, FP8=matrix.fp8, GROUP=matrix.group,
            BLOCK_ROWS=matrix.block_rows, ROWS=ROWS, DEPTH=DEPTH, launch_pdl=tuning.pdl,
        )  # fmt: skip
        out[:, first : first + rows].addmm_(x, scratch[:rows].T, beta=add_to is not None)
    if matrix.tail:
        out[:, matrix.rows :].addmm_(x, matrix.tail.data.T, beta=0)
    if matrix.bias is not None:
        out.add_(matrix.bias)
    return rowwise.swiglu(out, tuning) if swiglu else out


@triton.jit(do_not_specialize=["first", "rows"])
def _dequantise(
    scratch, data, scales, zeros, first, rows,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    await_inputs()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    source = (first + tl.minimum(row, rows - 1)).to(tl.int64)
    EVEN: tl.constexpr = COLUMNS % DEPTH == 0
    weights = dequantised(
        data, scales, zeros, source, tl.program_id(1), COLUMNS, BITS, FP8, GROUP, 32, DEPTH, EVEN, BLOCK_ROWS
    )
    tl.store(scratch + row * COLUMNS + column, weights, (row < rows) & (column < COLUMNS))
