"""The small kernels around a pass of the MTP head, and the rescoring of draft logits. Each is one launch."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels import batch as contract
from pagemill.kernels.batch import Batch
from pagemill.kernels.triton.blocks import block_weights, layout_arguments
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.rowwise import matrix_items, normed, warps_for
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix, Norm

RESCORED = tl.constexpr(contract.RESCORED)
# One program rescores this many tokens, so that it reads 16 contiguous bytes of logits at a time.
LANES = tl.constexpr(8)
BEGIN_ROWS = 128


def begin_draft(batch: Batch, drafted: Tensor, first: bool, tuning: Tuning) -> Tensor:
    rows = len(drafted)
    padded = rows + -rows % 4
    out = batch.token.new_empty((6, padded))
    launch(
        _begin_draft, (cdiv(padded, BEGIN_ROWS),), out, drafted=drafted, first=int(first),
        tokens=batch.token, offsets=batch.offset, counts=batch.count, starts=batch.start, rows=rows, padded=padded,
        BLOCK=BEGIN_ROWS, num_warps=BEGIN_ROWS // 32, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first", "rows", "padded"])
def _begin_draft(out, drafted, first, tokens, offsets, counts, starts, rows, padded, BLOCK: tl.constexpr):
    """Writes the `DraftFields` of the MTP head's next pass to `out`, and advances each row's count in `drafted`.

    Each row has exactly one thread, so no other thread can read that count after it is overwritten.
    """
    await_inputs()
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ahead = tl.load(drafted + row, (row < rows) & (first == 0), -1) + 1
    tl.store(drafted + row, ahead, row < rows)
    live = tl.load(counts + row, row < rows, 0) > ahead + 1
    offset, start = tl.load(offsets + row, live, 0), tl.load(starts + row, live, 0)
    out, inside = out + row, row < padded
    tl.store(out, tl.load(tokens + offset + ahead, live, 0), inside)
    tl.store(out + padded, tl.where(live, start + ahead, 0), inside)
    tl.store(out + 2 * padded, tl.where(live, row, -1), inside)
    tl.store(out + 3 * padded, live.to(tl.int32), inside)
    tl.store(out + 4 * padded, row, inside)
    tl.store(out + 5 * padded, tl.where(live, offset + ahead, -1), inside)


def norm_pair(left: Tensor, right: Tensor, norms: tuple[Norm, Norm], tuning: Tuning) -> Tensor:
    tokens, width = left.shape
    out = left.new_empty((tokens, 2 * width))
    launch(
        _norm_pair, (tokens,), out,
        left=left, left_weight=norms[0].weight, left_eps=norms[0].eps,
        right=right, right_weight=norms[1].weight, right_eps=norms[1].eps,
        WIDTH=width, BLOCK=power_of_two(width), num_warps=warps_for(width), launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit
def _norm_pair(
    out, left, left_weight, left_eps, right, right_weight, right_eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    await_inputs()
    first, column = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    inside = column < WIDTH
    x, y = tl.load(left + first + column, inside, 0.0), tl.load(right + first + column, inside, 0.0)
    tl.store(out + 2 * first + column, normed(x.to(tl.float32), left_weight, left_eps, column, WIDTH), inside)
    tl.store(out + 2 * first + WIDTH + column, normed(y.to(tl.float32), right_weight, right_eps, column, WIDTH), inside)


def rescore(logits: Tensor, x: Tensor, head: Matrix, tuning: Tuning) -> None:
    samples, vocabulary = logits.shape
    launch(
        _rescore, (samples, RESCORED.value // LANES.value), logits,
        x=x, data=head.data, scales=head.scales, zeros=head.zeros,  # [samples, hidden] and [vocabulary, hidden]
        VOCABULARY=vocabulary, WIDTH=head.columns, BITS=head.bits, FP8=head.fp8, GROUP=head.group,
        SCAN=min(1024, power_of_two(cdiv(vocabulary, RESCORED.value))), DEPTH=min(1024, power_of_two(head.columns)),
        BLOCK_ROWS=head.block_rows, **layout_arguments(head), num_warps=8, launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit
def _rescore(
    logits, x, data, scales, zeros, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr,
    FP8: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, SCAN: tl.constexpr, DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """Recomputes some of a sample's largest logits with the exact head.

    Lane i has the token ids that equal i modulo RESCORED, and rescores the best of them, which avoids a top-k.
    """
    await_inputs()
    sample, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    logits += sample * VOCABULARY
    best, token = tl.full([LANES], float("-inf"), tl.float32), lane
    for first in range(0, VOCABULARY, SCAN * RESCORED):
        ids = first + tl.arange(0, SCAN)[:, None] * RESCORED + lane[None, :]
        values = tl.load(logits + ids, ids < VOCABULARY, float("-inf")).to(tl.float32)
        peak = tl.max(values, 0)
        token = tl.where(peak > best, tl.min(tl.where(values == peak[None, :], ids, VOCABULARY), 0), token)
        best = tl.maximum(best, peak)

    real = token < VOCABULARY
    total = tl.zeros([LANES, DEPTH], tl.float32)
    for first in range(0, WIDTH, DEPTH):
        column = first + tl.arange(0, DEPTH)[None, :]
        inside = real[:, None] & (column < WIDTH)
        row = token[:, None]
        if LAYOUT is None:
            weights = matrix_items(data, scales, zeros, row, column, inside, WIDTH, BITS, FP8, GROUP, BLOCK_ROWS)
        else:
            weights = block_weights(data, tl.minimum(row, VOCABULARY - 1), first // DEPTH, LAYOUT, UPCAST, DEPTH)
        weights = tl.where(inside, weights, 0.0)
        total += weights * tl.load(x + sample * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(logits + token, tl.sum(total, 1), real)
