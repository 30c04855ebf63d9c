"""PTX that turns packed codes into 16-bit floats exactly, two at a time.

A GPU's conversion instructions are slow, and an SM keeps up with memory in int4 only if it spends under five
instructions on each weight. So a code's bits are placed in a float's mantissa, and one multiply-add removes the offset.
All of it runs on sm_80.
"""

import struct
from functools import cache, partial

import torch

from pagemill.kernels.weights import MatrixFormat

# These are truth tables for `lop3`: (a & b) | c, and (a & b) ^ c.
AND_OR, AND_XOR = "0xea", "0x6a"


@cache
def upcast_ptx(format: MatrixFormat, dtype: torch.dtype) -> str:
    """Converts the four bytes of the last operand to `code - Matrix.middle`. int4 gives low nibbles, then high ones."""
    half, fp8 = dtype == torch.float16, format is MatrixFormat.FP8
    fma = f"fma.rn.{'f16x2' if half else 'bf16x2'} a, a, factor, b"
    # The last mantissa bit of `base` has the value 1, so ORing a code into it gives base + code.
    base, factor = 1024 if half else 128, 1.0
    # E4M3's sign, exponent and mantissa, shifted into place, give its value divided by a power of two.
    if fp8:
        factor = 2.0**8 if half else 2.0**120
    twice = partial(_twice, dtype=dtype)
    lines = [".reg .b32 a, b, bytes, shifted, factor", ".reg .b16 low<4>, high<4>", f"mov.b32 factor, {twice(factor)}"]
    lines.append(f"mov.b32 b, {twice(0.0 if fp8 else -base - 2.0 ** (format.bits - 1))}")
    if format is MatrixFormat.INT4:
        lines.append("shr.b32 shifted, $4, 4")
        for byte in range(4):
            lines += [f"prmt.b32 a, $4, shifted, 0x0{4 + byte}0{byte}"]
            lines += [f"lop3.b32 a, a, 0x000f000f, {twice(base)}, {AND_OR}"]
            lines += [fma, f"mov.b32 {{low{byte}, high{byte}}}, a"]
        # The caller interleaves the nibbles again, so ptxas removes both moves.
        pairs = ("low0, low1", "low2, low3", "high0, high1", "high2, high3")
        return _block(lines + [f"mov.b32 ${index}, {{{pair}}}" for index, pair in enumerate(pairs)])

    # The input is copied, because the first output may be given the same register.
    lines.append("mov.b32 bytes, $2")
    for first in (0, 2):
        if fp8:
            # Each byte goes into a 16-bit half, with its sign extended.
            lines += [f"prmt.b32 a, bytes, 0, 0x{9 + first:x}{1 + first}{8 + first:x}{first}"]
            lines += [f"shl.b32 a, a, {7 if half else 4}", f"and.b32 a, a, {'0xbf80bf80' if half else '0x87f087f0'}"]
        elif half:
            lines += [f"prmt.b32 a, bytes, {twice(base)}, 0x5{1 + first}5{first}"]
        # bfloat16's mantissa holds seven bits. The code's eighth bit decides whether 256 or 128 is subtracted.
        else:
            lines += [f"prmt.b32 a, bytes, 0, 0x4{1 + first}4{first}"]
            lines += [f"lop3.b32 b, a, 0x00800080, {twice(-256)}, {AND_XOR}"]
            lines += [f"lop3.b32 a, a, 0x007f007f, {twice(base)}, {AND_OR}"]
        lines += [fma, f"mov.b32 ${first // 2}, a"]
    return _block(lines)


def kv_upcast_ptx(fp8: bool, dtype: torch.dtype) -> str | None:
    """Returns the PTX that upcasts FP8 KV, or None if the KV is not FP8 or is wanted as float32."""
    return upcast_ptx(MatrixFormat.FP8, dtype) if fp8 and dtype.itemsize == 2 else None


@cache
def ones_ptx(format: MatrixFormat, dtype: torch.dtype) -> str:
    """Like `upcast_ptx`, but gives 1 for every code. A constant would get a different layout from the upcast codes, and
    Triton does not prefetch an operand that is multiplied in two layouts."""
    return _block([f"mov.b32 ${index}, {_twice(1, dtype)}" for index in range(16 // format.bits)])


def _twice(value: float, dtype: torch.dtype) -> str:
    """Returns a 32-bit literal that holds `value` in both halves."""
    half = struct.pack(">e", value) if dtype == torch.float16 else struct.pack(">f", value)[:2]
    return f"0x{half.hex() * 2}"


def _block(lines: list[str]) -> str:
    return "{ " + "; ".join(lines) + "; }"
