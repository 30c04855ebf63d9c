"""The one way in which a Triton kernel is started, and the helpers that every kernel shares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from pagemill.kernels.triton.interpreter import interpret

IEEE = tl.constexpr("ieee")  # triton 3.6 cannot take a plain string as a default


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a `triton.jit` function
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]  # arguments by name, with `num_warps` and `num_stages`

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in (*self.args, *self.options.values()) if isinstance(value, torch.Tensor)]

    def run(self) -> None:
        """On a GPU, or in the interpreter on a CPU. Meta tensors have no values to compute."""
        first = self.args[0]
        if first.is_cuda:
            self.kernel[self.grid](*self.args, **self.options)
        elif first.is_cpu:
            interpret(self.kernel, self.grid, self.args, self.options)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, /, **options: Any) -> None:
    """`kernel[grid](first, **options)`, on the device that holds `first`. An empty grid is no launch."""
    if all(grid):
        options.setdefault("enable_fp_fusion", True)  # Triton's default depends on its version
        _handler.get()(Launch(kernel, grid, (first,), options))


@contextmanager
def intercepted(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Hand each launch to `handler` instead of running it."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def cdiv(count: int, size: int) -> int:
    """For the host: `triton.cdiv` costs microseconds a call."""
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def dot(a, b, acc=None, precision: tl.constexpr = IEEE):
    """`a @ b + acc` in float32. `precision` matters for float32 inputs alone, where Triton's own default is TF32."""
    return tl.dot(a, b, acc, input_precision=precision)
