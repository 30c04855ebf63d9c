"""Copies the experts that a step chose from host memory to the GPU, without any read by the host."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.launch import launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.routing import SCAN
from pagemill.kernels.triton.tuning import Tuning

# This many programs share an expert, and each copies this many bytes at a time. PCIe needs many reads in flight.
PROGRAMS, BYTES = 4, 8192


def copy_experts(ids: Tensor, source: Tensor, target: Tensor, tuning: Tuning) -> None:
    count, size = source.shape
    launch(
        _copy_experts, (count, PROGRAMS), ids, pairs=ids.numel(), source=source, out=target, size=size,
        SCAN=SCAN, BYTES=BYTES, num_warps=8, launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pairs"])
def _copy_experts(ids, pairs, source, out, size, SCAN: tl.constexpr, BYTES: tl.constexpr):
    await_inputs()
    expert, lane = tl.program_id(0), tl.arange(0, SCAN)
    chosen = tl.zeros((SCAN,), tl.int32)
    for start in range(0, pairs, SCAN):
        chosen |= (tl.load(ids + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
    if tl.max(chosen) > 0:
        first = expert.to(tl.int64) * size
        for piece in range(tl.program_id(1), tl.cdiv(size, BYTES), tl.num_programs(1)):
            at = piece * BYTES + tl.arange(0, BYTES)
            tl.store(out + first + at, tl.load(source + first + at, at < size), at < size)
