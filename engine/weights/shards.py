"""Reads tensors from safetensors files.

The bytes are read into their destination and not mapped, because mapped pages would count as a second copy.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from io import FileIO
from itertools import product
from operator import eq
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.checkpoint.files import shard_files, text_name, text_names, unsupported
from pagemill.engine.errors import StartupError
from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.progress import Progress
from pagemill.engine.transfer import Stopwatch

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
# This is the safetensors format's own limit.
MAX_HEADER = 100_000_000
# One thread reads this many bytes at a time.
PIECE = 4 << 20
# One thread can saturate neither an NVMe disk nor the page cache.
READERS = 8
STAGING = 64 << 20
# A disk reads at least this many bytes at once, so smaller gaps between rows are read through rather than skipped.
PAGE = 4096
STACKED = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_scale_inv|_scale)?")
# compressed-tensors' MoEExpertPacker stacks each tensor of the experts' modules, whatever their format.
PACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj\.(\w+)")


@dataclass(frozen=True)
class Stored:
    """The location of a tensor in a safetensors file."""

    file: FileIO
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    # This is the tensor's full name in the file.
    name: str
    # In a window that leaves out columns, this many bytes lie between one row's end and the next row's start.
    gap: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def window(self, rows: range, columns: range) -> "Stored":
        """Returns a rectangle of this matrix, which must not be a window itself."""
        offset = self.offset + rows.start * self.row_bytes + columns.start * self.dtype.itemsize
        gap = self.row_bytes - len(columns) * self.dtype.itemsize
        return replace(self, offset=offset, shape=(len(rows), len(columns)), gap=gap)


class Shards:
    """The language model's tensors in a checkpoint, by their names without a prefix.

    `resources` closes what is opened here.
    """

    shows_progress = True

    def __init__(self, folder: Path, device: torch.device, resources: ExitStack, shard: Shard = WHOLE) -> None:
        self.folder, self.device = folder, device
        # This holds the `Stored.name` of each tensor that has been read.
        self.used: set[str] = set()
        self.tensors = self.open_tensors(resources)
        megabytes = sum(stored.nbytes for stored in self.tensors.values()) / shard.size / 1e6
        shown = self.shows_progress and shard.rank == 0
        self._progress = resources.enter_context(Progress(megabytes, "MB of weights", shown=shown))
        self._readers = resources.enter_context(ThreadPoolExecutor(READERS))
        self._staging: list[tuple[Tensor, Stopwatch]] = []

    def open_tensors(self, resources: ExitStack) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        for name in shard_files(self.folder):
            try:
                found |= read_header(resources.enter_context(FileIO(self.folder / name)))
            except OSError as error:
                raise unreadable(self.folder / name, error) from None
        tensors: dict[str, Stored] = {}
        for name, short in text_names(found).items():
            tensors |= _presented(short, found[name])
        return tensors

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> Stored:
        if name not in self.tensors:
            raise StartupError(f"The checkpoint in {self.folder} lacks the tensor {name}. Download the model again.")
        stored = self.tensors[name]
        if shape is not None and stored.shape != tuple(shape):
            raise StartupError(
                f"The tensor {name} in {stored.file.name} has the shape {list(stored.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that came with these weights."
            )
        return stored

    def read(self, stored: Stored, rows: slice | None = None) -> Tensor:
        """Reads a tensor, or some of its rows, to the device in its stored dtype."""
        shape = stored.shape if rows is None else (rows.stop - rows.start, *stored.shape[1:])
        out = torch.empty(shape, dtype=stored.dtype, device=self.device)
        self.read_into(out, stored, 0 if rows is None else rows.start)
        return out

    def read_floats(self, stored: Stored) -> Tensor:
        return self.read(stored).float()

    def equal(self, one: Stored, copy: Stored) -> bool:
        """Returns whether the two tensors have the same bytes. If so, `copy` is marked as used."""

        def pieces(stored: Stored) -> Iterator[bytes]:
            for start in range(0, stored.nbytes, PIECE):
                yield os.pread(stored.file.fileno(), min(PIECE, stored.nbytes - start), stored.offset + start)

        same = (one.dtype, one.shape) == (copy.dtype, copy.shape) and all(map(eq, pieces(one), pieces(copy)))
        if same:
            self.used.add(copy.name)
        return same

    def read_into(self, out: Tensor, stored: Stored, first_row: int = 0) -> None:
        self.used.add(stored.name)
        target, first = out.view(-1).view(torch.uint8), first_row * stored.row_bytes
        for start in range(0, len(target), STAGING):
            part = target[start : start + STAGING]
            if part.is_cpu:
                self._fill(part, stored, first + start)
            else:
                self._stage(part, stored, first + start)
            self._progress.update(len(part) / 1e6)

    def _stage(self, target: Tensor, stored: Stored, first: int) -> None:
        """Copies through two alternating buffers, so that the file is read into one while the other is uploaded."""
        if len(self._staging) < 2:
            buffer = torch.empty(STAGING, dtype=torch.uint8, device="cpu", pin_memory=target.is_cuda)
        else:
            buffer, copy = self._staging.pop(0)
            copy.wait()
        self._fill(buffer[: len(target)], stored, first)
        copy = Stopwatch(target.device)
        target.copy_(buffer[: len(target)], non_blocking=True)
        copy.stop()
        self._staging.append((buffer, copy))

    def _fill(self, target: Tensor, stored: Stored, first: int) -> None:
        """Fills `target` with the tensor's bytes from offset `first` on."""
        buffer = target.numpy()

        def read_piece(start: int) -> None:
            if stored.gap:
                _read_rows(buffer[start : start + PIECE], stored, first + start)
            else:
                _read(buffer[start : start + PIECE], stored.file, stored.offset + first + start)

        spread = self._readers.map if len(buffer) > PIECE else map
        try:
            list(spread(read_piece, range(0, len(buffer), PIECE)))
        except OSError as error:
            raise unreadable(stored.file.name, error) from None


def _read(out: np.ndarray, file: FileIO, offset: int) -> None:
    done = 0
    while done < len(out):
        if not (count := os.preadv(file.fileno(), [out[done:].data], offset + done)):
            raise StartupError(f"{file.name} was cut short while it loaded. Download the model again.")
        done += count


def _read_rows(out: np.ndarray, stored: Stored, first: int) -> None:
    """Reads a window's bytes from offset `first` on. The range may begin and end in the middle of a row."""
    width, stride = stored.row_bytes, stored.row_bytes + stored.gap
    rows = range(first // width, -(-(first + len(out)) // width))
    if stored.gap < PAGE:
        table = np.empty((len(rows), stride), np.uint8)
        _read(table.reshape(-1)[: -stored.gap], stored.file, stored.offset + rows.start * stride)
    else:
        table = np.empty((len(rows), width), np.uint8)
        for line, row in zip(table, rows):
            _read(line, stored.file, stored.offset + row * stride)
    out[:] = table[:, :width].reshape(-1)[first % width :][: len(out)]


def read_header(file: FileIO, with_tower: bool = False) -> dict[str, Stored]:
    size = os.fstat(file.fileno()).st_size
    opening = file.read(8)
    if opening == b"version ":
        raise StartupError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(opening, "little")
    tensors, end = {}, 8 + length
    try:
        if length > MAX_HEADER:
            raise ValueError("it has no header")
        for name, entry in (json.loads(file.read(length)) if end <= size else {}).items():
            if name == "__metadata__":
                continue
            first, last = (8 + length + int(offset) for offset in entry["data_offsets"])
            end = max(end, last)
            if with_tower or text_name(name):
                tensors[name] = Stored(file, first, _dtype(entry["dtype"]), tuple(map(int, entry["shape"])), name)
                if first < 8 + length or last - first != tensors[name].nbytes:
                    raise ValueError(f"{name!r} does not match its offsets")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{file.name} is not a safetensors file ({error}). Download the model again.") from None
    if end > size:
        raise StartupError(f"{file.name} is truncated: it ends at byte {size:,} of {end:,}. Download it again.")
    return tensors


def _presented(name: str, stored: Stored) -> dict[str, Stored]:
    """Presents a tensor of stacked experts as the tensors of ordinary modules. Any other stays as it is."""
    if len(stored.shape) == 3 and (stacked := STACKED.fullmatch(name)):
        # These are transformers' experts, which become one module with all their rows.
        experts, rows, columns = stored.shape
        return {f"{stacked[1]}.weight{stacked[2] or ''}": replace(stored, shape=(experts * rows, columns))}
    if not stored.shape or not stored.nbytes or not (packed := PACKED.fullmatch(name)):
        return {name: stored}
    # A scale may belong to a whole projection, so each expert's projections become modules again.
    projections, (experts, *shape) = packed[2].split("_"), stored.shape
    if shape:
        shape[0] //= len(projections)
    tensors, offset = {}, stored.offset
    for index, projection in product(range(experts), projections):
        tensors[f"{packed[1]}.{index}.{projection}_proj.{packed[3]}"] = replace(
            stored, offset=offset, shape=tuple(shape)
        )
        offset += stored.nbytes // (experts * len(projections))
    return tensors


def _dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise unsupported(f"FP8 other than E4M3 ({name})" if name.startswith("F8") else f"the dtype {name!r}")
    return DTYPES[name]


def unreadable(path: object, error: OSError) -> StartupError:
    remedy = "Check its permissions" if isinstance(error, PermissionError) else "Download the model again"
    return StartupError(f"{path} cannot be read ({error.strerror}). {remedy}.")
