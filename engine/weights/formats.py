"""Converts each checkpoint format of a linear layer to the internal layout, keeping every quantised value exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.checkpoint.files import gptq_layout, unsupported
from pagemill.engine.errors import StartupError
from pagemill.engine.weights.layout import Scheme, Slice, each_slab, row_view
from pagemill.engine.weights.rounding import quantize_into
from pagemill.engine.weights.shards import Shards, Stored
from pagemill.kernels.blocks import nvfp4_layout
from pagemill.kernels.weights import FP8_BLOCK, Matrix, MatrixFormat

# This gives the nibble that holds each of eight consecutive rows in an AutoAWQ word.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True)
class Source:
    """A slice of one module's weight: its target scheme, and a function that fills a matrix of that scheme."""

    scheme: Scheme
    tp_slice: Slice
    fill: Callable[[Matrix], None]

    @classmethod
    def by_runs(cls, scheme: Scheme, tp_slice: Slice, fill_run: Callable[[range, Matrix], None]) -> "Source":
        """Makes a source from `fill_run`, which writes one contiguous range of stored rows."""

        def fill(out: Matrix) -> None:
            start = 0
            for run in tp_slice.rows:
                fill_run(run, row_view(out, slice(start, start + len(run))))
                start += len(run)

        return cls(scheme, tp_slice, fill)


def find_source(
    shards: Shards, settings: dict[str, Any], module: str, rows: int, columns: int, target: Scheme, tp_slice: Slice
) -> Source:
    """Detects a module's format from its tensors, not from the config's exceptions. A 16-bit one becomes `target`."""
    method, weight = settings.get("quant_method"), shards.tensors.get(f"{module}.weight")
    if weight and weight.dtype == torch.float8_e4m3fn:
        return _fp8(shards, module, rows, columns, tp_slice)
    if (scales := shards.tensors.get(f"{module}.weight_scale")) and scales.dtype == torch.float8_e4m3fn:
        return _nvfp4(shards, module, rows, columns, tp_slice)
    if f"{module}.qweight" in shards.tensors and method == "awq":
        return _awq(shards, module, rows, columns, tp_slice)
    if f"{module}.qweight" in shards.tensors and method == "gptq":
        return _gptq(shards, module, rows, columns, tp_slice, gptq_layout(settings))
    if f"{module}.weight_scale" in shards.tensors and method == "compressed-tensors":
        return _compressed(shards, module, rows, columns, tp_slice)
    packed = any(f"{module}.{suffix}" in shards.tensors for suffix in ("qweight", "weight_packed"))
    if packed or (weight and not weight.dtype.is_floating_point):
        if not method:
            remedy = "Use the original config.json."
            raise StartupError(f"{module} is quantised, but config.json has no quantization_config. {remedy}")
        shards.find(f"{module}.weight_scale")  # This raises an error that names the tensor, if it is missing.
    return _plain(shards, shards.find(f"{module}.weight", (rows, columns)), target, tp_slice)


def _plain(shards: Shards, whole: Stored, target: Scheme, tp_slice: Slice) -> Source:
    def fill(run: range, out: Matrix) -> None:
        weight = whole.window(run, tp_slice.columns)
        if out.data.dtype == weight.dtype:
            shards.read_into(out.data, weight)
        elif out.quantised:
            each_slab(out, lambda rows: quantize_into(row_view(out, rows), shards.read(weight, rows)))
        else:
            each_slab(out, lambda rows: out.data[rows].copy_(shards.read(weight, rows)))

    return Source.by_runs(target, tp_slice, fill)


def _fp8(shards: Shards, module: str, rows: int, columns: int, tp_slice: Slice) -> Source:
    """Reads E4M3 weights with a scale for each block, row, group or tensor.

    Despite its name, `weight_scale_inv` is multiplied in. `input_scale` is ignored: activations are scaled dynamically.
    """
    name = f"{module}.weight_scale" if f"{module}.weight_scale" in shards.tensors else f"{module}.weight_scale_inv"
    weight, stored = shards.find(f"{module}.weight", (rows, columns)), shards.find(name)
    if stored.dtype.itemsize == 1:
        raise unsupported("MXFP8 (scales of 8 bits)")
    blocks = -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)
    whole_blocks = not any(edge % FP8_BLOCK for run in tp_slice.rows for edge in (run.start, run.stop))
    if stored.shape == blocks:
        # If the slice splits a block of rows, the block's scales are repeated for each row.
        block_rows, grid = FP8_BLOCK if whole_blocks else 1, (FP8_BLOCK, FP8_BLOCK)
    elif math.prod(stored.shape) == 1:
        block_rows, grid = 1, (rows, columns)
    elif stored.shape[0] == rows and (groups := math.prod(stored.shape[1:])) and columns % groups == 0:
        block_rows, grid = 1, (1, columns // groups)
    else:
        raise unsupported(f"FP8 scales of the shape {list(stored.shape)} for {rows} x {columns} weights ({name})")
    if (group := math.gcd(columns, grid[1])) % 32:
        raise unsupported(f"groups that are not a multiple of 32 ({group} columns)")
    scales = shards.read(stored).view(stored.shape[0] if stored.shape else 1, -1)

    def fill(run: range, out: Matrix) -> None:
        assert out.scales is not None
        shards.read_into(out.data, weight.window(run, tp_slice.columns))
        out.scales.copy_(_regridded(scales, grid, run, tp_slice.columns, out))

    scheme = Scheme(MatrixFormat.FP8, slice_group(group, tp_slice), block_rows=block_rows)
    return Source.by_runs(scheme, tp_slice, fill)


def _nvfp4(shards: Shards, module: str, rows: int, columns: int, tp_slice: Slice) -> Source:
    """Reads E2M1 codes, with the even column in the low nibble, an E4M3 scale for each 16, and a global scale.

    ModelOpt multiplies by its global scale, and compressed-tensors divides. Each row gets a copy of it, so modules with
    different ones can be stacked. The scales for 4-bit activations are ignored, since activations stay in 16 bits.
    """
    divides = f"{module}.weight_packed" in shards.tensors
    names = ("weight_packed", "weight_global_scale") if divides else ("weight", "weight_scale_2")
    codes, overall = shards.find(f"{module}.{names[0]}", (rows, columns // 2)), shards.find(f"{module}.{names[1]}")
    scales = shards.find(f"{module}.weight_scale", (rows, columns // 16))
    if codes.dtype != torch.uint8:
        raise unsupported(f"NVFP4 codes in {codes.dtype}")
    if f"{module}.pre_quant_scale" in shards.tensors:
        raise unsupported("NVFP4 with AWQ's scales for activations (pre_quant_scale)")
    # Stacked experts may have a global scale each.
    if not (count := math.prod(overall.shape)) or rows % count:
        raise unsupported(f"NVFP4 global scales of the shape {list(overall.shape)} for {rows} rows ({module})")
    if columns % 32:
        raise unsupported(f"NVFP4 in {columns} columns, which is no multiple of 32,")
    layout = nvfp4_layout(slice_group(len(tp_slice.columns), tp_slice))

    def fill(run: range, out: Matrix) -> None:
        def fill_slab(slab: slice) -> None:
            pairs = shards.read(codes.window(run, tp_slice.packed_columns(2)), slab).short()
            layout.write_codes(out.data[slab], (pairs | pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8))
            subscales = shards.read(scales.window(run, tp_slice.packed_columns(16)), slab)
            layout.planes(out.data[slab]).subscales.view(torch.uint8).copy_(subscales.view(torch.uint8)[..., None])

        each_slab(out, fill_slab, item_bytes=1)
        factors = shards.read(overall).float().flatten()
        factors = (factors.reciprocal() if divides else factors).repeat_interleave(rows // count)
        layout.planes(out.data).scales.copy_(factors[run.start : run.stop, None, None] / 2)

    return Source.by_runs(Scheme(MatrixFormat.BLOCKS, layout=layout), tp_slice, fill)


def _compressed(shards: Shards, module: str, rows: int, columns: int, tp_slice: Slice) -> Source:
    """Reads compressed-tensors: int8 weights, or offset ones packed along the columns. Zeros are packed along rows."""
    packed = f"{module}.weight_packed" in shards.tensors
    if packed:
        bits = _packed_bits(shards.find(f"{module}.weight_packed"), 1, columns)
        weight = _words(shards, f"{module}.weight_packed", (rows, columns * bits // 32))
    else:
        bits, weight = 8, shards.find(f"{module}.weight", (rows, columns))
        if weight.dtype != torch.int8:
            raise unsupported(f"compressed-tensors weights in {weight.dtype}")
    scales = shards.read(shards.find(f"{module}.weight_scale"))
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(rows, 1)
    else:
        shards.find(f"{module}.weight_scale", (rows, *scales.shape[-1:]))
    _check_order(shards, f"{module}.weight_g_idx", columns // scales.shape[1])
    zeros, name = None, f"{module}.weight_zero_point"
    if stored := shards.tensors.get(name):
        if stored.dtype == torch.int32:
            words = shards.read(_words(shards, name, (-(-rows * bits // 32), scales.shape[1])))
            zeros = _unpack(words.T, bits).T[:rows]
        else:
            stored = shards.find(name, shards.find(f"{module}.weight_scale").shape)
            zeros = (shards.read(stored).int() + 2 ** (bits - 1)).expand(scales.shape)

    def fill_codes(run: range, out: Matrix) -> None:
        window = weight.window(run, tp_slice.packed_columns(32 // bits if packed else 1))
        # Little-endian packed words already have the internal layout.
        shards.read_into(out.data, window)
        if not packed:
            out.data.bitwise_xor_(128)

    return _quantised(bits, columns, tp_slice, scales, zeros, fill_codes)


def _gptq(shards: Shards, module: str, rows: int, columns: int, tp_slice: Slice, layout: str) -> Source:
    """Reads GPTQ, whose tensors are transposed. Weights are packed along the columns, and zeros along the rows."""
    bits = _packed_bits(shards.find(f"{module}.qweight"), 0, columns)
    weight = _words(shards, f"{module}.qweight", (columns * bits // 32, rows))
    scales, zero_words = _transposed_groups(shards, module, rows, bits)
    _check_order(shards, f"{module}.g_idx", columns // scales.shape[1])
    # GPTQ v1 stores each zero point minus one.
    if layout == "gptq":
        zero_words += 0x11111111 if bits == 4 else 0x01010101

    def fill_codes(run: range, out: Matrix) -> None:
        words = shards.read(weight.window(tp_slice.packed_columns(32 // bits), run)).T
        each_slab(out, lambda slab: out.data[slab].view(torch.int32).copy_(words[slab]))

    return _quantised(bits, columns, tp_slice, scales, _unpack(zero_words, bits).T, fill_codes)


def _awq(shards: Shards, module: str, rows: int, columns: int, tp_slice: Slice) -> Source:
    """Reads AWQ, whose tensors are transposed. Weights and zeros are packed along the rows, in AWQ_NIBBLES order."""
    weight = _words(shards, f"{module}.qweight", (columns, rows // 8))
    scales, zero_words = _transposed_groups(shards, module, rows, 4)

    def by_rows(words: Tensor) -> Tensor:  # [n, rows / 8] -> [rows, n]
        shifts = 4 * torch.tensor(AWQ_NIBBLES, dtype=torch.int32, device=words.device)
        return ((words.T.contiguous()[:, None] >> shifts[:, None]) & 15).flatten(0, 1)

    def fill_codes(run: range, out: Matrix) -> None:
        words = shards.read(weight.window(tp_slice.columns, range(run.start // 8, -(-run.stop // 8))))
        skip = run.start % 8

        def fill_slab(slab: slice) -> None:
            part = words[:, slab.start // 8 : -(-(skip + slab.stop) // 8)]
            out.data[slab] = (by_rows(part[0::2]) | by_rows(part[1::2]) << 4)[skip : skip + slab.stop - slab.start]

        each_slab(out, fill_slab)

    return _quantised(4, columns, tp_slice, scales, by_rows(zero_words), fill_codes)


def _quantised(
    bits: int,
    columns: int,
    tp_slice: Slice,
    scales: Tensor,
    zeros: Tensor | None,
    fill_codes: Callable[[range, Matrix], None],
) -> Source:
    """Makes a source for quantised weights.

    `scales` and `zeros` are [rows, groups]. Symmetric zero points are dropped, since kernels are faster without.
    """
    groups = scales.shape[1]
    if not groups or columns % (32 * groups):
        raise unsupported(f"groups that are not a multiple of 32 ({groups} over {columns} columns)")
    offset = zeros is not None and bool((zeros != 2 ** (bits - 1)).any())

    def fill(run: range, out: Matrix) -> None:
        fill_codes(run, out)
        for destination, values in ((out.scales, scales), (out.zeros, zeros)):
            if destination is not None and values is not None:
                destination.copy_(_regridded(values, (1, columns // groups), run, tp_slice.columns, out))

    scheme = Scheme(MatrixFormat.integer(bits), slice_group(columns // groups, tp_slice), offset)
    return Source.by_runs(scheme, tp_slice, fill)


def slice_group(stored: int, tp_slice: Slice) -> int:
    """Returns the group size of a slice. If the slice splits a group, all groups shrink and their scales repeat."""
    if len(tp_slice.columns) % 32:
        raise StartupError(
            f"--tensor-parallel-size leaves each rank {len(tp_slice.columns)} columns of a quantised matrix, "
            "which is no multiple of 32. Use fewer ranks."
        )
    return math.gcd(stored, len(tp_slice.columns))


def _regridded(values: Tensor, grid: tuple[int, int], rows: range, columns: range, out: Matrix) -> Tensor:
    """Resamples scales or zeros from blocks of size `grid` to the blocks of `out` for these rows and columns."""
    for axis, (span, stored, own) in enumerate(zip((rows, columns), grid, (out.block_rows, out.group))):
        if stored == own:
            values = values.narrow(axis, span.start // own, len(span) // own)
        else:
            values = values.index_select(axis, torch.arange(span.start, span.stop, own, device=values.device) // stored)
    return values


def _transposed_groups(shards: Shards, module: str, rows: int, bits: int) -> tuple[Tensor, Tensor]:
    """Returns the scales [rows, groups], and the packed zeros [groups, words]."""
    groups = shards.find(f"{module}.scales").shape[:1]
    scales = shards.read(shards.find(f"{module}.scales", (*groups, rows)))
    return scales.T, shards.read(_words(shards, f"{module}.qzeros", (*groups, rows * bits // 32)))


def _packed_bits(words: Stored, axis: int, columns: int) -> int:
    """Infers 4 or 8 bits from the shape, since checkpoints may mix them. A later check reports any other shape."""
    return 8 if words.shape[axis : axis + 1] == (columns // 4,) else 4


def _words(shards: Shards, name: str, shape: tuple[int, ...]) -> Stored:
    if (dtype := shards.find(name).dtype) != torch.int32:
        raise unsupported(f"codes packed in {dtype}")
    return shards.find(name, shape)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpacks integer codes, the lowest bits first: int32 [n, words] -> [n, codes]."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)


def _check_order(shards: Shards, name: str, group: int) -> None:
    if name in shards.tensors:
        index = shards.read(shards.tensors[name])
        if (index != torch.arange(len(index), device=index.device) // max(group, 1)).any():
            raise unsupported("act-order (groups of scattered columns)")
