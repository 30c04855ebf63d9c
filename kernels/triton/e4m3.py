"""Converts to and from FP8 (E4M3) held as plain bytes, on any GPU. Triton's own FP8 type needs sm_89."""

import triton
import triton.language as tl

from pagemill.kernels.weights import FP8_MAX

LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def e4m3(codes):
    """Converts E4M3 bytes held in int32 to float32. The two NaN codes are read as finite numbers."""
    return ((codes & 128) << 24 | (codes & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def to_e4m3(x):
    """Converts float32 to E4M3 bytes, rounding to nearest even and saturating."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # After adding 2**14, the last mantissa bit has the value 2**-9, which is E4M3's subnormal step.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    code = tl.where(x == x, tl.where(size < 2.0**-6, subnormal, normal), 127)
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8)


@triton.jit
def upcast_kv(items, UPCAST: tl.constexpr, out):
    """Converts keys or values from `Pool.kv_items` to the type that `out` points to, exactly.

    UPCAST comes from `kv_upcast_ptx`. The assembly is marked impure, so that it stays next to the 16-byte loads. Triton
    would otherwise move it to the tensor cores' operands, and load those a byte at a time.
    """
    if UPCAST is not None:
        items = tl.inline_asm_elementwise(UPCAST, "=r,=r,r", [items], out.dtype.element_ty, False, 4)
    elif items.dtype == tl.uint8:
        items = e4m3(items.to(tl.int32))
    return items
