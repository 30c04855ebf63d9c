"""Converts GGUF's block types to the block format of `kernels/blocks.py`. Bits only move, so no value changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pagemill.engine.weights.formats import Source, slice_group
from pagemill.engine.weights.layout import Scheme, Slice, each_slab
from pagemill.kernels.blocks import IQ4_VALUES, ODD_VALUES, BlockLayout, bit_fields
from pagemill.kernels.cpu import conversions
from pagemill.kernels.weights import Matrix, MatrixFormat


class Unpacked(NamedTuple):
    """The fields of some blocks, with a row for each block. A min follows its scale, and a submin its subscale."""

    codes: Tensor  # uint8 [blocks, weights]
    scales: Tensor  # float16 [blocks, 1 or 2]
    subscales: Tensor | None = None  # uint8 [blocks, groups or 2 * groups], which holds int8 values


@dataclass(frozen=True)
class BlockType:
    nbytes: int
    # This is the layout of a row of one block.
    one_block: BlockLayout
    unpack: Callable[[Tensor], Unpacked]

    @property
    def weights(self) -> int:
        return self.one_block.columns

    def layout(self, columns: int) -> BlockLayout:
        """If `columns` ends within a block, all blocks shrink and their scales repeat."""
        return replace(self.one_block, columns=columns, block=math.gcd(self.weights, columns))


def block_source(
    name: str, read: Callable[[range], Tensor], tp_slice: Slice, stored_columns: list[range] | None = None
) -> Source:
    """`read` returns whole rows of a tensor of the type `name`, as uint8 [rows, bytes] on the device.

    If the file's columns are in another order than the model's, `stored_columns` lists them in the model's order.
    """
    kind, own = BLOCK_TYPES[name], tp_slice.columns
    edges = [edge for run in stored_columns or () for edge in (run.start, run.stop)]
    layout = replace(kind.layout(len(own)), block=slice_group(math.gcd(kind.weights, *edges), tp_slice))
    # Each of the layout's blocks starts at one of these columns of the file.
    starts = [start for run in stored_columns or [range(own.stop)] for start in run[:: layout.block]]
    starts = starts[own.start // layout.block : own.stop // layout.block]
    first, stop = min(starts) // kind.weights, max(starts) // kind.weights + 1
    whole_blocks = layout.block == kind.weights
    in_order = whole_blocks and starts == list(range(first * kind.weights, stop * kind.weights, kind.weights))

    def fill(run: range, out: Matrix) -> None:
        order = None if in_order else torch.tensor(starts, device=out.data.device) - first * kind.weights

        def fill_slab(rows: slice) -> None:
            blocks = read(run[rows])[:, first * kind.nbytes : stop * kind.nbytes]
            if not (in_order and conversions.convert_blocks(name, blocks, layout, out.data[rows])):
                _convert(kind, blocks, order, layout, out.data[rows])

        each_slab(out, fill_slab, item_bytes=1)

    return Source.by_runs(Scheme(MatrixFormat.BLOCKS, layout=layout), tp_slice, fill)


def dequantise_blocks(name: str, raw: Tensor) -> Tensor:
    """uint8 [rows, bytes] of the type `name` -> float32 [rows, columns]"""
    kind = BLOCK_TYPES[name]
    layout = kind.layout(raw.shape[1] // kind.nbytes * kind.weights)
    data = raw.new_empty((len(raw), layout.row_bytes))
    _convert(kind, raw, None, layout, data)
    return layout.dequantise(data)


def _convert(kind: BlockType, raw: Tensor, order: Tensor | None, layout: BlockLayout, out: Tensor) -> None:
    """`order` has the column of `raw` at which each block of `layout` starts. None keeps all columns as they are."""
    codes, scales, subscales = kind.unpack(raw.reshape(-1, kind.nbytes))

    def ordered(field: Tensor, columns: int) -> Tensor:
        """Each entry of `field` that is moved as a whole covers this many columns."""
        if order is not None:
            entries = raw.shape[1] // kind.nbytes * kind.weights // columns
            field = field.reshape(len(raw), entries, -1).index_select(1, order // columns)
        return field.reshape(len(raw), -1)

    planes = layout.planes(out)
    layout.write_codes(out, ordered(codes, layout.block))
    planes.scales.flatten(1).copy_(ordered(scales, kind.weights))
    if subscales is not None:
        planes.subscales.flatten(1).copy_(ordered(subscales, layout.block).view(torch.int8))


def _halves(data: Tensor) -> Tensor:
    return data.view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes of `data` give their lowest `bits` bits first, and then the next. The result has a byte each."""
    if run > 1:
        # Most block sizes are no multiple of 4, so a copy has to align the bytes.
        return bit_fields(data.clone(memory_format=torch.contiguous_format), bits, run)
    return _spread(bits, data.device).index_select(0, data.int().flatten()).view(torch.uint8).view(len(data), -1)


@cache
def _spread(bits: int, device: torch.device) -> Tensor:
    """Maps each byte to one integer whose bytes are its fields."""
    fields = torch.arange(256, device=device)[:, None] >> torch.arange(0, 8, bits, device=device) & 2**bits - 1
    return fields.to(torch.uint8).view({1: torch.int64, 2: torch.int32, 4: torch.int16}[bits]).flatten()


def _negated_mins(data: Tensor) -> Tensor:
    """The legacy types add their min, where the block format subtracts it."""
    scale, offset = _halves(data).unbind(1)
    return torch.stack((scale, -offset), 1)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16).add_(_fields(data[:, :4], 1, 1), alpha=16)


def _k_subscales(data: Tensor) -> Tensor:
    """Unpacks the eight subscales and submins of 6 bits that Q4_K and Q5_K hold in 12 bytes."""
    scales, mins, rest = data.view(torch.int32).T.contiguous()
    early = [word & 0x3F3F3F3F for word in (scales, mins)]
    late = [low & 0x0F0F0F0F | high >> 2 & 0x30303030 for low, high in ((rest, scales), (rest >> 4, mins))]
    scales, mins = (torch.stack(words, 1).view(torch.uint8).short() for words in zip(early, late))
    return scales.add_(mins, alpha=256).view(torch.uint8)


def _q8_0(b: Tensor) -> Unpacked:
    return Unpacked(b[:, 2:] ^ 128, _halves(b[:, :2]))


def _q4_0(b: Tensor) -> Unpacked:
    return Unpacked(_fields(b[:, 2:], 4, 16), _halves(b[:, :2]))


def _q4_1(b: Tensor) -> Unpacked:
    return Unpacked(_fields(b[:, 4:], 4, 16), _negated_mins(b[:, :4]))


def _q5_0(b: Tensor) -> Unpacked:
    return Unpacked(_five_bits(b[:, 2:]), _halves(b[:, :2]))


def _q5_1(b: Tensor) -> Unpacked:
    return Unpacked(_five_bits(b[:, 4:]), _negated_mins(b[:, :4]))


def _q2_k(b: Tensor) -> Unpacked:
    return Unpacked(_fields(b[:, 16:80], 2, 32), _halves(b[:, 80:]), _fields(b[:, :16], 4, 1))


def _q3_k(b: Tensor) -> Unpacked:
    # The file's zero point is 4, and that of 4-bit codes is 8.
    codes = _fields(b[:, 32:96], 2, 32).add_(_fields(b[:, :32], 1, 32), alpha=4).add_(4)
    subscales = _fields(b[:, 96:104], 4, 8).add_(_fields(b[:, 104:108], 2, 4), alpha=16).sub_(32)
    return Unpacked(codes, _halves(b[:, 108:]), subscales)


def _q4_k(b: Tensor) -> Unpacked:
    return Unpacked(bit_fields(b[:, 16:], 4, 32), _halves(b[:, :4]), _k_subscales(b[:, 4:16]))


def _q5_k(b: Tensor) -> Unpacked:
    codes = bit_fields(b[:, 48:], 4, 32).add_(bit_fields(b[:, 16:48], 1, 32), alpha=16)
    return Unpacked(codes, _halves(b[:, :4]), _k_subscales(b[:, 4:16]))


def _q6_k(b: Tensor) -> Unpacked:
    codes = _fields(b[:, :128], 4, 64).add_(_fields(b[:, 128:192], 2, 32), alpha=16)
    return Unpacked(codes, _halves(b[:, 208:]), b[:, 192:208])


def _iq4_xs(b: Tensor) -> Unpacked:
    subscales = _fields(b[:, 4:8], 4, 1).add_(_fields(b[:, 2:4], 2, 1), alpha=16).sub_(32)
    return Unpacked(_fields(b[:, 8:], 4, 16), _halves(b[:, :2]), subscales)


def _iq3_s(b: Tensor) -> Unpacked:
    entries = b[:, 2:66].int().add_(_fields(b[:, 66:74], 1, 1), alpha=256)
    codes = _iq3_grid(b.device).index_select(0, entries.flatten()).view(torch.uint8).view(len(b), -1)
    # In ODD_VALUES, inverting a code's bits negates its value.
    codes ^= _fields(b[:, 74:106], 1, 1).mul_(15)
    return Unpacked(codes, _halves(b[:, :2]), _fields(b[:, 106:], 4, 1).mul_(2).add_(1))


@cache
def _iq3_grid(device: torch.device) -> Tensor:
    """Returns IQ3_S's 512 entries, each as the codes of its four values in one int32."""
    from gguf.quants import IQ3_S  # Only GGUF files need the package.

    IQ3_S.init_grid()
    codes = (torch.tensor(IQ3_S.grid, device=device) - ODD_VALUES[0]) / 2
    return codes.to(torch.uint8).flatten().view(torch.int32)


BLOCK_TYPES = {
    "Q8_0": BlockType(34, BlockLayout(32, bits=8, group=32, block=32), _q8_0),
    "Q4_0": BlockType(18, BlockLayout(32, bits=4, group=32, block=32), _q4_0),
    "Q4_1": BlockType(20, BlockLayout(32, bits=4, group=32, block=32, mins=True), _q4_1),
    "Q5_0": BlockType(22, BlockLayout(32, bits=5, group=32, block=32), _q5_0),
    "Q5_1": BlockType(24, BlockLayout(32, bits=5, group=32, block=32, mins=True), _q5_1),
    "IQ4_NL": BlockType(18, BlockLayout(32, bits=4, group=32, block=32, table=IQ4_VALUES), _q4_0),
    "Q2_K": BlockType(84, BlockLayout(256, bits=4, group=16, block=256, subscales="int8", mins=True), _q2_k),
    "Q3_K": BlockType(110, BlockLayout(256, bits=4, group=16, block=256, subscales="int8"), _q3_k),
    "Q4_K": BlockType(144, BlockLayout(256, bits=4, group=32, block=256, subscales="int8", mins=True), _q4_k),
    "Q5_K": BlockType(176, BlockLayout(256, bits=5, group=32, block=256, subscales="int8", mins=True), _q5_k),
    "Q6_K": BlockType(210, BlockLayout(256, bits=6, group=16, block=256, subscales="int8"), _q6_k),
    "IQ4_XS": BlockType(
        136, BlockLayout(256, bits=4, group=32, block=256, subscales="int8", table=IQ4_VALUES), _iq4_xs
    ),
    "IQ3_S": BlockType(110, BlockLayout(256, bits=4, group=32, block=256, subscales="int8", table=ODD_VALUES), _iq3_s),
}
