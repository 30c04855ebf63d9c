"""Allocates pinned host memory, as a CUDA tensor.

With unified addressing, pinned memory has the same address on the host and on the GPU. So torch's operations, Triton's
launcher and CUDA graphs all take such a tensor as they take any other.
"""

import ctypes
import weakref

import torch
from torch import Tensor

from pagemill.engine import memory
from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.options import EngineOptions
from pagemill.engine.sizing import GIB
from pagemill.engine.transfer import Stopwatch

PORTABLE_AND_MAPPED = 0x01 | 0x02  # These are the flags of cuMemHostAlloc, from cuda.h.
# Pinned memory cannot be swapped out, so this much is left for the server and the rest of the machine.
SPARE_HOST_BYTES = 2 * GIB
PROBE_BYTES = 2**26


class _Allocation:
    """torch keeps this object alive for as long as a tensor uses its memory.

    It calls the driver, because torch's own pinned allocator would round the size up to a power of two.
    """

    def __init__(self, nbytes: int) -> None:
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if status := driver.cuMemHostAlloc(ctypes.pointer(address), ctypes.c_size_t(nbytes), PORTABLE_AND_MAPPED):
            raise TooLittleMemory(
                f"Too little memory: the driver cannot pin more host memory for weights (CUDA error {status}). "
                "Free some, or use a smaller model or --quantization."
            )
        weakref.finalize(self, driver.cuMemFreeHost, address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def host_buffer(nbytes: int, device: torch.device) -> Tensor:
    """Returns uninitialised bytes in host memory, as a tensor on `device`."""
    if device.type != "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    return torch.as_tensor(_Allocation(nbytes), device=device)


def pinnable_bytes(options: EngineOptions, device: torch.device) -> int:
    """Returns the bytes of weights that one rank may keep in host memory."""
    # An integrated GPU's memory is the host's, so moving weights would gain nothing.
    if device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated:
        return 0
    # KV offloading's default size is a share of what the weights leave. A size that was asked for comes first.
    taken = SPARE_HOST_BYTES + int((options.kv_offloading_size or 0) * GIB)
    return max(memory.free_host_bytes() - taken, 0) // options.tensor_parallel_size


def link_bandwidth(device: torch.device) -> float:
    """Measures the bytes per second from host memory, and checks that a kernel reads there what was written."""
    written = torch.arange(PROBE_BYTES // 4, dtype=torch.int32, device=device)
    host = host_buffer(PROBE_BYTES, device).view(torch.int32).copy_(written)
    if (host != written).any():
        raise StartupError("This GPU does not read host memory correctly. Pass --cpu-offload-gb 0.")
    stopwatches = []
    for _ in range(4):
        stopwatches.append(Stopwatch(device))
        written.copy_(host)
        stopwatches[-1].stop()
    return PROBE_BYTES / min(stopwatch.wait() for stopwatch in stopwatches)
