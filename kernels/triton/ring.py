"""Finds an attention layer's keys and values, which are in the KV blocks or, for a sliding layer, in a ring."""

from typing import Any

import triton
import triton.language as tl

from pagemill.kernels.batch import Slots
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.weights import Attention

BLOCK = tl.constexpr(BLOCK_TOKENS)
# These arguments are None for a layer without a ring, which removes their code from a kernel.
RING_ARGUMENTS = ["ring_first", "ring_pages", "ring_stride", "block_pages"]


def table_arguments(layer: Attention, slots: Slots) -> dict[str, Any]:
    ring = layer.ring
    tables = slots.state_blocks if ring else slots.kv_blocks
    values = (ring.first, ring.pages, ring.stride, ring.block_pages) if ring else (None,) * len(RING_ARGUMENTS)
    return {"block_tables": tables, "table_width": tables.stride(0), **dict(zip(RING_ARGUMENTS, values))}


@triton.jit
def ring_page(table, position, ring_first, ring_pages, ring_stride, block_pages, block_items, PAGE: tl.constexpr):
    """Returns the offset in the pool of the page that holds `position`. A page has PAGE items."""
    page = ring_first + position // BLOCK % ring_pages * ring_stride
    return tl.load(table + page // block_pages).to(tl.int64) * block_items + page % block_pages * PAGE
