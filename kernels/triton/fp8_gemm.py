"""The FP8 GEMM (W8A8), for many tokens. From sm_89, tensor cores run FP8 at twice the 16-bit rate.

One launch quantises the activations to E4M3, with a scale for each group of a token's columns. The Triton GEMM uses
groups of 128. It scales each group's sum and accumulates in float32, since Hopper's FP8 accumulator is less precise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.e4m3 import LARGEST, to_e4m3
from pagemill.kernels.triton.gemm import banded_tile, finish, tail_arguments, tail_gemm, tile_rows
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tiles import Fp8Tile, ScaledMm
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import FP8_BLOCK, Matrix

GROUP = tl.constexpr(FP8_BLOCK)
# This floor on a group's largest value gives a group of zeros a nonzero scale.
LEAST_PEAK = tl.constexpr(2.0**-100)
FP8 = torch.float8_e4m3fn


def can_use_fp8(matrix: Matrix, dtype: torch.dtype, tuning: Tuning) -> bool:
    """Returns whether this matrix may use FP8 arithmetic.

    FP8 arithmetic needs one scale per block or per row. Deterministic mode never uses it, because a token's rounding
    would then depend on the size of its batch.
    """
    wanted = matrix.fp8 and tuning.fp8_arithmetic and not tuning.deterministic and dtype.itemsize == 2
    return wanted and (matrix.block_rows, matrix.group) in ((FP8_BLOCK, FP8_BLOCK), (1, matrix.columns))


def has_scaled_mm(matrix: Matrix, dtype: torch.dtype, tuning: Tuning) -> bool:
    """Returns whether `torch._scaled_mm` supports a matrix that `can_use_fp8`.

    cuBLAS supports block scales only on Hopper, and reads them four at a time.
    """
    if matrix.block_rows == 1:
        # On sm_89, torch 2.11 launches this on the default stream, so a CUDA graph leaves it out (pytorch#177651).
        escapes_graphs = tuning.capability == 89 and TorchVersion(torch.__version__) < "2.12"
        return dtype == torch.bfloat16 and matrix.rows % 16 == 0 and not escapes_graphs
    too_old = torch.version.cuda and TorchVersion(torch.version.cuda) < "12.9"
    return tuning.capability == 90 and not too_old and matrix.columns % (4 * FP8_BLOCK) == 0


def activation_group(matrix: Matrix, gemm: Fp8Tile | ScaledMm) -> int:
    return matrix.group if isinstance(gemm, ScaledMm) else FP8_BLOCK


def rounded(x: Tensor, group: int, tuning: Tuning) -> tuple[Tensor, Tensor]:
    """Quantises [tokens, columns] to FP8 [padded, columns], with float32 scales [groups, padded].

    `group` is 128 or the whole row. Tokens are padded to a multiple of four for cuBLAS, with uninitialised rows.
    """
    (tokens, columns), padded = x.shape, cdiv(len(x), 4) * 4
    codes = x.new_empty((padded, columns), dtype=torch.uint8)
    scales = x.new_empty((cdiv(columns, group), padded), dtype=torch.float32)
    block = max(power_of_two(group), rowwise.COLUMNS)
    launch(
        _round_to_fp8, (tokens, cdiv(columns, block)), x, codes=codes, scales=scales, padded=padded,
        COLUMNS=columns, LANES=power_of_two(group), BLOCK=block, num_warps=min(block // 256, 16),
        launch_pdl=tuning.pdl,
    )  # fmt: skip
    return codes.view(FP8), scales


@triton.jit(do_not_specialize=["padded"])
def _round_to_fp8(x, codes, scales, padded, COLUMNS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (BLOCK // LANES) + tl.arange(0, BLOCK // LANES)
    column = group[:, None] * LANES + tl.arange(0, LANES)[None, :]
    value = tl.load(x + token * COLUMNS + column, column < COLUMNS, 0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(value), 1), LEAST_PEAK)
    # 16-bit values often round at a tie, so the self-test can reproduce the rounding only if this division is exact.
    factor = tl.div_rn(tl.full(peak.shape, LARGEST, tl.float32), peak)
    tl.store(codes + token * COLUMNS + column, to_e4m3(value * factor[:, None]), column < COLUMNS)
    tl.store(scales + group * padded + token, peak * (1 / LARGEST), group * LANES < COLUMNS)


def scaled_mm(x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tuning: Tuning) -> Tensor:
    """Multiplies with `torch._scaled_mm`. `Matrix.tail`, the bias, residual and SwiGLU each take a further launch."""
    assert matrix.scales is not None
    codes, scales = rounded(x, matrix.group, tuning)
    scales = scales.T if matrix.block_rows > 1 else scales.view(-1, 1)
    y = torch._scaled_mm(codes, matrix.data.view(FP8).T, scales, matrix.scales.T, out_dtype=x.dtype)[: len(x)]
    if matrix.tail:
        y = torch.cat((y, x @ matrix.tail.data.T), 1)
    if matrix.bias is not None:
        y.add_(matrix.bias)
    if add_to is not None:
        return add_to.add_(y)
    return rowwise.swiglu(y, tuning) if swiglu else y


def fp8_gemm(x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tile: Fp8Tile, tuning: Tuning) -> Tensor:
    tokens, columns = x.shape
    width = matrix.rows // 2 if swiglu else matrix.rows
    codes, code_scales = rounded(x, FP8_BLOCK, tuning)
    out = x.new_empty((tokens, width + matrix.tail_rows)) if add_to is None else add_to
    tail_tiles, tail = tail_arguments(matrix, tile.rows, tile.tokens)
    launch(
        _fp8_gemm, (cdiv(tokens, tile.tokens) * (tail_tiles + cdiv(matrix.rows, tile.rows)),),
        x, out=out, tokens=tokens, width=width,  # [tokens, columns] -> [tokens, width | Matrix.tail]
        codes=codes, code_scales=code_scales, padded=len(codes),
        data=matrix.data.view(FP8), scales=matrix.scales, bias=matrix.bias, BLOCKS=matrix.block_rows > 1, **tail,
        COLUMNS=columns, SWIGLU=swiglu, ADD=add_to is not None, TOKENS=tile.tokens, ROWS=tile.rows, STAGES=tile.stages,
        num_warps=tile.warps, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "padded"])
def _fp8_gemm(
    x, codes, code_scales, padded, data, scales, bias, out, tokens, width, tail,
    TAIL: tl.constexpr, TAIL_ROWS: tl.constexpr, TAIL_DEPTH: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr,
    SWIGLU: tl.constexpr, ADD: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU else ROWS
    TAIL_TILES: tl.constexpr = (TAIL + TAIL_ROWS - 1) // TAIL_ROWS if TAIL else 0
    token, tile = banded_tile(tokens, TAIL_TILES + tl.cdiv(width, OUTPUTS), TOKENS)
    first = (tile - TAIL_TILES) * OUTPUTS
    row = tile_rows(first, width, ROWS, SWIGLU)
    await_inputs(HOLD_NEXT=True)
    if TAIL > 0:  # noqa: SIM102
        if tile < TAIL_TILES:
            tail_gemm(x, tail, out, tile, token, tokens, width, COLUMNS, TAIL, TAIL_ROWS, TAIL_DEPTH)
            return
    total = fp8_sums(
        codes, code_scales, padded, data, scales, row, first, width, token, tokens, COLUMNS, BLOCKS, SWIGLU, STAGES
    )
    finish(total, bias, out, row, first, token, tokens, width, SWIGLU, ADD, TAIL)


@triton.jit
def fp8_sums(
    codes, code_scales, padded, data, scales, row, first, width, token, tokens,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, SWIGLU: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Multiplies matrix rows `row` [rows, 1], which begin at `first`, by `token` [1, lanes] -> float32 [rows, lanes].

    The tokens are the left operand. A thread then holds few tokens' scales, and scaling costs one multiply-add.
    """
    ROWS: tl.constexpr = row.shape[0]
    TOKENS: tl.constexpr = token.shape[1]
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU else ROWS
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    read = tl.trans(tl.minimum(token, tokens - 1))
    column = tl.arange(0, GROUP)[None, :]
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for group in tl.range(GROUPS, num_stages=STAGES):
        inside = (group * GROUP + column < COLUMNS) | (GROUPS * GROUP == COLUMNS)
        inputs = tl.load(codes + read * COLUMNS + group * GROUP + column, inside, 0.0)
        weights = tl.load(data + row * COLUMNS + group * GROUP + column, inside, 0.0)
        scale = tl.load(code_scales + group * padded + read)
        # A tile's rows lie in one scale block. With SwiGLU, its gate rows lie in one and its up rows in another.
        if BLOCKS:
            of_first = scale * tl.load(scales + first // GROUP * GROUPS + group)
            if SWIGLU:
                of_up = scale * tl.load(scales + (first + width) // GROUP * GROUPS + group)
                scale = tl.where(tl.arange(0, ROWS)[None, :] < OUTPUTS, of_first, of_up)
            else:
                scale = of_first
        total += dot(inputs, tl.trans(weights)) * scale
    total = tl.trans(total)
    if not BLOCKS:
        total *= tl.load(scales + row)
    return total
