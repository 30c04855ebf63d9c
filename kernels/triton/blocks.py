"""Reads the block format of `kernels/blocks.py` into registers, for every kernel that takes it.

A *piece* is 32 columns, in two halves of 16. Each function here reads the `index`-th PIECES pieces of some rows. Each
plane is loaded as one tile of 4-byte words [rows, words], so that loads are wide and contiguous and Triton prefetches
them. LAYOUT is a `BlockLayout`, and UPCAST is its `block_ptx`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from pagemill.kernels.triton.dequant_ptx import block_ptx
from pagemill.kernels.weights import Matrix


def layout_arguments(matrix: Matrix) -> dict[str, Any]:
    """Returns the constants for `block_weights`, which are None for a matrix of another format."""
    return {"LAYOUT": matrix.layout, "UPCAST": matrix.layout and block_ptx(matrix.layout, torch.bfloat16)}


@triton.jit
def row_words(data, row, LAYOUT: tl.constexpr):
    """Returns pointers to the first words of rows `row` [rows, 1]."""
    return data.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (LAYOUT.row_bytes // 4)


@triton.jit
def _plane(words, first, LAYOUT: tl.constexpr, PLANE: tl.constexpr, COUNT: tl.constexpr):
    """Loads COUNT words of a plane, from word `first`, which is a multiple of COUNT."""
    START: tl.constexpr = LAYOUT.offsets[PLANE] // 4
    LENGTH: tl.constexpr = LAYOUT.offsets[PLANE + 1] // 4 - START
    word = tl.arange(0, COUNT)[None, :]
    return tl.load(words + START + word + first, (first + word < LENGTH) | (LENGTH % COUNT == 0), 0)


@triton.jit
def piece_codes(words, index, LAYOUT: tl.constexpr, PIECES: tl.constexpr):
    """Returns the codes of each half, as int32 [rows, PIECES, 4] with a code in each byte.

    Codes with a table are not split: both results are the stored words.
    """
    ROWS: tl.constexpr = words.shape[0]
    if LAYOUT.bits == 8:
        codes = tl.reshape(_plane(words, index * PIECES * 8, LAYOUT, 0, PIECES * 8), (ROWS, PIECES, 2, 4))
        low, high = tl.split(tl.permute(codes, (0, 1, 3, 2)))
    else:
        low = tl.reshape(_plane(words, index * PIECES * 4, LAYOUT, 0, PIECES * 4), (ROWS, PIECES, 4))
        high = low
        if LAYOUT.table is None:
            low, high = low & 0x0F0F0F0F, high >> 4 & 0x0F0F0F0F
    if LAYOUT.high_bits:
        field = _range_as_load(words)
        bits = _plane(words, index * PIECES * LAYOUT.high_bits, LAYOUT, 1, PIECES * LAYOUT.high_bits)
        if LAYOUT.bits == 5:
            bits = bits[:, :, None] >> field
            low, high = low | bits << 4 & 0x10101010, high | bits & 0x10101010
        else:
            of_low, of_high = tl.split(tl.reshape(bits, (ROWS, PIECES, 1, 2)))
            low, high = low | of_low >> 2 * field << 4 & 0x30303030, high | of_high >> 2 * field << 4 & 0x30303030
    return low, high


@triton.jit
def _range_as_load(words):
    """Returns 0 to 3 as [1, 1, 4], from a load that is masked off and so reads nothing.

    Triton unpacks codes in the tensor cores' register layout only if every operand comes from a load. With a plain
    range it goes through shared memory. The four addresses must differ: triton 3.6 and 3.7 assume that equal addresses
    give equal results, even when the results come from `other`.
    """
    values = tl.arange(0, 4)[None, None, :]
    unused_addresses = (4 * values).to(tl.int64).to(words.dtype)
    return tl.load(unused_addresses, mask=tl.program_id(0) < 0, other=values)


@triton.jit
def piece_values(low, high, ASSEMBLY: tl.constexpr, like):
    """Converts `piece_codes` to their exact values in the 16-bit dtype of `like`, as [..., 16] for each half."""
    v = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [low, high], (like.dtype,) * 8, True, 1)
    return _interleaved(v[0], v[1], v[2], v[3]), _interleaved(v[4], v[5], v[6], v[7])


@triton.jit
def _interleaved(a, b, c, d):
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.shape[0], a.shape[1], 16))


@triton.jit
def piece_scales(words, index, LAYOUT: tl.constexpr, PIECES: tl.constexpr):
    """Returns the low half's factor and offset, and then the high half's, as float32 [rows, PIECES, 1].

    A weight is `value * factor - offset`. Past the matrix's last column, both are 0.
    """
    ENTRIES: tl.constexpr = 2 if LAYOUT.mins else 1
    if LAYOUT.subscales == "e4m3":
        scale = _plane(words, 0, LAYOUT, 3, 1).to(tl.float32, bitcast=True)[:, :, None] * 256
        minimum = scale
    else:
        pair = _entries(words, index, LAYOUT, 3, 2 * ENTRIES, LAYOUT.block // 32, PIECES)
        scale, minimum = _low_float16(pair), _low_float16(pair >> 16)
    if LAYOUT.subscales is None:
        low_factor, low_offset, high_factor, high_offset = scale, minimum, scale, minimum
    else:
        low = _entries(words, index, LAYOUT, 2, 32 // LAYOUT.group * ENTRIES, 1, PIECES)
        high = low >> 8 * ENTRIES if LAYOUT.group == 16 else low
        low_factor, low_offset = _subscale(low, LAYOUT) * scale, _subscale(low >> 8, LAYOUT) * minimum
        high_factor, high_offset = _subscale(high, LAYOUT) * scale, _subscale(high >> 8, LAYOUT) * minimum
    return low_factor, low_offset, high_factor, high_offset


@triton.jit
def _entries(
    words, index, LAYOUT: tl.constexpr, PLANE: tl.constexpr, BYTES: tl.constexpr, SPAN: tl.constexpr,
    PIECES: tl.constexpr,
):  # fmt: skip
    """Loads each piece's entry of a plane into the low bits of an int32. SPAN pieces share an entry of BYTES bytes."""
    IN_A_WORD: tl.constexpr = SPAN * 4 // BYTES
    COUNT: tl.constexpr = (PIECES + IN_A_WORD - 1) // IN_A_WORD
    piece = tl.arange(0, PIECES)[None, :, None]
    if PIECES >= IN_A_WORD:
        first, within = index * COUNT, piece % IN_A_WORD
    else:
        first, within = index * PIECES // IN_A_WORD, index * PIECES % IN_A_WORD + piece
    loaded = _plane(words, first, LAYOUT, PLANE, COUNT)[:, :, None]
    repeated = tl.broadcast_to(loaded, (words.shape[0], COUNT, PIECES // COUNT))
    entries = tl.reshape(repeated, (words.shape[0], PIECES, 1)) >> within // SPAN * (8 * BYTES)
    # A plane's padding may hold anything.
    if LAYOUT.columns % (32 * PIECES):
        entries = tl.where(index * PIECES + piece < LAYOUT.columns // 32, entries, 0)
    return entries


@triton.jit
def _low_float16(word):
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _subscale(word, LAYOUT: tl.constexpr):
    """Converts the low byte. An E4M3 number's bits, read as a float16, give its value divided by 256."""
    return _low_float16(word << 24 >> 17 & 0xBF80) if LAYOUT.subscales == "e4m3" else word.to(tl.int8).to(tl.float32)


@triton.jit
def block_weights(data, row, index, LAYOUT: tl.constexpr, UPCAST: tl.constexpr, DEPTH: tl.constexpr):
    """Returns the `index`-th DEPTH columns of rows `row` [rows, 1], as float32 [rows, DEPTH].

    UPCAST must be for bfloat16, which holds every code's value exactly.
    """
    words = row_words(data, row, LAYOUT)
    low, high = piece_codes(words, index, LAYOUT, DEPTH // 32)
    low, high = piece_values(low, high, UPCAST, tl.zeros((1,), tl.bfloat16))
    low_factor, low_offset, high_factor, high_offset = piece_scales(words, index, LAYOUT, DEPTH // 32)
    low, high = low.to(tl.float32) * low_factor, high.to(tl.float32) * high_factor
    if LAYOUT.mins:
        low, high = low - low_offset, high - high_offset
    return tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (row.shape[0], DEPTH))
