"""Long-context prefill: cuDNN computes a chunk's attention to its prefix, over gathered KV blocks.

cuDNN builds a kernel for each new shape, which takes longer than a step. So it is only ever given one shape, and the
chunk is covered with tiles of that shape. `attention.py` resumes from the result, over the remaining keys.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Chunk, Pool, Slots
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton.dequant_ptx import kv_upcast_ptx
from pagemill.kernels.triton.e4m3 import upcast_kv
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning

BLOCK = tl.constexpr(BLOCK_TOKENS)
LOG2_E = tl.constexpr(math.log2(math.e))
# cuDNN is used only if this share of the tiles' queries is needed. The last tile repeats some of the previous one's.
MIN_UTILISATION = 0.85
# torch caches a null plan for a shape that cuDNN refuses, and a second call would crash on it, so refusals are kept.
_refusals: list[str] = []


class Unsupported(RuntimeError):
    """cuDNN has no attention kernel for this GPU, or for heads of this shape."""


class Partial(NamedTuple):
    """The result of attention over the first `keys` positions."""

    keys: int
    mean: Tensor  # float32 [chunk tokens, heads, head_dim]
    log_sum: Tensor  # float32 [chunk tokens, heads]: the scores' log-sum-exp, in base 2


def cudnn_keys(start: int, count: int, tuning: Tuning) -> int:
    """Returns how many of a chunk's keys cuDNN covers."""
    if tuning.long_context is None:
        return 0
    queries, keys = tuning.long_context
    return start // keys * keys if count >= max(queries, MIN_UTILISATION * cdiv(count, queries) * queries) else 0


def attend_prefix(queries: Tensor, chunk: Chunk, layer: int, slots: Slots, pool: Pool, tuning: Tuning) -> Partial:
    assert tuning.long_context is not None
    (tile, slab), (_, heads, dim), kv_heads = tuning.long_context, queries.shape, pool.layout.kv_heads
    mean = queries.new_empty((chunk.count, heads, dim), dtype=torch.float32)
    partial = Partial(cudnn_keys(chunk.start, chunk.count, tuning), mean, mean.new_empty(mean.shape[:2]))
    gathered = queries.new_empty((2, 1, kv_heads, slab, dim))
    for first_key in range(0, partial.keys, slab):
        launch(
            _gather, (slab // BLOCK_TOKENS, 2 * kv_heads), gathered,
            pool=pool.kv_items, block_items=pool.kv_items.stride(0), layer=layer, tables=slots.kv_blocks,
            entry=chunk.slot * slots.kv_blocks.stride(0) + first_key // BLOCK_TOKENS,
            KV_HEADS=kv_heads, DIM=dim, UPCAST=kv_upcast_ptx(pool.layout.fp8_kv, queries.dtype),
            num_warps=8, launch_pdl=tuning.pdl,
        )  # fmt: skip
        for first in range(0, chunk.count, tile):
            fresh = min(tile, chunk.count - first)
            end = chunk.offset + first + fresh
            # The slice comes first so that no stride depends on the batch, since cuDNN treats strides as part of a
            # shape.
            found, log_sum = _dense_attention(queries[end - tile : end][None].transpose(1, 2), *gathered)
            launch(
                _merge, (fresh,), mean,
                log_sums=partial.log_sum, first=first, found=found, found_log_sums=log_sum, skipped=tile - fresh,
                merging=int(first_key > 0), HEADS=heads, DIM=dim, LANES=power_of_two(heads),
                HEAD_STRIDE=found.stride(1), TOKEN_STRIDE=found.stride(2),
                SUM_HEAD_STRIDE=log_sum.stride(1), SUM_TOKEN_STRIDE=log_sum.stride(2), launch_pdl=tuning.pdl,
            )  # fmt: skip
    return partial


def _dense_attention(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Unmasked attention on [1, heads, tokens, head_dim]. torch's public function does not return the log-sum-exp."""
    if queries.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, keys, values)
    if not _refusals:
        try:
            return torch.ops.aten._scaled_dot_product_cudnn_attention(queries, keys, values, None, True)[:2]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _refusals.append(str(error))
    raise Unsupported(_refusals[0])


@triton.jit(do_not_specialize=["layer", "entry"])
def _gather(
    out, pool, block_items, layer, tables, entry, KV_HEADS: tl.constexpr, DIM: tl.constexpr, UPCAST: tl.constexpr
):
    await_inputs()
    # A part is one head's keys or one head's values.
    index, part = tl.program_id(0), tl.program_id(1)
    block, item = tl.load(tables + entry + index).to(tl.int64), tl.arange(0, BLOCK * DIM)
    items = tl.load(pool + block * block_items + (layer * 2 * KV_HEADS + part) * (BLOCK * DIM) + item)
    tl.store(out + (part * tl.num_programs(0) + index) * (BLOCK * DIM) + item, upcast_kv(items, UPCAST, out))


@triton.jit(do_not_specialize=["first", "skipped", "merging"])
def _merge(
    means, log_sums, first, found, found_log_sums, skipped, merging,
    HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    SUM_HEAD_STRIDE: tl.constexpr, SUM_TOKEN_STRIDE: tl.constexpr,
):  # fmt: skip
    await_inputs()
    head, d, source = tl.arange(0, LANES)[:, None], tl.arange(0, DIM)[None, :], skipped + tl.program_id(0)
    real, at = head < HEADS, (first + tl.program_id(0)).to(tl.int64) * HEADS + head
    mean = tl.load(found + source * TOKEN_STRIDE + head * HEAD_STRIDE + d, real, 0.0).to(tl.float32)
    log_sum = LOG2_E * tl.load(found_log_sums + source * SUM_TOKEN_STRIDE + head * SUM_HEAD_STRIDE, real, 0.0)
    if merging != 0:
        earlier = tl.load(log_sums + at, real, 0.0)
        top = tl.maximum(earlier, log_sum)
        old, new = tl.exp2(earlier - top), tl.exp2(log_sum - top)
        mean = (old * tl.load(means + at * DIM + d, real, 0.0) + new * mean) / (old + new)
        log_sum = top + tl.log2(old + new)
        # Several warps read each `earlier`, so all must finish before one overwrites it.
        tl.debug_barrier()
    tl.store(means + at * DIM + d, mean, real)
    tl.store(log_sums + at, log_sum, real)
