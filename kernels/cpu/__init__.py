"""The `cpu` backend: C++ kernels that are compiled for this processor at first use."""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from pagemill.kernels.batch import RESCORED, Batch, Pool, Slots
from pagemill.kernels.cpu import packing, structs
from pagemill.kernels.cpu.build import Unavailable
from pagemill.kernels.cpu.library import Library, load
from pagemill.kernels.cpu.limits import read_bandwidth
from pagemill.kernels.cpu.recording import Recording
from pagemill.kernels.cpu.structs import address
from pagemill.kernels.reference import ReferenceKernels, dense
from pagemill.kernels.weights import Attention, Convolution, DeltaNet, Experts, Lora, Matrix, Norm, Router, Selector

__all__ = ["CpuKernels", "Unavailable", "read_bandwidth"]

T = TypeVar("T")
PLAIN, SWIGLU, ADD = range(3)
# The recurrence processes at most this many columns of a state at a time.
STRIP = 32


class CpuKernels(ReferenceKernels):
    """A token's result is bitwise independent of its batch and of the thread count, so `deterministic` has no effect.

    With a float16 state, that holds for prompts that are chunked at block boundaries. Head sizes that are not a
    multiple of the vector width fall back to the reference. No supported model is published with such a size.
    """

    name = "cpu"

    def __init__(self, deterministic: bool = False, path: str | None = None) -> None:
        self._native = load(path)
        self._lanes = self._native.panel_rows()
        self.path, self.threads = self._native.path, self._native.threads

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], T]]:
        """Runs `work`, and returns its result and a function that repeats it.

        If `work` computes only in C++, that function replays its calls, and returns the same tensors each time.
        """
        library, recording = self._native, Recording(self._native)
        self._native = cast(Library, recording)
        try:
            with recording:
                result = work()
        finally:
            self._native = library

        def replay() -> T:
            recording.replay()
            return result

        return result, replay if recording.complete else work

    def pack(self, matrix: Matrix) -> Matrix:
        return packing.pack(matrix, self._native)

    def embed(self, tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if not matrix.packed:
            return super().embed(tokens, matrix, dtype)
        out = torch.empty(len(tokens), matrix.columns, dtype=torch.float32)
        if not self._native.embed(structs.of_matrix(matrix), address(tokens, torch.int32), len(out), out.data_ptr()):
            raise IndexError(f"A token lies outside the embedding's {matrix.rows} rows.")
        return out if dtype is torch.float32 else out.to(dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.weight.shape != x.shape[1:]:
            raise ValueError(f"The activations do not fit a norm of width {len(norm.weight)}.")
        out = torch.empty_like(x)
        self._native.norm(address(x), *x.shape, *structs.norm_parts(norm), out.data_ptr())
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, swiglu: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        if not matrix.packed:
            return super().linear(x, matrix, norm=norm, swiglu=swiglu, add_to=add_to)
        (tokens, columns), rows = x.shape, matrix.outputs
        if columns != matrix.columns or (add_to is not None and add_to.shape != (tokens, rows)):
            raise ValueError(f"The activations do not fit a matrix of {rows} rows and {matrix.columns} columns.")
        if swiglu and not self._fuses_swiglu(matrix):
            return torch.stack([dense.swiglu(row) for row in self.linear(x, matrix, norm=norm)])
        if add_to is not None:
            out, epilogue = add_to, ADD
        elif swiglu:
            out, epilogue = x.new_empty(tokens, rows // 2), SWIGLU
        else:
            out, epilogue = x.new_empty(tokens, rows), PLAIN
        packed = structs.of_matrix(matrix)
        self._native.linear(packed, address(x), tokens, *structs.norm_parts(norm), epilogue, address(out))
        return out

    def _fuses_swiglu(self, matrix: Matrix) -> bool:
        if matrix.tail:
            return matrix.rows == matrix.tail.rows == matrix.tail.outputs
        return matrix.rows % (2 * self._lanes) == 0

    def route(self, x: Tensor, router: Router, token_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not router.matrix.packed:
            return super().route(x, router, token_rows)
        normed, (tokens, _) = self.norm(x, router.norm), x.shape
        logits, weights = self.linear(normed, router.matrix), x.new_empty(tokens, router.top_k + 1)
        ids, sizes = torch.empty_like(weights, dtype=torch.int32), (tokens, router.matrix.rows - 1, router.top_k)
        self._native.choose_experts(
            logits.data_ptr(), address(token_rows, torch.int32), *sizes, ids.data_ptr(), weights.data_ptr()
        )
        return normed, ids, weights

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor) -> Tensor:
        if not stacks[0].gate_up.packed:
            return super().experts(x, ids, weights, stacks, add_to)
        width = stacks[0].gate_up.columns
        if not x.shape == add_to.shape == (ids.shape[0], width) or weights.shape != ids.shape:
            raise ValueError(f"The activations do not fit experts of width {width}.")
        routed = address(x), address(ids, torch.int32), address(weights), *ids.shape
        for stack in stacks:
            self._native.experts(structs.of_experts(stack), *routed, address(add_to))
        return add_to

    def lora(self, x: Tensor, y: Tensor, layer: Lora, slots: Tensor, swiglu: bool) -> Tensor:
        tokens, rows = len(slots), layer.b.shape[2]
        if x.shape != (tokens, layer.a.shape[2]) or y.shape != (tokens, rows):
            raise ValueError(f"The activations do not fit an adapter of {rows} rows and {layer.a.shape[2]} columns.")
        out = y.new_empty(tokens, rows // 2) if swiglu else y
        given = structs.of_lora(layer), address(x), address(slots, torch.int32), tokens
        self._native.lora(*given, address(y), out.data_ptr() if swiglu else None)
        return out

    def attention_prologue(self, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        if pool.layout.head_dim % self._lanes:
            return super().attention_prologue(qkv, layer, batch, slots, pool)
        step = structs.of_step(batch, slots, pool)
        out = qkv.new_empty(qkv.shape[0], layer.heads, pool.layout.head_dim)
        self._native.attention_prologue(*step, structs.of_attention(layer), address(qkv), out.data_ptr())
        return out

    def attention(
        self, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool
    ) -> Tensor:
        if pool.layout.head_dim % self._lanes:
            return super().attention(queries, qkv, layer, batch, slots, pool)
        step = structs.of_step(batch, slots, pool)
        out = qkv.new_empty(qkv.shape[0], layer.heads * pool.layout.head_dim)
        self._native.attention(*step, structs.of_attention(layer), address(queries), address(qkv), out.data_ptr())
        return out

    def full_attention(self, qkv: Tensor, queries: slice) -> Tensor:
        (_, heads, length, dim), count = qkv.shape, queries.stop - queries.start
        if dim % 2 or not 0 <= queries.start < queries.stop <= length:
            raise ValueError(f"The queries do not fit {length} keys of size {dim}.")
        # Each task packs all the keys again, so there are only about four tasks for each thread.
        tasks_per_head = math.ceil(4 * self.threads / heads)
        span = math.ceil(count / tasks_per_head)
        out, form, data = torch.empty(count, heads * dim), structs.FORMATS[qkv.dtype], address(qkv, qkv.dtype)
        self._native.full_attention(form, data, heads, length, dim, queries.start, count, span, address(out))
        return out

    def deltanet(self, mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
        layout = pool.layout
        if layout.state_dim % STRIP:
            return super().deltanet(mixed, layer, batch, slots, pool)
        step = structs.of_step(batch, slots, pool)
        out = mixed.new_empty(mixed.shape[0], layout.value_heads * layout.state_dim)
        self._native.deltanet(*step, structs.of_deltanet(layer), address(mixed), out.data_ptr())
        return out

    def begin_step(self, batch: Batch, slots: Slots) -> None:
        self._native.begin_step(structs.of_batch(batch), structs.of_slots(slots))

    def sample(self, logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int) -> Tensor:
        (samples, width), out = logits.shape, torch.empty_like(logits_indices)
        rows = address(logits), samples, width, min(token_count, width), address(logits_indices, torch.int32)
        self._native.sample(structs.of_batch(batch), structs.of_slots(slots), *rows, out.data_ptr())
        return out

    def rescore(self, logits: Tensor, x: Tensor, head: Matrix) -> None:
        """Recomputes the largest logits with `head`.

        This is in C++, because torch's threads would keep spinning on the cores that the next kernel needs.
        """
        if not head.packed:
            return super().rescore(logits, x, head)
        if logits.shape != (len(x), head.rows) or x.shape[1] != head.columns:
            raise ValueError(f"The activations do not fit a head of {head.rows} rows and {head.columns} columns.")
        self._native.rescore(structs.of_matrix(head), address(x), len(x), RESCORED, address(logits))

    def convolve(
        self, x: Tensor, offsets: Tensor, layer: Convolution, token_rows: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        (taps, width), out = layer.base.shape, torch.empty_like(x) if add_to is None else add_to
        if not x.shape == out.shape == (len(offsets), width) or len(token_rows) != len(x):
            raise ValueError(f"The activations do not fit a convolution of width {width}.")
        inputs = address(x), address(offsets), address(layer.base), address(token_rows, torch.int32)
        sizes = len(x), width, taps, offsets.shape[1] // (2 * taps)
        self._native.convolve(*inputs, *sizes, layer.side, add_to is not None, address(out))
        return out

    def top_logits(self, logits: Tensor, top_k: int, token_count: int) -> tuple[Tensor, Tensor]:
        (tokens, width), top_k = logits.shape, min(top_k, token_count)
        values, ids = logits.new_empty(tokens, top_k), torch.empty(tokens, top_k, dtype=torch.int64)
        sizes = tokens, width, min(token_count, width), top_k
        self._native.top_logits(address(logits), *sizes, values.data_ptr(), ids.data_ptr())
        return values, ids

    def select_drafts(
        self, logits: Tensor, candidates: Tensor, projected: Tensor, selector: Selector, batch: Batch, depth: int
    ) -> None:
        rank, dtype = selector.successor.shape[1], selector.successor.dtype
        if logits.shape != candidates.shape or projected.shape != (len(logits), rank):
            raise ValueError(f"The activations do not fit a selector of rank {rank}.")
        inputs = address(logits), address(candidates, torch.int64), address(projected)
        codebooks = structs.FORMATS[dtype], address(selector.predecessor, dtype), address(selector.successor, dtype)
        self._native.select_drafts(structs.of_batch(batch), *inputs, logits.shape[1], rank, *codebooks)

    def end_step(self, sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool) -> None:
        self._native.end_step(*structs.of_step(batch, slots, pool), address(sampled, torch.int32), address(hidden))

    def copy_blocks(self, pairs: Tensor, pool: Pool) -> None:
        self._native.copy_blocks(structs.of_pool(pool), address(pairs, torch.int32), pairs.shape[0])
