"""Rounds weights to int8 or int4 in groups, each with the scale that loses least; or to FP8, with a scale a row."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Scheme, each_slab, row_view
from pagemill.kernels.weights import FP8_MAX, Matrix, MatrixFormat

GROUP = 32
FLOAT16_MAX = 65504
# The trials: how many steps short of the lowest code a group's largest weight lands. Q4_0 takes 0, and Q8_0 takes 1.
# None clips that weight. Clipping lowers the squared error but raised the KL: large weights meet large activations.
MARGINS = {4: (0.0, 0.4, 0.8), 8: (0.0, 1.0, 2.0)}


def rounded_format(target: MatrixFormat, columns: int) -> Scheme:
    """E4M3 spans 17 octaves, so finer scales would gain it little, and every card from sm_89 multiplies by rows."""
    if target is MatrixFormat.DENSE or columns % GROUP:
        return Scheme()
    return Scheme(target, columns if target is MatrixFormat.FP8 else GROUP)


def quantize(matrix: Matrix, bits: int, floating: bool = False) -> Matrix:
    """A rounded copy of a matrix that is not packed; or the matrix itself, if its columns do not divide into groups."""
    target = rounded_format(MatrixFormat.FP8 if floating else MatrixFormat.integer(bits), matrix.columns)
    if target.format is MatrixFormat.DENSE:
        return matrix
    out = target.allocate(matrix.rows, matrix.columns, matrix.data.dtype, matrix.data.device)
    each_slab(out, lambda rows: round_into(row_view(out, rows), matrix.dense(rows)))
    return replace(out, bias=matrix.bias, tail=matrix.tail)


def round_into(out: Matrix, weights: Tensor) -> None:
    """Fill a slab from `weights`, [rows, columns] of any float dtype."""
    assert out.scales is not None
    if out.fp8:
        weights = weights.float()
        out.scales.copy_((weights.abs().amax(1, keepdim=True) / FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny))
        out.data.view(torch.float8_e4m3fn).copy_(weights / out.scales)
        return
    half = 2 ** (out.bits - 1)
    # One allocation: the C library would hand several back to the system after each slab, and fault them in again.
    groups, codes, spare = weights.new_empty((3, weights.numel() // GROUP, GROUP), dtype=torch.float32)
    groups.copy_(weights.reshape(-1, GROUP))
    scales = _search(groups, half, MARGINS[out.bits], codes, spare).clamp_(-FLOAT16_MAX, FLOAT16_MAX).half()
    _encode(groups, scales.float(), half, codes).add_(half)
    codes = spare.view(torch.int32).copy_(codes).to(torch.uint8).view(out.rows, -1)  # a direct cast is not vectorised
    if out.bits == 4:
        pairs = codes.view(torch.int16)
        codes = pairs | pairs >> 4  # the copy keeps the low byte
    out.data.copy_(codes)
    out.scales.copy_(scales.view(out.scales.shape))


def _search(groups: Tensor, half: int, margins: tuple[float, ...], codes: Tensor, spare: Tensor) -> Tensor:
    """[groups, GROUP] -> scales [groups]. `codes` and `spare` are scratch.

    The largest weight goes to the negative side, which has one code more. Each trial's codes get their least-squares
    scale, and the trial that leaves the least error wins.
    """
    high, low = groups.amax(1), groups.amin(1)
    peak = torch.where(high > -low, -high, -low)
    best_fit, best_score = peak * 0, torch.zeros_like(peak)  # a weight that is not finite leaves NaN in its scale
    for margin in margins:
        _encode(groups, peak / (half - margin), half, codes)
        along = torch.mul(groups, codes, out=spare).sum(1)
        fit = along / codes.square_().sum(1)
        score = along * fit  # the error is the group's sum of squares less this
        best_fit = torch.where(score > best_score, fit, best_fit)
        best_score = torch.maximum(score, best_score)
    return best_fit


def _encode(groups: Tensor, scales: Tensor, half: int, out: Tensor) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(0, 0, 0)  # a group of zeros stays zero
    return torch.mul(groups, inverse[:, None], out=out).round_().clamp_(-half, half - 1)
