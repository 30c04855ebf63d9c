"""The block format: one layout with a few parameters, which holds GGUF's block types and NVFP4 exactly.

    weight = value(code) * subscale * scale - submin * min

A *group* of 16 or 32 columns shares a subscale and a submin, and a *block* of whole groups shares a scale and a min.
Each row of the matrix is one run of bytes, made of four *planes*. Each plane starts at a multiple of 16 bytes.

    codes       With 8 bits, a byte for each column. Otherwise the low 4 bits of each code: of 16 bytes, byte j holds
                column j in its low nibble and column 16 + j in its high one.
    high bits   The fifth and sixth bits. A 4-byte word holds those of 32 or 16 columns: column i is in byte i % 4, as
                that byte's field number i // 4 from the low end. So one shift and one mask serve four columns.
    subscales   For each group, a byte of subscale, and then a byte of submin if the layout has mins.
    scales      For each block, a float16 scale, and then a float16 min if the layout has mins.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16
# These are the values of the 16 codes of GGUF's IQ4 types, of IQ3_S's signed grid, and of E2M1 times two.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
ODD_VALUES = tuple(range(-15, 16, 2))
E2M1_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Planes(NamedTuple):
    """Views of some rows' planes. A plane that the layout lacks has no columns."""

    codes: Tensor  # uint8 [rows, bytes]
    high_bits: Tensor  # uint8 [rows, bytes]
    subscales: Tensor  # int8 or E4M3 [rows, groups, 1 or 2]
    scales: Tensor  # float16 or float32 [rows, blocks, 1 or 2]


@dataclass(frozen=True)
class BlockLayout:
    columns: int  # This is a multiple of 32.
    bits: int  # A code has 4, 5, 6 or 8 bits.
    group: int
    # This is 32, 64, 128 or 256. With E4M3 subscales it is the whole row, whose one scale is float32.
    block: int
    # Without subscales a block is one group of 32, and the subscale and the submin are 1.
    subscales: Literal["int8", "e4m3"] | None = None
    mins: bool = False
    # These are the int8 values of 4-bit codes. Without a table, a code's value is `code - zero`.
    table: tuple[int, ...] | None = None

    @property
    def zero(self) -> int:
        return 0 if self.mins else 2 ** (self.bits - 1)

    @property
    def high_bits(self) -> int:
        return self.bits % 4

    @cached_property
    def plane_bytes(self) -> tuple[int, int, int, int]:
        """Each plane's size in one row, without its padding."""
        entries = 1 + self.mins
        return (
            self.columns * (self.bits - self.high_bits) // 8,
            self.columns * self.high_bits // 8,
            self.columns // self.group * entries if self.subscales else 0,
            4 if self.subscales == "e4m3" else self.columns // self.block * entries * 2,
        )

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each plane starts in a row, and then where the row ends."""
        offsets = [0]
        for size in self.plane_bytes:
            offsets.append(offsets[-1] + size + -size % ALIGNMENT)
        return tuple(offsets)

    @property
    def row_bytes(self) -> int:
        return self.offsets[-1]

    @property
    def kind(self) -> str:
        """Describes the layout, such as "4 bits with mins in groups of 32 and blocks of 256"."""
        if self.subscales == "e4m3":
            return "NVFP4"
        values = {None: "", IQ4_VALUES: " (IQ4)", ODD_VALUES: " (odd)"}[self.table]
        mins = " with mins" if self.mins else ""
        groups = f"groups of {self.group} and " if self.subscales else ""
        return f"{self.bits} bits{values}{mins} in {groups}blocks of {self.block}"

    def planes(self, data: Tensor) -> Planes:
        """`data` is uint8 [rows, row_bytes]."""
        codes, high_bits, subscales, scales = (
            data[:, start : start + size] for start, size in zip(self.offsets, self.plane_bytes)
        )
        types = (torch.float8_e4m3fn, torch.float32) if self.subscales == "e4m3" else (torch.int8, torch.float16)
        entries = 1 + self.mins
        subscales = subscales.view(types[0]).unflatten(1, (subscales.shape[1] // entries, entries))
        return Planes(codes, high_bits, subscales, scales.view(types[1]).unflatten(1, (-1, entries)))

    def write_codes(self, data: Tensor, codes: Tensor) -> None:
        """Packs `codes`, contiguous uint8 [rows, columns], into `data`. It works on four columns at a time."""
        planes, words = self.planes(data), codes.view(torch.int32)
        if self.bits == 8:
            planes.codes.copy_(codes)
            return
        if self.high_bits:
            fields = 8 // self.high_bits
            high = (words >> 4 & 0x03030303).unflatten(1, (-1, fields))
            # The fields do not overlap, so adding them sets their bits.
            high <<= self.high_bits * torch.arange(fields, dtype=torch.int32, device=codes.device)
            planes.high_bits.view(torch.int32).copy_(high.sum(2, dtype=torch.int32))
            words = words & 0x0F0F0F0F
        halves = words.unflatten(1, (-1, 2, 4))
        planes.codes.view(torch.int32).copy_(torch.add(halves[:, :, 0], halves[:, :, 1], alpha=16).flatten(1))

    def read_codes(self, data: Tensor) -> Tensor:
        """Returns uint8 [rows, columns]."""
        planes = self.planes(data)
        if self.bits == 8:
            return planes.codes
        codes = bit_fields(planes.codes, 4, 16)
        return codes | bit_fields(planes.high_bits, self.high_bits, 4) << 4 if self.high_bits else codes

    def dequantise(self, data: Tensor) -> Tensor:
        """Returns float32 [rows, columns]. Only subtracting the min and NVFP4's last product can round."""
        planes, codes = self.planes(data), self.read_codes(data)
        values = _table_on(data.device, self.table)[codes.int()] if self.table else codes.float() - self.zero
        # Both are [rows, blocks, groups in a block, 1 or 2].
        scales = planes.scales.float()[:, :, None]
        subscales = torch.ones_like(scales)
        if self.subscales:
            subscales = planes.subscales.float().unflatten(1, (scales.shape[1], -1))
        weights = values.view(*subscales.shape[:3], self.group) * subscales[..., :1] * scales[..., :1]
        if self.mins:
            weights -= subscales[..., 1:] * scales[..., 1:]
        return weights.flatten(1)


@cache
def _table_on(device: torch.device, table: tuple[int, ...]) -> Tensor:
    """The table is uploaded only once, because a CUDA graph cannot capture a copy that waits for the device."""
    return torch.tensor(table, dtype=torch.float32, device=device)


def nvfp4_layout(columns: int) -> BlockLayout:
    """The table has twice each E2M1 value, so that all are integers. A row's scale must be halved to match."""
    return BlockLayout(columns, bits=4, group=16, block=columns, subscales="e4m3", table=E2M1_VALUES)


def bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks uint8 [..., bytes] to one field a byte. Each `run` bytes give their lowest fields first, then the next.

    `run` is a multiple of 4, and `data` is aligned to 4 bytes, so that four bytes can be shifted at once.
    """
    words = data.view(torch.int32).unflatten(-1, (-1, run // 4))
    # A CPU vectorises each of these shifts, and would not vectorise one that is broadcast over so short a run.
    fields = torch.stack([words >> shift for shift in range(0, 8, bits)], -2)
    return fields.bitwise_and_((2**bits - 1) * 0x01010101).flatten(-3).view(torch.uint8)
