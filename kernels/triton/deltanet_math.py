"""The gates and elementwise functions that DeltaNet's decode and prefill kernels share."""

import math

import triton
import triton.language as tl

from pagemill.kernels.layout import FLOAT16_MAX
from pagemill.kernels.reference.deltanet import L2_EPS

HALF_MAX = tl.constexpr(FLOAT16_MAX)
LOG2_E = tl.constexpr(math.log2(math.e))
UNIT_EPS = tl.constexpr(L2_EPS)


@triton.jit
def half(x):
    """Converts to float16, clamping instead of overflowing."""
    if x.dtype != tl.float16:
        x = tl.clamp(x, -HALF_MAX, HALF_MAX, tl.PropagateNan.ALL).to(tl.float16)
    return x


@triton.jit
def silu(x):
    """Computes SiLU in half the instructions of `tl.sigmoid`, whose exponential and division handle denormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return x * root * root


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + UNIT_EPS)[:, None]


@triton.jit
def gates(a, b, rate, dt_bias):
    """Returns the logarithm of the decay, and beta."""
    x = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    # This is log1p(small), by its series for small values: `1 + small` would lose digits that a large rate amplifies.
    rest = tl.where(small < 2**-6, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return rate * (tl.maximum(x, 0.0) + rest), tl.sigmoid(b.to(tl.float32))
