"""Quantises weights to int8 or int4 with a least-squares scale for each group, or to FP8 with a scale for each row."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Scheme, each_slab, row_view
from pagemill.kernels.cpu import conversions
from pagemill.kernels.weights import FP8_MAX, Matrix, MatrixFormat

GROUP = 32
FLOAT16_MAX = 65504
# These are the candidate scales, as the number of steps between a group's largest weight and the lowest code. Q4_0 uses
# 0, and Q8_0 uses 1. No candidate clips that weight: clipping lowers the squared error but raised the KL divergence,
# because large weights are multiplied by large activations.
MARGINS = {MatrixFormat.INT4: (0.0, 0.4, 0.8), MatrixFormat.INT8: (0.0, 1.0, 2.0)}


def target_scheme(target: MatrixFormat, columns: int) -> Scheme:
    """Returns the scheme to quantise a matrix to.

    FP8 has one scale a row: E4M3's range gains little from finer scales, and sm_89 and later GPUs scale by row.
    """
    if target is MatrixFormat.DENSE or columns % GROUP:
        return Scheme()
    return Scheme(target, columns if target is MatrixFormat.FP8 else GROUP)


def quantize(matrix: Matrix, format: MatrixFormat) -> Matrix:
    """Returns a quantised copy of an unpacked matrix, or the matrix itself if its columns do not divide into groups."""
    target = target_scheme(format, matrix.columns)
    if target.format is MatrixFormat.DENSE:
        return matrix
    out = target.allocate(matrix.rows, matrix.columns, matrix.data.dtype, matrix.data.device)
    each_slab(out, lambda rows: quantize_into(row_view(out, rows), matrix.dense(rows)))
    return replace(out, bias=matrix.bias, tail=matrix.tail)


def quantize_into(out: Matrix, weights: Tensor) -> None:
    """Quantises `weights`, [rows, columns] of any float dtype, into the slab `out`."""
    assert out.scales is not None
    if out.fp8:
        weights = weights.float()
        out.scales.copy_((weights.abs().amax(1, keepdim=True) / FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny))
        out.data.view(torch.float8_e4m3fn).copy_(weights / out.scales)
        return
    if conversions.quantize(out, weights, MARGINS[out.format]):
        return
    half = 2 ** (out.bits - 1)
    # One allocation serves all three. malloc would release several after each slab, and then fault them in again.
    groups, codes, spare = weights.new_empty((3, weights.numel() // GROUP, GROUP), dtype=torch.float32)
    groups.copy_(weights.reshape(-1, GROUP))
    scales = _search(groups, half, MARGINS[out.format], codes, spare).clamp_(-FLOAT16_MAX, FLOAT16_MAX).half()
    _encode(groups, scales.float(), half, codes).add_(half)
    # The cast goes through int32, because torch does not vectorise a direct one.
    codes = spare.view(torch.int32).copy_(codes).to(torch.uint8).view(out.rows, -1)
    if out.format is MatrixFormat.INT4:
        pairs = codes.view(torch.int16)
        # This packs two codes into the low byte, which is all that the copy below keeps.
        codes = pairs | pairs >> 4
    out.data.copy_(codes)
    out.scales.copy_(scales.view(out.scales.shape))


def _search(groups: Tensor, half: int, margins: tuple[float, ...], codes: Tensor, spare: Tensor) -> Tensor:
    """Finds each group's scale: [groups, GROUP] -> [groups]. `codes` and `spare` are scratch.

    The largest weight is mapped to the negative side, which has one more code. Each candidate's codes get their
    least-squares scale, and the candidate with the smallest error wins.
    """
    high, low = groups.amax(1), groups.amin(1)
    peak = torch.where(high > -low, -high, -low)
    # Multiplying by 0 makes the scale NaN if a weight is not finite.
    best_fit, best_score = peak * 0, torch.zeros_like(peak)
    for margin in margins:
        _encode(groups, peak / (half - margin), half, codes)
        along = torch.mul(groups, codes, out=spare).sum(1)
        fit = along / codes.square_().sum(1)
        # The squared error is the group's sum of squares minus this score.
        score = along * fit
        best_fit = torch.where(score > best_score, fit, best_fit)
        best_score = torch.maximum(score, best_score)
    return best_fit


def _encode(groups: Tensor, scales: Tensor, half: int, out: Tensor) -> Tensor:
    # A group of zeros has the scale 0, and must stay zero.
    inverse = scales.reciprocal().nan_to_num_(0, 0, 0)
    return torch.mul(groups, inverse[:, None], out=out).round_().clamp_(-half, half - 1)
