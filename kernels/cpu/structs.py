"""The ctypes structs that the C++ kernels read. Their fields are in the same order as in the C++ headers."""

import weakref
from collections.abc import Callable
from ctypes import Array, Structure, addressof, c_float, c_int8, c_int64, c_void_p
from dataclasses import astuple
from functools import cache, wraps
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.weights import Attention, DeltaNet, Experts, Lora, Matrix, MatrixFormat, Norm

T = TypeVar("T")
GROUP = 32
FORMATS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    MatrixFormat.INT8: 3,
    MatrixFormat.INT4: 4,
    MatrixFormat.FP8: 5,
    MatrixFormat.BLOCKS: 6,
}
SUBSCALES = (None, "int8", "e4m3")
LAYOUT = (
    "block_words kv_heads head_dim state_layers key_heads value_heads state_dim "
    "conv_len max_updates updates_at decays_at aux_words hidden hidden_at state_blocks state_item_bytes fp8_kv"
)
ATTENTION = "layer heads gated first_position pairs causal window ring_first ring_pages ring_stride block_pages"
BATCH = "token position row slot offset count start first_sample"
SLOTS = "kv_blocks state_blocks pieces length token num_updates seed top_k"


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"The CPU kernels need a contiguous {dtype} tensor, not {tensor.dtype} {tensor.stride()}.")
    return tensor.data_ptr()


def _struct(integers: str, pointers: str = "", floats: str = "") -> type[Structure]:
    kinds = ((integers, c_int64), (pointers, c_void_p), (floats, c_float))
    return type("Struct", (Structure,), {"_fields_": [(name, kind) for names, kind in kinds for name in names.split()]})


_BlockLayout = _struct("bits group block subscales mins high_bits_at subscales_at scales_at row_bytes", "table")
_Matrix = _struct("format rows columns groups scale_count block_rows", "data scales zeros bias tail layout")
_Experts = _struct("first count", "gate_up down")
_Lora = _struct("format slots rank columns rows parts edge0 edge1 edge2 edge3 edge4", "a b ranks")
_Attention = _struct(ATTENTION, "query_norm key_norm rotary", "query_eps key_eps")
_DeltaNet = _struct("layer", "conv rate dt_bias norm", "eps")
_Pool = _struct(f"format {LAYOUT}", "data")
_Slots = _struct("most_blocks vocabulary", f"{SLOTS} sampling_params token_counts")
_Batch = _struct("decode_rows tokens rows", f"{BATCH} angles")


class _Pointer(c_void_p):
    """Keeps its struct alive, which a recorded call relies on."""

    def __init__(self, struct: Structure) -> None:
        super().__init__(addressof(struct))
        self.struct = struct


def _kept(make: Callable[[T], Structure]) -> Callable[[T], c_void_p]:
    """Wraps `make` to return a pointer to its struct, which is built once for each frozen object."""
    known: dict[int, tuple[c_void_p, Any]] = {}

    @wraps(make)
    def find(value: T) -> c_void_p:
        if (key := id(value)) not in known:
            entry = _Pointer(make(value)), weakref.ref(value, lambda _: known.pop(key))
            known.setdefault(key, entry)  # The loader's threads may get here together.
        return known[key][0]

    return find


@_kept
def of_layout(layout: BlockLayout) -> Structure:
    kinds = layout.bits, layout.group, layout.block, SUBSCALES.index(layout.subscales), layout.mins
    return _BlockLayout(*kinds, *layout.offsets[1:], layout.table and addressof(_table(layout.table)))


@cache
def _table(values: tuple[int, ...]) -> Array[c_int8]:
    return (c_int8 * len(values))(*values)


@_kept
def of_matrix(matrix: Matrix) -> Structure:
    scale_count = 0 if matrix.scales is None else matrix.scales.shape[1]
    tensors = matrix.data, matrix.scales, matrix.zeros, matrix.bias
    parts = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
    kind = FORMATS[matrix.data.dtype if matrix.format is MatrixFormat.DENSE else matrix.format]
    sizes = matrix.rows, matrix.columns, -(-matrix.columns // GROUP), scale_count, matrix.block_rows
    return _Matrix(
        kind, *sizes, *parts, matrix.tail and of_matrix(matrix.tail), matrix.layout and of_layout(matrix.layout)
    )


@_kept
def of_experts(stack: Experts) -> Structure:
    return _Experts(stack.first, stack.count, of_matrix(stack.gate_up), of_matrix(stack.down))


@_kept
def of_lora(layer: Lora) -> Structure:
    (slots, rank, rows), dtype = layer.b.shape, layer.b.dtype
    edges = [*accumulate(layer.parts, initial=0), rows, rows, rows][:5]
    tensors = address(layer.a, dtype), address(layer.b, dtype), address(layer.ranks, torch.int32)
    return _Lora(FORMATS[dtype], slots, rank, layer.a.shape[2], rows, len(layer.parts), *edges, *tensors)


@_kept
def of_attention(layer: Attention) -> Structure:
    weights, epsilons = zip(*(norm_parts(norm) for norm in (layer.query_norm, layer.key_norm)))
    integers = layer.layer, layer.heads, layer.gated, layer.first_position, layer.rotary.shape[2], layer.causal
    ring = astuple(layer.ring) if layer.ring else (0,) * 5
    return _Attention(*integers, *ring, *weights, address(layer.rotary), *epsilons)


@_kept
def of_deltanet(layer: DeltaNet) -> Structure:
    return _DeltaNet(layer.layer, *map(address, (layer.conv, layer.rate, layer.dt_bias)), *norm_parts(layer.norm))


@_kept
def of_pool(pool: Pool) -> Structure:
    sizes = (getattr(pool.layout, name) for name in LAYOUT.split())
    return _Pool(FORMATS[pool.data.dtype], *sizes, address(pool.words))


@_kept
def of_slots(slots: Slots) -> Structure:
    tables = (address(getattr(slots, name), torch.int32) for name in SLOTS.split())
    others = address(slots.sampling_params), address(slots.token_counts, torch.int16)
    return _Slots(slots.kv_blocks.shape[1], slots.token_counts.shape[1], *tables, *others)


@_kept
def of_batch(batch: Batch) -> Structure:
    columns = (address(getattr(batch, name), torch.int32) for name in BATCH.split())
    angles = None if batch.angles is None else address(batch.angles)
    return _Batch(batch.decode_rows, batch.tokens, batch.rows, *columns, angles)


def of_step(batch: Batch, slots: Slots, pool: Pool) -> tuple[c_void_p, c_void_p, c_void_p]:
    return of_batch(batch), of_slots(slots), of_pool(pool)


def norm_parts(norm: Norm | None) -> tuple[int | None, float]:
    return (None, 0.0) if norm is None else (address(norm.weight), norm.eps)
