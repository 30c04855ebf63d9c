"""To and from FP8 (E4M3) as plain bytes, on every card. Triton's own type for it needs sm_89."""

import triton
import triton.language as tl

from pagemill.kernels.weights import FP8_MAX

LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def e4m3(codes):
    """int32 bytes -> float32. The two codes for NaN read as numbers."""
    return ((codes & 128) << 24 | (codes & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def to_e4m3(x):
    """float32 -> uint8: the nearest code, the even one at a tie, and the largest for anything beyond it."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # beside 2**14, the last bit is worth 2**-9
    code = tl.where(x == x, tl.where(size < 2.0**-6, subnormal, normal), 127)
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8)


@triton.jit
def upcast_kv(items, UPCAST: tl.constexpr, out):
    """Keys or values as `Pool.kv_items` has them -> the type that `out` points to, exactly.

    Called impure, it stays where the bytes were loaded 16 at a time. Triton would otherwise
    move it to the tensor cores' operands, and fetch those a byte at a time.
    """
    if UPCAST is not None:
        items = tl.inline_asm_elementwise(UPCAST, "=r,=r,r", [items], out.dtype.element_ty, False, 4)
    elif items.dtype == tl.uint8:
        items = e4m3(items.to(tl.int32))
    return items
