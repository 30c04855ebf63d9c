"""Allocates matrices in the internal layout, and splits them into slabs of rows for conversion."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from pagemill.engine.transfer import one_thread
from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.weights import Matrix, MatrixFormat

# A temporary for one slab (the rows that are converted at once) has this many bytes. On a CPU, temporaries should fit
# the cache. On a GPU, launches should be few.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 25
# More threads than this only contend for the GIL.
MAX_THREADS = 8
HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Scheme:
    """A format with its grouping. Matrices of one scheme can be stacked."""

    format: MatrixFormat = MatrixFormat.DENSE
    group: int = 0
    zeros: bool = False
    block_rows: int = 1
    layout: BlockLayout | None = None

    def allocate(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Matrix:
        if self.format is MatrixFormat.DENSE:
            return Matrix(empty_tensor((rows, columns), dtype, device))
        if self.layout:
            return Matrix(
                empty_tensor((rows, self.layout.row_bytes), torch.uint8, device), self.format, layout=self.layout
            )
        groups = (rows // self.block_rows, columns // self.group)
        return Matrix(
            empty_tensor((rows, columns * self.format.bits // 8), torch.uint8, device),
            self.format,
            empty_tensor(groups, torch.float32 if self.format is MatrixFormat.FP8 else torch.float16, device),
            empty_tensor(groups, torch.uint8, device) if self.zeros else None,
            block_rows=self.block_rows,
        )


@dataclass(frozen=True)
class Slice:
    """The part of a stored matrix that one rank loads: a concatenation of row ranges, and one range of columns."""

    rows: list[range]
    columns: range

    @classmethod
    def whole(cls, rows: int, columns: int) -> "Slice":
        return cls([range(rows)], range(columns))

    @property
    def height(self) -> int:
        return sum(map(len, self.rows))

    def packed_columns(self, per_item: int) -> range:
        return range(self.columns.start // per_item, self.columns.stop // per_item)


def row_view(matrix: Matrix, rows: slice) -> Matrix:
    """Returns a view of `rows`. If blocks of rows share their scales, `rows` must consist of whole blocks."""
    blocks = slice(*(row // matrix.block_rows for row in rows.indices(matrix.rows)[:2]))
    scales, zeros = (None if part is None else part[blocks] for part in (matrix.scales, matrix.zeros))
    return Matrix(matrix.data[rows], matrix.format, scales, zeros, block_rows=matrix.block_rows, layout=matrix.layout)


def rows_of(tensor: Tensor, runs: list[range]) -> Tensor:
    return torch.cat([tensor[run.start : run.stop] for run in runs])


def each_slab(matrix: Matrix, work: Callable[[slice], object], item_bytes: int = 4) -> None:
    """Calls `work` with slices of rows that are small enough to convert at once. Each starts at a multiple of 8.

    `item_bytes` is the size of a weight in the temporaries of `work`.

    On a CPU each thread takes whole slabs. torch's own threads would synchronise after every small operation, which is
    many times slower as soon as another program uses a core.
    """
    step = max((CPU_SLAB if matrix.data.is_cpu else GPU_SLAB) // item_bytes // matrix.columns // 8, 1) * 8
    slabs = [slice(start, min(start + step, matrix.rows)) for start in range(0, matrix.rows, step)]
    if not _in_host_memory(matrix.data):
        for slab in slabs:
            work(slab)
        return
    # glibc keeps twice as much free memory as the largest block that it has freed. Without this untouched block, it
    # would release each slab's temporaries and fault them in again, which doubles the time.
    torch.empty(8 * CPU_SLAB, dtype=torch.uint8, device="cpu")
    with one_thread() as threads, ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        list(pool.map(torch.inference_mode()(work), slabs))


def _in_host_memory(tensor: Tensor) -> bool:
    # A tensor subclass may have no memory behind it.
    return type(tensor) is Tensor and tensor.is_cpu


def empty_tensor(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates an uninitialised tensor.

    On a CPU, asks Linux for huge pages, because small ones cost more to fault in than the file costs to read, and slow
    the kernels' prefetching.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and _in_host_memory(tensor) and tensor.nbytes > HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
