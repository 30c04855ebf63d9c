"""The machine's limits, measured."""

import time

import torch

from pagemill.kernels.cpu.library import load

PROBE_BYTES = 256 * 2**20  # several times a large cache


def read_bandwidth() -> float:
    """Bytes a second that the kernels' threads can read from memory: the best pass in a tenth of a second."""
    library = load()
    data = torch.ones(PROBE_BYTES // 4)
    best, until = 0.0, time.perf_counter() + 0.1
    while (start := time.perf_counter()) < until or not best:
        best = max(best, library.read_memory(data.data_ptr(), data.nbytes) / (time.perf_counter() - start))
    return best
