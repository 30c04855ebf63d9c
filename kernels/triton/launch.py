"""Every Triton kernel is started through `launch`, so that launches can be recorded or interpreted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from pagemill.kernels.triton.interpreter import interpret

# triton 3.6 cannot take a plain string as a default argument.
IEEE = tl.constexpr("ieee")


@dataclass(frozen=True)
class Launch:
    # This is a `triton.jit` function.
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    # These are the keyword arguments, including `num_warps` and `num_stages`.
    options: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in (*self.args, *self.options.values()) if isinstance(value, torch.Tensor)]

    def run(self) -> None:
        """Runs on a GPU, or in the interpreter on a CPU. With meta tensors it does nothing."""
        first = self.args[0]
        if first.is_cuda:
            self.kernel[self.grid](*self.args, **self.options)
        elif first.is_cpu:
            interpret(self.kernel, self.grid, self.args, self.options)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, /, **options: Any) -> None:
    """Runs `kernel[grid](first, **options)` on the device that holds `first`, unless the grid is empty."""
    if all(grid):
        # This is set explicitly, because Triton's default depends on its version.
        options.setdefault("enable_fp_fusion", True)
        _handler.get()(Launch(kernel, grid, (first,), options))


@contextmanager
def intercepted(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Hands each launch to `handler` instead of running it."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def cdiv(count: int, size: int) -> int:
    """Ceiling division for host code, where `triton.cdiv` would cost microseconds a call."""
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def dot(a, b, acc=None, precision: tl.constexpr = IEEE):
    """`a @ b + acc` in float32. `precision` matters for float32 inputs alone, where Triton's own default is TF32."""
    return tl.dot(a, b, acc, input_precision=precision)
