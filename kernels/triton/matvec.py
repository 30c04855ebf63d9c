"""A 16-bit matrix times a token or two, with the norm, SwiGLU and the residual in the same launch."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.launch import cdiv, launch
from pagemill.kernels.triton.tuning import MatvecTile
from pagemill.kernels.weights import Matrix, Norm


def matvec(
    x: Tensor, matrix: Matrix, norm: Norm | None, swiglu: bool, add_to: Tensor | None, tile: MatvecTile
) -> Tensor:
    tokens, columns = x.shape
    out = x.new_empty((tokens, matrix.rows // (1 + swiglu))) if add_to is None else add_to
    launch(
        _matvec, (tokens * cdiv(matrix.rows, tile.rows),),
        x, matrix.data, matrix.bias, norm and norm.weight, out, norm.eps if norm else 0.0, tokens, out.shape[1],
        COLUMNS=columns, SWIGLU=swiglu, ADD=add_to is not None, ROWS=tile.rows, DEPTH=tile.depth, num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x, data, bias, norm, out, eps, tokens, width,
    COLUMNS: tl.constexpr, SWIGLU: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU else ROWS
    # Programs that read the same rows are neighbours, so all but the first find them in L2.
    token, first = tl.program_id(0) % tokens, tl.program_id(0) // tokens * OUTPUTS
    lane = tl.arange(0, ROWS)
    row = (tl.minimum(first + lane % OUTPUTS, width - 1) + lane // OUTPUTS * width).to(tl.int64)
    products = tl.zeros((ROWS, DEPTH), tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for start in tl.static_range(0, COLUMNS, DEPTH):  # unrolled, so that many loads are in flight
        column = start + tl.arange(0, DEPTH)[None, :]
        inside = (column < COLUMNS) | (start + DEPTH <= COLUMNS)
        weights = tl.load(data + row[:, None] * COLUMNS + column, inside, 0.0)
        value = tl.load(x + token * COLUMNS + column, inside, 0.0).to(tl.float32)
        if norm is not None:
            squares += value * value
            value *= tl.load(norm + column, inside, 0.0)
        products += weights.to(tl.float32) * value
    total = tl.sum(products, 1)
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares) / COLUMNS + eps)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    if SWIGLU:
        gate, up = tl.split(tl.trans(tl.reshape(total, (2, OUTPUTS))))
        total = gate * tl.sigmoid(gate) * up
    output = first + tl.arange(0, OUTPUTS)
    if ADD:
        total += tl.load(out + token * width + output, output < width).to(tl.float32)
    tl.store(out + token * width + output, total, output < width)
