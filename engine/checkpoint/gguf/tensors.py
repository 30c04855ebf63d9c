"""Describes where a checkpoint's tensor lies in GGUF files, and what llama.cpp's converter did to it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from pagemill.engine.checkpoint.gguf.header import TYPES, Header
from pagemill.engine.errors import StartupError

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A range of bytes in a file."""

    path: str
    offset: int
    nbytes: int


class Swap(NamedTuple):
    """A reordering of rows or columns.

    From `start` on, the file's are viewed as [any, outer, inner, unit]. Swapping the two middle axes restores the
    checkpoint's order.
    """

    outer: int
    inner: int
    unit: int
    start: int = 0

    def order(self, length: int) -> np.ndarray:
        """Returns the position in the file of each of the checkpoint's `length` rows or columns."""
        moved = np.arange(self.start, length).reshape(-1, self.outer, self.inner, self.unit)
        return np.concatenate((np.arange(self.start), moved.swapaxes(1, 2).ravel()))


@dataclass(frozen=True)
class GgufTensor:
    """The parts, one after the other, hold a matrix whose columns are the last axis of `shape`."""

    # This is the name in the file, for messages.
    name: str
    type: str
    # This is the shape in a safetensors checkpoint.
    shape: Shape
    parts: list[Part]
    row_swap: Swap | None = None
    column_swap: Swap | None = None
    # The file holds this function of the checkpoint's values.
    stored_as: Literal["x", "x + 1", "-exp(x)"] = "x"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "GgufTensor":
        row_swap, column_swap = (fields[key] and Swap(*fields[key]) for key in ("row_swap", "column_swap"))
        shape, parts = tuple(fields["shape"]), [Part(*part) for part in fields["parts"]]
        return cls(fields["name"], fields["type"], shape, parts, row_swap, column_swap, fields["stored_as"])

    @property
    def quantised(self) -> bool:
        return TYPES[self.type].weights > 1

    @property
    def loaded_bytes(self) -> int:
        return math.prod(self.shape) // TYPES[self.type].weights * TYPES[self.type].loaded_bytes


class TensorTable:
    """A file's tensors, which are taken by name and checked against the shape that the metadata implies."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.unused = set(header.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.header.tensors

    def first_of(self, *names: str) -> str:
        """Returns the first name that the file has. If it has none, the first one goes into the later error."""
        return next((name for name in names if name in self), names[0])

    def rows(self, name: str) -> int:
        return math.prod(self._shape(name)[:-1])

    def take(self, name: str, shape: Shape) -> GgufTensor:
        """The leading axes may be grouped differently in the file, as when the converter dropped an axis of 1."""
        stored = self._shape(name)
        if (math.prod(stored), stored[-1]) != (math.prod(shape), shape[-1]):
            raise StartupError(
                f"{self.header.path} is damaged or not supported: its tensor {name} has the shape {list(stored)}, "
                f"where its metadata implies {list(shape)}. Convert or download it again."
            )
        self.unused.discard(name)
        info = self.header.tensors[name]
        part = Part(str(info.path), info.offset, TYPES[info.type].size(math.prod(shape)))
        return GgufTensor(name, info.type, shape, [part])

    def split(self, name: str, shapes: list[Shape]) -> list[GgufTensor]:
        """Takes a tensor that holds several, stacked along their first axis."""
        whole = self.take(name, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        path, offset, _ = whole.parts[0]
        tensors = []
        for shape in shapes:
            nbytes = TYPES[whole.type].size(math.prod(shape))
            tensors.append(replace(whole, shape=shape, parts=[Part(path, offset, nbytes)]))
            offset += nbytes
        return tensors

    def joined(self, names: list[str], shape: Shape) -> GgufTensor:
        """Takes tensors of one size and type, which together hold the rows of one."""
        tensors = [self.take(name, (math.prod(shape) // len(names) // shape[-1], shape[-1])) for name in names]
        if len({tensor.type for tensor in tensors}) > 1:
            raise StartupError(f"In {self.header.path}, {' and '.join(names)} differ in type. Choose another file.")
        return replace(tensors[0], shape=shape, parts=[tensor.parts[0] for tensor in tensors])

    def check_both_or_neither_quantised(self, first: str, second: str) -> None:
        """One GEMM computes an expert's gate and up projections, and it cannot mix quantised weights with others."""
        types = [self.header.tensors[name].type for name in (first, second) if name in self]
        if len({TYPES[name].weights > 1 for name in types}) > 1:
            raise StartupError(
                f"In {self.header.path}, {first} is {types[0]} and {second} is {types[1]}. "
                "Experts with only one of the two quantised are not supported. Choose another file."
            )

    def _shape(self, name: str) -> Shape:
        if name not in self:
            raise StartupError(f"{self.header.path} lacks the tensor {name}. Name a whole model, or download it again.")
        return self.header.tensors[name].shape
