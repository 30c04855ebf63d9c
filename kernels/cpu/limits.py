"""Measures this machine's memory bandwidth."""

import time

import numpy as np

from pagemill.kernels.cpu.library import load

# The probe is several times the size of a large CPU cache.
PROBE_BYTES = 256 * 2**20


def read_bandwidth() -> float:
    """Returns the bytes a second that the kernels' threads read from memory, in the fastest pass of a 0.1 s run."""
    library = load()
    # numpy asks for huge pages, as the loader does. They also take less time to fault in.
    data = np.ones(PROBE_BYTES, np.uint8)
    best, until = 0.0, time.perf_counter() + 0.1
    while (start := time.perf_counter()) < until or not best:
        best = max(best, library.read_memory(data.ctypes.data, data.nbytes) / (time.perf_counter() - start))
    return best
