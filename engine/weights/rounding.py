"""Rounds weights to int8 or int4 in groups, each with the scale that loses least."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Format, row_view, slabs
from pagemill.kernels.weights import Matrix

GROUP = 32
FLOAT16_MAX = 65504
# The trials: how many steps short of the lowest code a group's largest weight lands. Q4_0 takes 0, and Q8_0 takes 1.
# None clips that weight. Clipping lowers the squared error but raised the KL: large weights meet large activations.
MARGINS = {4: (0.0, 0.4, 0.8), 8: (0.0, 1.0, 2.0)}


def rounded_format(bits: int, columns: int) -> Format:
    return Format(bits, GROUP) if bits and columns % GROUP == 0 else Format()


def quantize(matrix: Matrix, bits: int) -> Matrix:
    """A rounded copy of a matrix that is not packed; or the matrix itself, if its columns do not divide into groups."""
    target = rounded_format(bits, matrix.columns)
    if not target.bits:
        return matrix
    out = target.allocate(matrix.rows, matrix.columns, matrix.data.dtype, matrix.data.device)
    for rows in slabs(out):
        round_into(row_view(out, rows), matrix.dense(rows))
    return replace(out, bias=matrix.bias)


def round_into(out: Matrix, weights: Tensor) -> None:
    """Fill a slab from `weights`, [rows, columns] of any float dtype."""
    assert out.scales is not None
    half = 2 ** (out.bits - 1)
    groups = weights.reshape(-1, GROUP).float()
    scales = _search(groups, half, MARGINS[out.bits]).clamp_(-FLOAT16_MAX, FLOAT16_MAX).half()
    codes = (groups * _inverse(scales.float())[:, None]).round_().clamp_(-half, half - 1).add_(half)
    codes = codes.to(torch.int32).to(torch.uint8).view(out.rows, -1)  # the direct cast is not vectorised
    if out.bits == 4:
        pairs = codes.view(torch.int16)
        codes = pairs | pairs >> 4  # the copy keeps the low byte
    out.data.copy_(codes)
    out.scales.copy_(scales.view(out.scales.shape))


def _search(groups: Tensor, half: int, margins: tuple[float, ...]) -> Tensor:
    """[groups, GROUP] -> scales [groups]

    The largest weight goes to the negative side, which has one code more. Each trial's codes get their least-squares
    scale, and the trial that leaves the least error wins.
    """
    high, low = groups.amax(1), groups.amin(1)
    peak = torch.where(high > -low, -high, -low)
    unit = groups * _inverse(peak)[:, None]
    best_fit, best_score = torch.zeros_like(peak), torch.zeros_like(peak)
    for margin in margins:
        codes = (unit * (half - margin)).round_().clamp_(max=half - 1)
        along = (unit * codes).sum(1)
        fit = along / codes.square_().sum(1).clamp_(min=1)
        score = along * fit  # the error is the group's sum of squares less this
        best_fit = torch.where(score > best_score, fit, best_fit)
        best_score = torch.maximum(score, best_score)
    return peak * best_fit


def _inverse(values: Tensor) -> Tensor:
    """Zero where there is none, so that a group of zeros stays zero."""
    return values.reciprocal().nan_to_num_(0, 0, 0)
