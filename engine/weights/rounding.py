"""Rounds weights to int8 or int4 in groups, each with the scale that loses least."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Format, row_view, slabs
from pagemill.kernels.weights import Matrix

GROUP = 32
# Where a group's largest weight may land, in steps beyond the lowest code. Q4_0 always takes 0, and Q8_0 takes -1.
REACHES = {4: (0.0, -1.0, -0.5, 0.5), 8: (0.0, -1.0, -2.0, -3.0)}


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
    scales = _search(groups.T.contiguous(), half, REACHES[out.bits]).clamp_(-65504, 65504).half()
    inverse = scales.float().reciprocal_().nan_to_num_(0, 0, 0)
    codes = (groups * inverse[:, None]).round_().clamp_(-half, half - 1).add_(half)
    if out.bits == 4:
        codes = torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16)
    out.data.copy_(codes.view(out.data.shape))
    out.scales.copy_(scales.view(out.scales.shape))


def _search(x: Tensor, half: int, reaches: tuple[float, ...]) -> Tensor:
    """[GROUP, groups] -> scales [groups]. Groups lie across the tensor, so that every sum is vectorised.

    The largest weight goes to the negative side, which has one code more. Each trial's codes get their least-squares
    scale, and the trial that leaves the least error wins.
    """
    high, low = x.amax(0), x.amin(0)
    peak = torch.where(high > -low, -high, -low)
    unit = x * peak.reciprocal().nan_to_num_(0, 0, 0)
    errors, fits = [], []
    for reach in reaches:
        stretched = unit * (half + reach)
        codes = stretched.round().clamp_(-half, half - 1)
        residue = stretched.sub_(codes)
        along = (residue * codes).sum(0)
        shift = along / codes.square_().sum(0).clamp_(min=1)
        errors.append((residue.square_().sum(0) - along * shift) / (half + reach) ** 2)
        fits.append((1 + shift) / (half + reach))
    return peak * torch.stack(fits).gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
