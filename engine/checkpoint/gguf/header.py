"""Parses the header of a GGUF file: its metadata and its list of tensors.

The `gguf` package's reader makes an array for each token, which takes over ten seconds on Qwen3.5's vocabulary. It also
needs the whole file on disk, while this one can check a file before it is downloaded.
"""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pagemill.engine.errors import StartupError

CHUNK = 1 << 20
# A header with a vocabulary of 248,320 tokens takes about 11 MB.
MAX_HEADER = 100_000_000
MAX_DIMENSIONS = 4
STRING, ARRAY = 8, 9
NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
UINT32, UINT64 = 4, 10
# ik_llama.cpp numbers its own tensor types from here on.
FIRST_FOREIGN_TYPE = 97
# llama.cpp writes these types, and version 0.19 of the `gguf` package does not know them.
NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}


class TensorType(NamedTuple):
    number: int
    # A block holds this many weights.
    weights: int
    nbytes: int
    # A block takes this many bytes once it is loaded.
    loaded_bytes: int

    def size(self, weights: int) -> int:
        return weights // self.weights * self.nbytes


# These are the supported types. `engine/weights/gguf_blocks.py` converts those that have blocks.
TYPES = {
    "F32": TensorType(0, 1, 4, 4),
    "F16": TensorType(1, 1, 2, 2),
    "BF16": TensorType(30, 1, 2, 2),
    "Q8_0": TensorType(8, 32, 34, 34),
    "Q6_K": TensorType(14, 256, 210, 210),
    "Q5_K": TensorType(13, 256, 176, 180),
    "Q5_1": TensorType(7, 32, 24, 24),
    "Q5_0": TensorType(6, 32, 22, 22),
    "Q4_K": TensorType(12, 256, 144, 148),
    "Q4_1": TensorType(3, 32, 20, 20),
    "Q4_0": TensorType(2, 32, 18, 18),
    "IQ4_XS": TensorType(23, 256, 136, 138),
    "IQ4_NL": TensorType(20, 32, 18, 18),
    "Q3_K": TensorType(11, 256, 110, 146),
    "IQ3_S": TensorType(21, 256, 110, 138),
    "Q2_K": TensorType(10, 256, 84, 164),
}
TYPE_NAMES = {kind.number: name for name, kind in TYPES.items()}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    # This counts from the start of the file.
    offset: int
    type: str
    # The dimensions are in torch's order, which is the reverse of the file's.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    try:
        with open(path, "rb") as file:
            return parse_header(path, iter(partial(file.read, CHUNK), b""), os.fstat(file.fileno()).st_size)
    except OSError as error:
        remedy = "Check its permissions" if isinstance(error, PermissionError) else "Download it again"
        raise StartupError(f"{path} cannot be read ({error.strerror}). {remedy}.") from None


def parse_header(path: Path, chunks: Iterator[bytes], size: int) -> Header:
    """Takes from `chunks`, which are the file's `size` bytes, only as many as the header needs."""
    reader = _Reader(chunks)
    try:
        _check_version(path, reader)
        tensor_count, key_count = reader.value(UINT64), reader.value(UINT64)
        metadata = {reader.value(STRING): reader.value(reader.value(UINT32)) for _ in range(key_count)}
        entries = [_tensor_entry(reader) for _ in range(tensor_count)]
        data_start = reader.position + -reader.position % int(metadata.get("general.alignment", 32))
        _check_types(path, {number for _, _, number, _ in entries})
        tensors, end = {}, 0
        for name, shape, number, offset in entries:
            kind = TYPES[TYPE_NAMES[number]]
            if name in tensors or not math.prod(shape) or shape[-1] % kind.weights:
                raise ValueError(f"the entry of the tensor {name[:100]!r} is invalid")
            tensors[name] = TensorInfo(path, data_start + offset, TYPE_NAMES[number], shape)
            end = max(end, data_start + offset + kind.size(math.prod(shape)))
    except EOFError:
        raise StartupError(
            f"{path} is truncated: it ends at byte {size:,}, in its header. Download it again."
        ) from None
    except (ValueError, TypeError, ArithmeticError) as error:
        raise StartupError(f"{path} is damaged: {error}. Download it again.") from None
    if end > size:
        raise StartupError(f"{path} is truncated: it ends at byte {size:,} of {end:,}. Download it again.")
    return Header(path, metadata, tensors)


class _Reader:
    """Reads values in order. It raises EOFError at the end of the file, and ValueError for an impossible value."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data = chunks, bytearray()
        self.position = 0

    def take(self, count: int) -> bytearray:
        start, self.position = self.position, self.position + count
        self._load(self.position)
        return self._data[start : self.position]

    def value(self, kind: int) -> Any:
        if kind == ARRAY:
            item, count = self.value(UINT32), self.value(UINT64)
            return self._strings(count) if item == STRING else self._numbers(item, count).tolist()
        if kind == STRING:
            return self._strings(1)[0]
        number = self._numbers(kind, 1)[0]
        # Going through the shortest decimal restores what the author wrote, such as 0.95 for 0.949999988.
        return float(str(number)) if isinstance(number, np.float32) else number.item()

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        dtype = np.dtype(NUMBERS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        """This loop runs for each token and each merge, so it avoids method calls."""
        data, end, length_at, strings = self._data, self.position, struct.Struct("<Q").unpack_from, []
        # Each string starts with 8 bytes of length. Loading that many refuses an impossible count at once.
        self._load(end + 8 * count)
        for _ in range(count):
            start = end + 8
            if start > len(data):
                self._load(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                self._load(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _load(self, end: int) -> None:
        if end > MAX_HEADER:
            raise ValueError(f"its header claims more than {MAX_HEADER:,} bytes")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise EOFError
            self._data += chunk


def _check_version(path: Path, reader: _Reader) -> None:
    opening = reader.take(8)
    if opening == b"version ":
        raise StartupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if not opening.startswith(b"GGUF"):
        raise StartupError(f"{path} is not a GGUF file. Name a GGUF file, or a folder with safetensors weights.")
    # Version 3 differs from 2 only in allowing big-endian files, whose version reads as a huge number here.
    if (version := int.from_bytes(opening[4:], "little")) not in (2, 3):
        found = "is big-endian" if version > 0xFFFF else f"has GGUF version {version}"
        raise StartupError(f"{path} {found}, which is not supported. Use a little-endian file of version 2 or 3.")


def _tensor_entry(reader: _Reader) -> tuple[str, tuple[int, ...], int, int]:
    """Returns a tensor's name, its shape, its type's number and its offset in the data."""
    name, dimensions = reader.value(STRING), reader.value(UINT32)
    if not 1 <= dimensions <= MAX_DIMENSIONS:
        raise ValueError(f"the tensor {name[:100]!r} has {dimensions} dimensions")
    shape = [reader.value(UINT64) for _ in range(dimensions)]
    return name, tuple(reversed(shape)), reader.value(UINT32), reader.value(UINT64)


def _check_types(path: Path, numbers: set[int]) -> None:
    if not (others := sorted(numbers - TYPE_NAMES.keys())):
        return
    from gguf import GGMLQuantizationType  # Only this error needs the package.

    known = NEWER_TYPES | {kind.value: kind.name for kind in GGMLQuantizationType}
    names = ", ".join(known.get(number, f"number {number}") for number in others[:8])
    origin = " (ik_llama.cpp's own)" if others[-1] >= FIRST_FOREIGN_TYPE else ""
    raise StartupError(
        f"{path} has tensors of a type that is not supported: {names}{origin}. "
        f"Choose a file with only these types, such as a Q4_K_M: {', '.join(TYPES)}."
    )
