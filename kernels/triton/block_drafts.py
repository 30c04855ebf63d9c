"""A block drafter's own kernels: its batch, and DFlash 2's convolution and selector. Each is one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.rowwise import COLUMNS
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Convolution, Selector

BEGIN_TOKENS = 128


def begin_block(batch: Batch, tokens: int, mask_token: int, tuning: Tuning) -> tuple[Tensor, Tensor, Tensor]:
    token, row, logits_indices = (batch.token.new_empty(tokens) for _ in range(3))
    launch(
        _begin_block, (cdiv(tokens, BEGIN_TOKENS),),
        token, block_rows=row, logits_indices=logits_indices, tokens=batch.token, rows=batch.row,  # [tokens]
        offsets=batch.offset, counts=batch.count,  # [rows]
        size=tokens, decode_rows=batch.decode_rows, mask_token=mask_token, BLOCK=BEGIN_TOKENS, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return token, row, logits_indices


@triton.jit(do_not_specialize=["size", "decode_rows", "mask_token"])
def _begin_block(
    block_tokens, block_rows, logits_indices, tokens, rows, offsets, counts, size, decode_rows, mask_token,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Builds the drafter's input from the step's batch: each decode row's first token, and then mask tokens."""
    await_inputs()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    row = tl.load(rows + at, inside, -1)
    decoding = (row >= 0) & (row < decode_rows)
    index_in_row = at - tl.load(offsets + row, decoding, 0)
    real = decoding & (index_in_row < tl.load(counts + row, decoding, 0))
    masked = real & (index_in_row > 0)
    tl.store(block_tokens + at, tl.where(masked, mask_token, tl.load(tokens + at, real, 0)), inside)
    tl.store(block_rows + at, tl.where(real, row, -1), inside)
    # The sampler writes its result after the token that it is given, so a mask names the token before it.
    tl.store(logits_indices + at, tl.where(masked, at - 1, -1), inside)


def convolve(
    x: Tensor, offsets: Tensor, layer: Convolution, token_rows: Tensor, add_to: Tensor | None, tuning: Tuning
) -> Tensor:
    (taps, width), out = layer.base.shape, torch.empty_like(x) if add_to is None else add_to
    launch(
        _convolve, (len(x), cdiv(width, COLUMNS)),
        x, offsets=offsets, base=layer.base, rows=token_rows, out=out, side=layer.side,
        WIDTH=width, TAPS=taps, GROUPS=offsets.shape[1] // (2 * taps), ADD=add_to is not None, BLOCK=COLUMNS,
        launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["side"])
def _convolve(
    x, offsets, base, rows, out, side,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, GROUPS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes some columns of one token of a causal, depthwise convolution whose weights differ for each token.

    A weight is `base` [TAPS, WIDTH] plus the token's entry of `offsets` [tokens, 2, TAPS, GROUPS], which a group of
    columns shares. `side` is 0 for the convolution before a block, and 1 for the one after it.
    """
    await_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, row = column < WIDTH, tl.load(rows + token)
    own_offsets = offsets + (token * 2 + side) * (TAPS * GROUPS) + column // (WIDTH // GROUPS)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(base + tap * WIDTH + column, inside, 0.0)
        weight += tl.load(own_offsets + tap * GROUPS, inside, 0.0).to(tl.float32)
        in_row = (token >= tap) & (tl.load(rows + tl.maximum(token - tap, 0)) == row)
        total += weight * tl.load(x + (token - tap) * WIDTH + column, inside & in_row, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(out + token * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)


def select_drafts(
    logits: Tensor, candidates: Tensor, projected: Tensor, selector: Selector, batch: Batch, tuning: Tuning
) -> None:
    top_k, rank = candidates.shape[1], projected.shape[1]
    launch(
        _select, (batch.decode_rows,),
        logits, candidates=candidates, projected=projected,  # [tokens, top_k], [tokens, top_k] and [tokens, rank]
        predecessor=selector.predecessor, successor=selector.successor,  # [vocabulary, rank]
        tokens=batch.token, offsets=batch.offset, counts=batch.count,
        TOP_K=top_k, RANK=rank, PADDED_TOP_K=power_of_two(top_k), PADDED_RANK=power_of_two(rank), num_stages=1,
        launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit
def _select(
    logits, candidates, projected, predecessor, successor, tokens, offsets, counts,
    TOP_K: tl.constexpr, RANK: tl.constexpr, PADDED_TOP_K: tl.constexpr, PADDED_RANK: tl.constexpr,
):  # fmt: skip
    """Chooses one row's drafts from left to right, each by its logit plus how well it follows the token before it.

    Even if the scores are NaN, a draft is one of its candidates or 0.
    """
    await_inputs()
    offset, count = tl.load(offsets + tl.program_id(0)), tl.load(counts + tl.program_id(0))
    previous = tl.load(tokens + offset, count > 1, 0).to(tl.int64)
    lane, column = tl.arange(0, PADDED_TOP_K), tl.arange(0, PADDED_RANK)
    listed, inside = lane < TOP_K, column < RANK
    for token in range(offset + 1, offset + count):
        ids = tl.load(candidates + token * TOP_K + lane, listed, 0)
        codes = tl.load(successor + ids[:, None] * RANK + column[None, :], inside[None, :], 0.0).to(tl.float32)
        context = tl.load(predecessor + previous * RANK + column, inside, 0.0).to(tl.float32)
        context *= tl.load(projected + token * RANK + column, inside, 0.0).to(tl.float32)
        scores = tl.load(logits + token * TOP_K + lane, listed, float("-inf")).to(tl.float32)
        scores += tl.sum(codes * context[None, :], 1)
        previous = tl.max(tl.where(scores == tl.max(scores), ids, 0))
        tl.store(tokens + token, previous.to(tl.int32))
