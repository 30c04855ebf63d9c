"""The arithmetic of merging an adapter into one matrix, which is PEFT's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pagemill.engine.lora.peft import AdapterFiles, Change
from pagemill.engine.weights.shards import Stored

# A function of this type returns a range of a matrix's rows, as a new float32 tensor.
Rows = Callable[[range], Tensor]
# This many weights are merged at a time, which is 8 MB in float32.
SLAB = 1 << 21


def slabs(run: range, columns: int) -> list[range]:
    step = max(SLAB // columns, 1)
    return [run[start : start + step] for start in range(0, len(run), step)]


class Product(NamedTuple):
    """The low-rank update `left @ right`, scale included, of each matrix in a stack. Only experts have several."""

    left: Tensor  # [matrices, rows of each, rank]
    right: Tensor  # [matrices, rank, columns]

    def add_to(self, values: Tensor, run: range) -> None:
        height = self.left.shape[1]
        for index in range(run.start // height, math.ceil(run.stop / height)):
            top = index * height
            start, stop = max(run.start, top), min(run.stop, top + height)
            left = self.left[index, start - top : stop - top]
            values[start - run.start : stop - run.start].addmm_(left, self.right[index])


@dataclass
class Update:
    """A `Change` that has been checked and read. Only its copy of the whole matrix is read later, by rows."""

    height: int
    whole: Rows | None = None
    tokens: tuple[list[int], Tensor] | None = None  # These are the trained tokens' ids and their rows.
    product: Product | None = None
    added: Tensor | None = None
    # DoRA's magnitudes are [rows, 1], or [1, columns] for an embedding, whose outputs are its columns.
    magnitude: Tensor | None = None
    by_column: bool = False
    _column_norms: Tensor | None = None

    def rows(self, run: range, base_rows: Rows) -> Tensor:
        values = self._sum(run, base_rows)
        if self.magnitude is None:
            return values
        if not self.by_column:
            return values.mul_(self.magnitude[run.start : run.stop] / values.norm(dim=1, keepdim=True))
        if self._column_norms is None:
            runs = slabs(range(self.height), values.shape[1])
            squares = [self._sum(each, base_rows).square().sum(0) for each in runs]
            self._column_norms = torch.stack(squares).sum(0).sqrt()
        return values.mul_(self.magnitude / self._column_norms)

    def _sum(self, run: range, base_rows: Rows) -> Tensor:
        values = (self.whole or base_rows)(run)
        if self.tokens:
            ids, rows = self.tokens
            inside = [index for index, token in enumerate(ids) if token in run]
            if inside:
                values[[ids[index] - run.start for index in inside]] = rows[inside]
        if self.product:
            self.product.add_to(values, run)
        return values if self.added is None else values.add_(self.added[run.start : run.stop])


def read_update(
    files: AdapterFiles,
    change: Change,
    module_a: Stored | None,
    shape: tuple[int, int],
    matrices: int,
    device: torch.device,
) -> Update:
    """Reads the change of a stack of `matrices` that has this `shape` in all. Raises ValueError if it does not fit.

    `module_a` is the A of the module's weight, whose rank sets the scale of a bias. Any other tensor counts as a matrix
    with a row for each entry of its first dimension.
    """
    rows, columns = shape

    def as_matrix(stored: Stored, height: int, width: int) -> Stored:
        # Stacked experts have three dimensions, of which the first two are rows.
        stored_rows = math.prod(stored.shape[: 2 if matrices > 1 else 1])
        if stored_rows != height or math.prod(stored.shape) != height * width:
            shape = list(stored.shape)
            raise ValueError(f"{stored.name} has the shape {shape}, and this model needs {height} by {width}")
        return replace(stored, shape=(height, width))

    update = Update(rows)
    if change.whole:
        whole = as_matrix(change.whole, rows, columns)
        update.whole = lambda run: files.floats(whole, slice(run.start, run.stop)).to(device)
    if change.token_rows:
        ids = _token_ids(files, change.module, rows)
        update.tokens = ids, files.floats(as_matrix(change.token_rows, len(ids), columns)).to(device)
    if change.a and change.b:
        left, right = _factors(files, change, rows // matrices, columns, matrices)
        update.product = Product(left.to(device), right.to(device))
    if change.added and module_a:
        scale = files.scale(change.module, module_a.shape[0])
        update.added = scale * files.floats(as_matrix(change.added, rows, 1)).to(device)
    if change.magnitude:
        magnitude = files.floats(change.magnitude).to(device)
        if magnitude.numel() != (columns if change.transposed else rows):
            raise ValueError(f"{change.magnitude.name} does not have a value for each output")
        update.magnitude, update.by_column = (
            magnitude.view((1, -1) if change.transposed else (-1, 1)),
            change.transposed,
        )
    return update


def _factors(files: AdapterFiles, change: Change, rows: int, columns: int, matrices: int) -> tuple[Tensor, Tensor]:
    """Returns the fields of a `Product` for `matrices` of this size."""
    assert change.a and change.b
    found = [list(change.a.shape), list(change.b.shape)]
    mismatch = ValueError(f"{change.module} has the shapes {found}, and this model's matrix is {rows} by {columns}")
    if min(map(len, found)) < 2:
        raise mismatch
    # A convolution's factors have further dimensions, which belong to the columns.
    a, b = files.floats(change.a).flatten(1), files.floats(change.b).flatten(1)
    rank, sides = len(a) // matrices, (len(b), a.shape[1])
    # Older versions of PEFT computed the transpose for experts too.
    transposed = change.transposed or (matrices > 1 and sides != (rows, columns))
    wanted = (columns, rows) if transposed else (rows, columns)
    if not rank or not len(a) == b.shape[1] == rank * matrices or sides != wanted:
        raise mismatch
    # A's rows are ordered by expert and then by rank, and B's columns by rank and then by expert.
    a = a.view(matrices, rank, -1)
    b = b.mul_(files.scale(change.module, rank)).view(-1, rank, matrices).permute(2, 0, 1)
    return (a.transpose(1, 2), b.transpose(1, 2)) if transposed else (b, a)


def _token_ids(files: AdapterFiles, module: str, vocab_size: int) -> list[int]:
    ids = files.settings.get("trainable_token_indices") or files.settings.get("token_indices")
    if isinstance(ids, dict):
        # A tied head shares the embedding's tokens, unless it has an entry of its own.
        ids = next((own for name, own in ids.items() if module.endswith(name)), next(iter(ids.values())))
    if not isinstance(ids, list) or not all(isinstance(token, int) and 0 <= token < vocab_size for token in ids):
        raise ValueError(f"its trainable_token_indices are not ids in a vocabulary of {vocab_size}")
    return ids
