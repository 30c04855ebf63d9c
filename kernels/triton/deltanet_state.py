"""Addresses, loads and stores of a sequence's DeltaNet state in the pool: matrix, conv state and update buffer."""

import triton
import triton.language as tl

from pagemill.kernels.layout import ALIGN_WORDS
from pagemill.kernels.triton.deltanet_math import half

ALIGN = tl.constexpr(ALIGN_WORDS)


@triton.jit
def piece(words, table, word, BLOCK_WORDS: tl.constexpr):
    """Returns the pool address of the 4-byte word at offset `word` in a sequence's state, using its block table."""
    block = tl.load(table + word // BLOCK_WORDS).to(tl.int64)
    return words + tl.multiple_of(block * BLOCK_WORDS + word % BLOCK_WORDS, ALIGN)


@triton.jit
def state_items(words, STATE_BYTES: tl.constexpr):
    """Casts a pointer into the pool to the state's dtype."""
    if STATE_BYTES == 2:
        words = words.to(tl.pointer_type(tl.float16))
    return words


@triton.jit
def as_stored(x, STATE_BYTES: tl.constexpr):
    """Converts float32 `x` to the state's dtype."""
    if STATE_BYTES == 2:
        x = half(x)
    return x


@triton.jit
def load_update(updates, entry, d, mask, DIM: tl.constexpr, STATE_BYTES: tl.constexpr):
    """Loads channels `d` of a buffered update's key and corrected value, or zeros where `mask` is false."""
    other: tl.constexpr = None if mask is None else 0.0
    if STATE_BYTES == 2:
        pair = tl.load(updates + entry * DIM + d, mask=mask, other=other).to(tl.int32, bitcast=True)
        key = pair.to(tl.int16).to(tl.float16, bitcast=True)
        correction = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        at = updates + entry * (2 * DIM) + d
        key, correction = tl.load(at, mask=mask, other=other), tl.load(at + DIM, mask=mask, other=other)
    return key, correction


@triton.jit
def store_update(updates, entry, d, key, correction, mask, DIM: tl.constexpr, STATE_BYTES: tl.constexpr):
    if STATE_BYTES == 2:
        low = half(key).to(tl.uint16, bitcast=True).to(tl.uint32)
        high = half(correction).to(tl.uint16, bitcast=True).to(tl.uint32)
        tl.store(updates + entry * DIM + d, (high << 16 | low).to(tl.float32, bitcast=True), mask=mask)
    else:
        tl.store(updates + entry * (2 * DIM) + d, key, mask=mask)
        tl.store(updates + entry * (2 * DIM) + DIM + d, correction, mask=mask)


@triton.jit
def conv_at(aux, position, like, CONV_LEN: tl.constexpr, DIM: tl.constexpr):
    """Returns the address of the conv state's entry for `position`, as a pointer of the same type as `like`."""
    return aux.to(like.dtype) + position % CONV_LEN * (3 * DIM)
