"""PTX that turns packed codes into 16-bit floats exactly, two at a time.

A GPU converts numbers on a slow unit, and in int4 a multiprocessor has time for under five instructions a weight. So
a code's bits are placed in a float's, and one multiply-add takes away what that adds. All of it runs on sm_80.
"""

import struct
from functools import cache, partial

import torch

AND_OR, AND_XOR = "0xea", "0x6a"  # as truth tables for `lop3`


@cache
def upcast_ptx(bits: int, fp8: bool, dtype: torch.dtype) -> str:
    """From four bytes in the last operand to their codes less `Matrix.middle`; in int4, low nibbles and high."""
    half = dtype == torch.float16
    fma = f"fma.rn.{'f16x2' if half else 'bf16x2'} a, a, factor, b"
    # A code that is put into the last bits of this number is added to it.
    base, factor = 1024 if half else 128, 1.0
    if fp8:  # E4M3's sign, exponent and mantissa, moved into place, are its value over a power of two
        factor = 2.0**8 if half else 2.0**120
    twice = partial(_twice, dtype=dtype)
    lines = [".reg .b32 a, b, bytes, shifted, factor", ".reg .b16 low<4>, high<4>", f"mov.b32 factor, {twice(factor)}"]
    lines.append(f"mov.b32 b, {twice(0.0 if fp8 else -base - 2.0 ** (bits - 1))}")
    if bits == 4:
        lines.append("shr.b32 shifted, $4, 4")
        for byte in range(4):
            lines += [f"prmt.b32 a, $4, shifted, 0x0{4 + byte}0{byte}"]
            lines += [
                f"lop3.b32 a, a, 0x000f000f, {twice(base)}, {AND_OR}",
                fma,
                f"mov.b32 {{low{byte}, high{byte}}}, a",
            ]
        # The caller pairs the nibbles again, and the assembler drops both moves.
        pairs = ("low0, low1", "low2, low3", "high0, high1", "high2, high3")
        return _block(lines + [f"mov.b32 ${index}, {{{pair}}}" for index, pair in enumerate(pairs)])

    lines.append("mov.b32 bytes, $2")  # the first output may be given the same register
    for first in (0, 2):
        if fp8:
            lines += [f"prmt.b32 a, bytes, 0, 0x{9 + first:x}{1 + first}{8 + first:x}{first}"]  # each after its sign
            lines += [f"shl.b32 a, a, {7 if half else 4}", f"and.b32 a, a, {'0xbf80bf80' if half else '0x87f087f0'}"]
        elif half:
            lines += [f"prmt.b32 a, bytes, {twice(base)}, 0x5{1 + first}5{first}"]
        else:  # bfloat16 has room for seven bits. The eighth decides whether 256 or 128 is taken away
            lines += [f"prmt.b32 a, bytes, 0, 0x4{1 + first}4{first}"]
            lines += [f"lop3.b32 b, a, 0x00800080, {twice(-256)}, {AND_XOR}"]
            lines += [f"lop3.b32 a, a, 0x007f007f, {twice(base)}, {AND_OR}"]
        lines += [fma, f"mov.b32 ${first // 2}, a"]
    return _block(lines)


def kv_upcast_ptx(fp8: bool, dtype: torch.dtype) -> str | None:
    """None where keys and values need no widening, or are wanted as float32."""
    return upcast_ptx(8, True, dtype) if fp8 and dtype.itemsize == 2 else None


@cache
def ones_ptx(bits: int, dtype: torch.dtype) -> str:
    """Like `widening`, but gives 1 for every code. Triton lays a constant out otherwise than it does widened codes, and
    does not fetch ahead what is multiplied by both."""
    return _block([f"mov.b32 ${index}, {_twice(1, dtype)}" for index in range(16 // bits)])


def _twice(value: float, dtype: torch.dtype) -> str:
    """A register that holds `value` in both halves."""
    half = struct.pack(">e", value) if dtype == torch.float16 else struct.pack(">f", value)[:2]
    return f"0x{half.hex() * 2}"


def _block(lines: list[str]) -> str:
    return "{ " + "; ".join(lines) + "; }"
