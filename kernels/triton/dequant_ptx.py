"""PTX that turns packed codes into 16-bit floats exactly, two at a time.

A GPU's conversion instructions are slow, and an SM keeps up with memory in int4 only if it spends under five
instructions on each weight. So a code's bits are placed in a float's mantissa, and one multiply-add removes the offset.
All of it runs on sm_80.
"""

import struct
from functools import cache, partial
from itertools import product

import torch

from pagemill.kernels.blocks import E2M1_VALUES, BlockLayout
from pagemill.kernels.weights import MatrixFormat

# These are truth tables for `lop3`: (a & b) | c, (a & b) ^ c, and (a | b) & c.
AND_OR, AND_XOR, OR_AND = "0xea", "0x6a", "0xa8"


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


@cache
def block_ptx(layout: BlockLayout, dtype: torch.dtype) -> str:
    """Converts the two words of `piece_codes` ($8 and $9) to the values of four columns of each half ($0 to $7)."""
    if layout.table and layout.table != E2M1_VALUES:
        return _table_ptx(layout.table, dtype)
    half, twice = dtype == torch.float16, partial(_twice, dtype=dtype)
    base = 1024 if half else 128
    lines = [".reg .b32 a, b, low, high, factor, offset", "mov.b32 low, $8", "mov.b32 high, $9"]
    # E2M1's sign, exponent and mantissa, shifted into place, give its value divided by a power of two.
    if layout.table:
        lines += ["and.b32 low, low, 0x0f0f0f0f", "shr.b32 high, high, 4", "and.b32 high, high, 0x0f0f0f0f"]
        factor, offset = 2.0**15 if half else 2.0**127, 0
        if half:
            steps = ["shl.b32 b, a, 12", "shl.b32 a, a, 9", f"lop3.b32 a, a, b, 0x8e008e00, {OR_AND}"]
        else:
            # The code shifted by 12 and by 6 does not overlap itself, so one multiplication makes both.
            steps = ["mul.lo.u32 a, a, 0x1040", "and.b32 a, a, 0x81c081c0"]
    # As in `upcast_ptx`, the code's eighth bit decides whether 256 or 128 is subtracted.
    elif layout.bits == 8 and not half:
        factor, offset = 1, 0
        steps = [f"lop3.b32 offset, a, 0x00800080, {twice(-256)}, {AND_XOR}", "and.b32 a, a, 0xff7fff7f"]
    else:
        factor, offset, steps = 1, -base - layout.zero, []
    lines += [f"mov.b32 factor, {twice(factor)}", f"mov.b32 offset, {twice(offset)}"]
    for pair, (word, byte) in enumerate(product(("low", "high"), (0, 2))):
        # Each of two codes goes into a 16-bit half, below the high byte of `base`.
        lines += [f"prmt.b32 a, {word}, {twice(0 if layout.table else base)}, 0x5{byte + 1}5{byte}", *steps]
        lines += [f"fma.rn.{'f16x2' if half else 'bf16x2'} a, a, factor, offset"]
        lines += [f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, a"]
    return _block(lines)


def _table_ptx(table: tuple[int, ...], dtype: torch.dtype) -> str:
    """Looks up the low and the high byte of each value. One `prmt` serves four codes from a table of eight bytes."""
    values = [bytes.fromhex(_twice(value, dtype)[2:6]) for value in table]
    lines = [".reg .b32 a, b, index, pick, low, high", "and.b32 index, $8, 0x77777777", "shr.b32 pick, $8, 1"]
    # A code's fourth bit picks between the table's two halves.
    lines.append(f"lop3.b32 pick, pick, 0x44444444, 0x32103210, {AND_OR}")
    for first in (0, 2):
        for name, byte in (("high", 0), ("low", 1)):
            words = struct.unpack("<4I", bytes(value[byte] for value in values))
            lines.append(f"prmt.b32 a, {words[0]:#x}, {words[1]:#x}, index")
            lines += [f"prmt.b32 b, {words[2]:#x}, {words[3]:#x}, index", f"prmt.b32 {name}, a, b, pick"]
        # The codes alternate between the piece's two halves.
        lines += ["prmt.b32 a, low, high, 0x6240", f"mov.b32 {{${first}, ${first + 1}}}, a"]
        lines += ["prmt.b32 a, low, high, 0x7351", f"mov.b32 {{${first + 4}, ${first + 5}}}, a"]
        lines += ["shr.b32 index, index, 16", "shr.b32 pick, pick, 16"]
    return _block(lines)


@cache
def minus_ones_ptx(dtype: torch.dtype) -> str:
    """Like `block_ptx`, but gives -1 for every code. `ones_ptx` explains why a constant would not do."""
    moves = [f"mov.b32 {{${first}, ${first + 1}}}, a" for first in range(0, 8, 2)]
    return _block([".reg .b32 a", f"mov.b32 a, {_twice(-1, dtype)}", *moves])


def _twice(value: float, dtype: torch.dtype) -> str:
    """Returns a 32-bit literal that holds `value` in both halves."""
    half = struct.pack(">e", value) if dtype == torch.float16 else struct.pack(">f", value)[:2]
    return f"0x{half.hex() * 2}"


def _block(lines: list[str]) -> str:
    return "{ " + "; ".join(lines) + "; }"
