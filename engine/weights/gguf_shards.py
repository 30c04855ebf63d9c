"""Reads tensors from GGUF files, and undoes what llama.cpp's converter did to them. No file is mapped into memory."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from io import FileIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import GGUF_INDEX
from pagemill.engine.checkpoint.gguf.header import TYPES
from pagemill.engine.checkpoint.gguf.tensors import GgufTensor
from pagemill.engine.checkpoint.identity import file_stamp
from pagemill.engine.errors import StartupError
from pagemill.engine.transfer import to_device
from pagemill.engine.weights.formats import Source, find_source
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES, block_source, dequantise_blocks
from pagemill.engine.weights.layout import Scheme, Slice, each_slab, row_view
from pagemill.engine.weights.rounding import quantize_into
from pagemill.engine.weights.shards import DTYPES, Shards, Stored, unreadable
from pagemill.kernels.weights import Matrix


@dataclass(frozen=True)
class GgufStored(Stored):
    """The inherited location is that of the tensor's first part. A quantised tensor's dtype is uint8."""

    tensor: GgufTensor = field(kw_only=True)

    @property
    def nbytes(self) -> int:
        if not self.tensor.quantised:
            return self.tensor.loaded_bytes
        # This counts each row's padding too, which is 2% of a narrow expert.
        return math.prod(self.shape[:-1]) * _row_bytes(self.tensor.type, self.shape[-1])


class GgufShards(Shards):
    """The language model's tensors in the GGUF files that a folder's index names."""

    section = "tensors"

    def open_tensors(self, resources: ExitStack) -> dict[str, Stored]:
        index = read_object(self.folder / GGUF_INDEX)
        self._files = {}
        for path, stamp in index["files"].items():
            try:
                self._files[path] = resources.enter_context(FileIO(path))
            except OSError as error:
                raise unreadable(path, error) from None
            if file_stamp(Path(path)) != stamp:
                raise StartupError(f"{path} has changed since the start. Start pagemill again.")
        tensors: dict[str, Stored] = {}
        for name, fields in index[self.section].items():
            tensor = GgufTensor.from_json(fields)
            path, offset, _ = tensor.parts[0]
            dtype = DTYPES.get(tensor.type, torch.uint8)
            tensors[name] = GgufStored(self._files[path], offset, dtype, tensor.shape, tensor.name, tensor=tensor)
        return tensors

    def read_floats(self, stored: Stored) -> Tensor:
        tensor = _described(stored)
        values = self._values(tensor, _row_order(tensor)).float().view(tensor.shape)
        if tensor.stored_as == "x + 1":
            return values - 1
        return values.neg().log() if tensor.stored_as == "-exp(x)" else values

    def source(self, module: str, rows: int, columns: int, target: Scheme, tp_slice: Slice) -> Source:
        """Quantised weights keep their type, and the others become `target`."""
        tensor = _described(self.find(f"{module}.weight", (rows, columns)))
        order, own = _row_order(tensor), slice(tp_slice.columns.start, tp_slice.columns.stop)
        if tensor.quantised:
            runs = _runs(tensor.column_swap.order(columns)) if tensor.column_swap else None
            return block_source(
                tensor.type, lambda run: self._bytes(tensor, order[run.start : run.stop]), tp_slice, runs
            )
        if not tensor.row_swap and not tensor.column_swap:
            # These weights lie in the file as they would in a safetensors one.
            return find_source(self, {}, module, rows, columns, target, tp_slice)

        def fill(run: range, out: Matrix) -> None:
            def fill_slab(slab: slice) -> None:
                values = self._values(tensor, order[run.start : run.stop][slab])[:, own]
                if out.quantised:
                    quantize_into(row_view(out, slab), values.contiguous())
                else:
                    out.data[slab] = values

            each_slab(out, fill_slab)

        return Source.by_runs(target, tp_slice, fill)

    def _values(self, tensor: GgufTensor, rows: np.ndarray) -> Tensor:
        """Returns these rows of the file as floating-point numbers, with their columns in the checkpoint's order."""
        raw = self._bytes(tensor, rows)
        values = dequantise_blocks(tensor.type, raw) if tensor.quantised else raw.view(DTYPES[tensor.type])
        if tensor.column_swap:
            return values.index_select(1, to_device(tensor.column_swap.order(tensor.shape[-1]), self.device))
        return values

    def _bytes(self, tensor: GgufTensor, rows: np.ndarray) -> Tensor:
        """Returns these rows of the file, as uint8 [rows, bytes]. Rows that are neighbours there are read together."""
        row_bytes, ascending = TYPES[tensor.type].size(tensor.shape[-1]), np.sort(rows)
        raw = torch.empty((len(rows), row_bytes), dtype=torch.uint8, device=self.device)
        remaining = raw.view(-1)
        for run in _runs(ascending):
            start, stop = run.start * row_bytes, run.stop * row_bytes
            for path, offset, nbytes in tensor.parts:
                first, count = max(start, 0), min(stop, nbytes) - max(start, 0)
                if count > 0:
                    piece = Stored(self._files[path], offset + first, torch.uint8, (count,), tensor.name)
                    self.read_into(remaining[:count], piece)
                    remaining = remaining[count:]
                start, stop = start - nbytes, stop - nbytes
        if np.array_equal(rows, ascending):
            return raw
        return raw.index_select(0, to_device(np.searchsorted(ascending, rows), self.device))


class GgufTowerShards(GgufShards):
    """The vision tower's tensors, by their names after `visual.`"""

    section = "tower"


@cache
def _row_bytes(type_name: str, columns: int) -> int:
    return BLOCK_TYPES[type_name].layout(columns).row_bytes


def _described(stored: Stored) -> GgufTensor:
    assert isinstance(stored, GgufStored)
    return stored.tensor


def _row_order(tensor: GgufTensor) -> np.ndarray:
    """Returns the file's row for each of the checkpoint's."""
    rows = math.prod(tensor.shape[:-1])
    return tensor.row_swap.order(rows) if tensor.row_swap else np.arange(rows)


def _runs(positions: np.ndarray) -> list[range]:
    """Splits `positions` into ranges of consecutive ones."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs]
