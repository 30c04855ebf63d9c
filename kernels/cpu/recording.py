"""Records the C++ calls of some work, so that they can be repeated without the Python code between them.

As in a CUDA graph, the calls keep their addresses, and the work must not depend on anything else that changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pagemill.kernels.cpu.library import Library

ALLOCATIONS = {torch.empty, torch.empty_like, Tensor.new_empty}
QUERIES = {Tensor.data_ptr, Tensor.is_contiguous, Tensor.__len__}
ATTRIBUTES = (Tensor.shape, Tensor.dtype)


class Recording(TorchFunctionMode):
    """Takes the place of the library, and watches torch while it is entered."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self._library = library
        self._calls: list[Callable[[], object]] = []
        self._tensors: list[Tensor] = []
        # This becomes false if torch reads or writes any values, which a replay would leave out.
        self.complete = True

    def __getattr__(self, name: str) -> Callable[..., int]:
        def call(*arguments: Any) -> int:
            native = partial(getattr(self._library, name), *arguments)
            self._calls.append(native)
            return native()

        return call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in ALLOCATIONS:
            self._tensors.append(result)
        elif function is Tensor.clone:  # The decoder keeps some residuals for a block drafter.
            self._tensors.append(result)
            self._calls.append(partial(result.copy_, args[0]))
        elif function not in QUERIES and getattr(function, "__self__", None) not in ATTRIBUTES:
            self.complete = False
        return result

    def replay(self) -> None:
        for call in self._calls:
            call()
