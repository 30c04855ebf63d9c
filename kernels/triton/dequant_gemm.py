"""For many tokens, quantised weights are dequantised into scratch, a slab of rows at a time, for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.blocks import block_weights, layout_arguments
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
    slab = min(max(part.rows for part in matrix.chain), SCRATCH_ITEMS // matrix.columns // 256 * 256)
    scratch = x.new_empty((slab, matrix.columns))
    for part in matrix.chain:
        # This part's outputs and those of its tails are the last columns.
        outputs = out[:, matrix.outputs - part.outputs :]
        if not part.quantised:
            outputs.addmm_(x, part.data.T, beta=0)
            continue
        for first in range(0, part.rows, slab):
            rows = min(slab, part.rows - first)
            launch(
                _dequantise, (cdiv(rows, ROWS), cdiv(part.columns, DEPTH)), scratch,  # [slab, columns]
                data=part.data, scales=part.scales, zeros=part.zeros, first=first, rows=rows,
                COLUMNS=part.columns, BITS=part.bits, FP8=part.fp8, GROUP=part.group, **layout_arguments(part),
                BLOCK_ROWS=part.block_rows, ROWS=ROWS, DEPTH=DEPTH, launch_pdl=tuning.pdl,
            )  # fmt: skip
            outputs[:, first : first + rows].addmm_(x, scratch[:rows].T, beta=add_to is not None)
    if matrix.bias is not None:
        out.add_(matrix.bias)
    return rowwise.swiglu(out, tuning) if swiglu else out


@triton.jit(do_not_specialize=["first", "rows"])
def _dequantise(
    scratch, data, scales, zeros, first, rows,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, LAYOUT: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    await_inputs()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    source = (first + tl.minimum(row, rows - 1)).to(tl.int64)
    EVEN: tl.constexpr = COLUMNS % DEPTH == 0
    if LAYOUT is None:
        weights = dequantised(
            data, scales, zeros, source, tl.program_id(1), COLUMNS, BITS, FP8, GROUP, 32, DEPTH, EVEN, BLOCK_ROWS
        )
    else:
        weights = block_weights(data, source, tl.program_id(1), LAYOUT, UPCAST, DEPTH)
    tl.store(scratch + row * COLUMNS + column, weights, (row < rows) & (column < COLUMNS))
