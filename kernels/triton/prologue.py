"""One launch before attention applies the query and key norms and RoPE, and writes keys and values to the pool."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton.e4m3 import to_e4m3
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.ring import RING_ARGUMENTS, ring_page, table_arguments
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Attention

BLOCK = tl.constexpr(BLOCK_TOKENS)


def attention_prologue(qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning) -> Tensor:
    kv_heads, dim = pool.layout.kv_heads, pool.layout.head_dim
    queries = qkv.new_empty(batch.tokens, layer.heads, dim)
    group = layer.heads // kv_heads
    padded_group = power_of_two(max(group, 1))
    query_norm, query_eps = (layer.query_norm.weight, layer.query_norm.eps) if layer.query_norm else (None, 0.0)
    key_norm, key_eps = (layer.key_norm.weight, layer.key_norm.eps) if layer.key_norm else (None, 0.0)
    launch(
        rotate_and_keep, (batch.tokens, kv_heads),
        qkv,  # [tokens, queries (with their gates) | keys | values]
        queries=queries if group else None,  # [tokens, heads, head_dim]
        query_norm=query_norm, query_eps=query_eps, key_norm=key_norm, key_eps=key_eps,
        rotary=layer.rotary if batch.angles is None else batch.angles, BY_TOKEN=batch.angles is not None,
        token_rows=batch.row, positions=batch.position, row_slots=batch.slot, **table_arguments(layer, slots),
        starts=batch.start if layer.ring else None, counts=batch.count if layer.ring else None,
        pool=pool.kv_items, block_items=pool.kv_items.stride(0), layer=layer.layer,
        KV_HEADS=kv_heads, GROUP=group, PADDED_GROUP=padded_group, DIM=dim, PAIRS=layer.rotary.shape[2],
        GATED=layer.gated, num_warps=cdiv(padded_group * dim, 1024), launch_pdl=tuning.pdl,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["table_width", "layer", *RING_ARGUMENTS])
def rotate_and_keep(
    qkv, queries, query_norm, query_eps, key_norm, key_eps, rotary,
    token_rows, positions, row_slots, block_tables, table_width, pool, block_items, layer,
    starts, counts, ring_first, ring_pages, ring_stride, block_pages,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    GATED: tl.constexpr, BY_TOKEN: tl.constexpr,
):  # fmt: skip
    """Handles one token's key and value in one KV head, and the queries of that head's group.

    `rotary` is indexed by position, or with BY_TOKEN (for M-RoPE) by the token's index in the batch.
    """
    await_inputs()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, position = tl.load(token_rows + token), tl.load(positions + token)
    if row < 0:
        return
    table = block_tables + tl.load(row_slots + row) * table_width
    if ring_pages is None:
        block = tl.load(table + position // BLOCK)
    # A chunk that is longer than the ring writes only its last tokens.
    elif position < tl.load(starts + row) + tl.load(counts + row) - ring_pages * BLOCK:
        return
    angles = rotary + (token if BY_TOKEN else position.to(tl.int64)) * (2 * PAIRS)
    STEP: tl.constexpr = 2 if GATED else 1
    d = tl.arange(0, DIM)[None, :]
    qkv += token * (KV_HEADS * (STEP * GROUP + 2) * DIM)

    key_at = qkv + (KV_HEADS * STEP * GROUP + head) * DIM
    value = tl.load(key_at + KV_HEADS * DIM + d)
    key = _rotated(key_at, key_norm, key_eps, angles, DIM, PAIRS)
    if GROUP > 0:
        member = tl.arange(0, PADDED_GROUP)[:, None]
        heads = head * GROUP + tl.minimum(member, GROUP - 1)
        query = _rotated(qkv + heads * (STEP * DIM), query_norm, query_eps, angles, DIM, PAIRS)
        tl.store(queries + (token * (KV_HEADS * GROUP) + heads) * DIM + d, query, mask=member < GROUP)

    if ring_pages is None:
        page_at = block.to(tl.int64) * block_items
    else:
        page_at = ring_page(
            table, position, ring_first, ring_pages, ring_stride, block_pages, block_items, 2 * KV_HEADS * BLOCK * DIM
        )
    slot = pool + page_at + ((layer * 2 * KV_HEADS + head) * BLOCK + position % BLOCK) * DIM
    if pool.dtype.element_ty == tl.uint8:
        key, value = to_e4m3(key), to_e4m3(value.to(tl.float32))
    tl.store(slot + d, key)
    tl.store(slot + KV_HEADS * BLOCK * DIM + d, value)


@triton.jit
def _rotated(heads, norm, eps, angles, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """Applies the norm and RoPE to the head, or column of heads, that `heads` points at -> float32 [heads, DIM]."""
    d = tl.arange(0, DIM)[None, :]
    rotates, across = d < 2 * PAIRS, (d + PAIRS) % (2 * PAIRS)
    x = tl.load(heads + d).to(tl.float32)
    partner = tl.load(heads + across, mask=rotates, other=0.0).to(tl.float32)
    cos = tl.load(angles + d % PAIRS, mask=rotates, other=1.0)
    sin = tl.load(angles + PAIRS + d % PAIRS, mask=rotates, other=0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= scale * tl.load(norm + d)
        partner *= scale * tl.load(norm + across, mask=rotates, other=0.0)
    return x * cos + partner * tl.where(d < PAIRS, -sin, sin)
