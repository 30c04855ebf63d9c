"""Runs a Triton kernel on CPU tensors, with the rounding that a GPU would have.

`TRITON_INTERPRET=1` would do, but it must be set before anything imports triton, it leaves a process unable to compile,
its bfloat16 arithmetic is garbage, and its TF32 is exact. So Triton's interpreter is driven here, one launch at a time.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from pagemill.kernels.triton.assembly import run_assembly

builder = interpreter.interpreter_builder
Handle = interpreter.TensorHandle


def interpret(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], order: Callable = iter
) -> None:
    """Runs a launch. `order` permutes the list of programs, since a GPU guarantees no order."""
    function = _rewritten(kernel.fn)
    named = {name: value for name, value in options.items() if name in kernel.arg_names}
    constants = {name for name, kind in inspect.get_annotations(kernel.fn).items() if "constexpr" in str(kind)}
    grid = (*grid, 1, 1)[:3]
    with _interpreting(), np.errstate(all="ignore"):
        values = inspect.getcallargs(kernel.fn, *args, **named)
        values = {name: v if name in constants else interpreter._implicit_cvt(v) for name, v in values.items()}
        builder.set_grid_dim(*grid)
        for program in order(list(itertools.product(*map(range, grid)))):
            builder.set_grid_idx(*program)
            function(**values)


@cache
def _rewritten(function: Callable) -> Callable:
    return interpreter.InterpretedFunction(function).rewrite()


@cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Finds Triton's interpreter patches once, since its search by reflection takes longer than a small launch."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    found = [(owner, name, inspect.getattr_static(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    return [
        *found,
        (triton.JITFunction, "__call__", lambda self, *args, **named: _rewritten(self.fn)(*args, **named)),
        (triton.JITFunction, "__get__", lambda self, tensor, _: self if tensor is None else partial(self, tensor)),
        # numpy now rejects the `__index__` that triton 3.6 installs.
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
        (builder, "get_bf16", lambda value: _downcast(np.array([value]), tl.bfloat16)),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", lambda source, kind, _: _cast(source, kind)),
        (builder, "binary_op", _binary),
        (builder, "create_dot", _dot),
        (builder, "create_inline_asm", _assembly),
    ]


@contextmanager
def _interpreting() -> Iterator[None]:
    scope = interpreter._LangPatchScope()
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        try:
            for patch in _patches():
                scope.set_attr(*patch)
            yield
        finally:
            scope.restore()


def _upcast(value: Any) -> np.ndarray:
    """Returns a value as numbers. The interpreter holds bfloat16 and FP8 as raw bits."""
    if value.dtype.scalar.is_fp8e4nv():
        return torch.tensor(value.data).view(torch.float8_e4m3fn).float().numpy()
    return (value.data.astype(np.uint32) << 16).view(np.float32) if value.dtype.scalar.is_bf16() else value.data


def _downcast(data: np.ndarray, kind: Any) -> Any:
    if kind.is_fp8e4nv():
        return Handle(torch.tensor(data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), kind)
    if not kind.is_bf16():
        return Handle(data.astype(interpreter._get_np_dtype(kind)), kind)
    bits = data.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Handle(np.where(np.isnan(data), 0x7FC0, nearest_even).astype(np.uint16), kind)


def _cast(source: Any, kind: Any) -> Any:
    return _downcast(_upcast(source), kind.scalar)


def _binary(left: Any, right: Any, operation: Callable) -> Any:
    if left.dtype.scalar.is_int1():
        return type(builder).binary_op(builder, left, right, operation)
    result = operation(_upcast(left), _upcast(right))
    return _downcast(result, tl.int1 if result.dtype == bool else left.dtype.scalar)


def _assembly(text: str, constraints: str, values: list[Any], kinds: list[Any], pure: bool, pack: int) -> Any:
    outputs = [interpreter._get_np_dtype(kind.scalar) for kind in kinds]
    made = run_assembly(text, [value.data for value in values], outputs, pack)
    return SimpleNamespace(get_result=lambda index: Handle(made[index], kinds[index].scalar))


def _dot(left: Any, right: Any, total: Any, precision: Any, _: Any) -> Any:
    operands = [_upcast(operand).astype(total.data.dtype) for operand in (left, right)]
    if left.dtype.scalar.is_fp32() and precision.name == "TF32":
        operands = [(operand.view(np.uint32) & 0xFFFFE000).view(np.float32) for operand in operands]
    # This avoids matmul: unlike a tensor core, a BLAS may sum a row in an order that depends on its place in the tile.
    sums = np.einsum("...ik,...kj->...ij", *map(np.ascontiguousarray, operands))
    return Handle(sums + total.data, total.dtype.scalar)
