"""Addresses and arithmetic that DeltaNet's decode and prefill kernels share."""

import math

import triton
import triton.language as tl

from pagemill.kernels.layout import ALIGN_WORDS, FLOAT16_MAX
from pagemill.kernels.reference.deltanet import L2_EPS

ALIGN = tl.constexpr(ALIGN_WORDS)
HALF_MAX = tl.constexpr(FLOAT16_MAX)
LOG2_E = tl.constexpr(math.log2(math.e))
UNIT_EPS = tl.constexpr(L2_EPS)


@triton.jit
def piece(words, table, word, BLOCK_WORDS: tl.constexpr):
    """Where `word` of a sequence's state lies in the pool."""
    block = tl.load(table + word // BLOCK_WORDS).to(tl.int64)
    return words + tl.multiple_of(block * BLOCK_WORDS + word % BLOCK_WORDS, ALIGN)


@triton.jit
def state_items(words, STATE_BYTES: tl.constexpr):
    """A pointer to a matrix, in the state's dtype."""
    if STATE_BYTES == 2:
        words = words.to(tl.pointer_type(tl.float16))
    return words


@triton.jit
def half(x):
    """To float16, saturating."""
    if x.dtype != tl.float16:
        x = tl.clamp(x, -HALF_MAX, HALF_MAX, tl.PropagateNan.ALL).to(tl.float16)
    return x


@triton.jit
def as_stored(x, STATE_BYTES: tl.constexpr):
    """float32 `x` in the state's dtype."""
    if STATE_BYTES == 2:
        x = half(x)
    return x


@triton.jit
def load_update(updates, entry, d, mask, DIM: tl.constexpr, STATE_BYTES: tl.constexpr):
    """Channels `d` of a log entry's key and corrected value, in the state's dtype. Zeros where `mask` is false."""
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
    """The convolution's inputs at `position`, through a pointer of the same type as `like`."""
    return aux.to(like.dtype) + position % CONV_LEN * (3 * DIM)


@triton.jit
def silu(x):
    """In half the instructions of `tl.sigmoid`, whose exponential and division take care over denormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return x * root * root


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + UNIT_EPS)[:, None]


@triton.jit
def gates(a, b, rate, dt_bias):
    """The logarithm of the decay, and beta."""
    x = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the digits that a large rate brings back.
    rest = tl.where(small < 2**-6, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return rate * (tl.maximum(x, 0.0) + rest), tl.sigmoid(b.to(tl.float32))
