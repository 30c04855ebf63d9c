"""Paged attention, one row at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.reference.dense import rms_norm
from pagemill.kernels.reference.rows import real_rows
from pagemill.kernels.weights import FP8_MAX, Attention, Norm

# Queries are processed in groups with at most this many scores, which bounds the memory at any context length.
SCORE_ITEMS = 2**24
# The cuDNN backend is left out, because it builds a new plan for each length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def prologue(qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
    queries, _, keys, values = _split(qkv, layer, pool)
    angles = layer.rotary[batch.position.long()] if batch.angles is None else batch.angles
    keys = _rotated(keys, layer.key_norm, angles)
    real = batch.row >= 0
    if layer.ring:
        # A chunk that is longer than the ring writes only its last tokens.
        ends = (batch.start + batch.count)[batch.row.long()]
        real &= batch.position >= ends - layer.ring.pages * BLOCK_TOKENS
    position = batch.position[real].long()
    block, page = pages_of(layer, slots, batch.slot[batch.row[real].long()].long(), position)
    new = torch.stack((keys, values.float()), 1)[real]
    new = new.clamp(-FP8_MAX, FP8_MAX) if pool.layout.fp8_kv else new
    pool.kv[block, page, :, :, position % BLOCK_TOKENS] = new.to(pool.kv.dtype)
    return _rotated(queries, layer.query_norm, angles).to(qkv.dtype).contiguous()


def attend(queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
    out = torch.zeros_like(queries, dtype=torch.float32)
    grouped = queries.float().unflatten(1, (pool.layout.kv_heads, -1)) * pool.layout.head_dim**-0.5
    for row in real_rows(batch):
        lowest = max(row.start - layer.ring.window + 1, 0) if layer.ring else layer.first_position
        positions = torch.arange(lowest, row.start + row.size, device=queries.device)
        blocks, pages = pages_of(layer, slots, row.slot, positions)
        keys, values = pool.kv[blocks, pages, :, :, positions % BLOCK_TOKENS].float().unbind(1)
        stride = max(1, SCORE_ITEMS // (layer.heads * (row.start + row.size)))
        for first in range(row.offset, row.offset + row.size, stride):
            part = slice(first, min(first + stride, row.offset + row.size))
            scores = torch.einsum("thgd,shd->thgs", grouped[part], keys)
            distances = batch.position[part, None, None, None] - positions
            if layer.causal:
                scores.masked_fill_(distances < 0, -torch.inf)
            if layer.ring:
                scores.masked_fill_(distances >= layer.ring.window, -torch.inf)
            weights = scores.softmax(-1)
            out[part] = torch.einsum("thgs,shd->thgd", weights, values).flatten(1, 2)
    if layer.gated:
        out *= _split(qkv, layer, pool)[1].float().sigmoid()
    return out.flatten(1).to(queries.dtype)


def pages_of(layer: Attention, slots: Slots, slot: Tensor | int, position: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first two indices into `Pool.kv` for each position."""
    index, ring = position // BLOCK_TOKENS, layer.ring
    if ring is None:
        return slots.kv_blocks[slot, index].long(), torch.full_like(index, layer.layer)
    page = ring.first + index % ring.pages * ring.stride
    return slots.state_blocks[slot, page // ring.block_pages].long(), page % ring.block_pages


def attend_to_all(qkv: Tensor, queries: slice) -> Tensor:
    with sdpa_kernel(BACKENDS):
        return F.scaled_dot_product_attention(qkv[:1, :, queries], qkv[1:2], qkv[2:])[0].transpose(0, 1).flatten(1)


def _split(qkv: Tensor, layer: Attention, pool: Pool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the queries, gates, keys and values, each [tokens, heads, head_dim]."""
    step, kv_heads = 2 if layer.gated else 1, pool.layout.kv_heads
    heads = qkv.unflatten(1, (-1, pool.layout.head_dim))
    mixed, keys, values = heads.split((step * layer.heads, kv_heads, kv_heads), 1)
    return mixed[:, ::step], mixed[:, 1::step], keys, values


def _rotated(x: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
    x = x.float() if norm is None else rms_norm(x, norm)
    cos, sin = angles[:, :, None].unbind(1)
    pairs = cos.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)
