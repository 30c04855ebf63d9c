"""Allocates pinned host memory, as a CUDA tensor.

With unified addressing, pinned memory has the same address on the host and on the GPU. So torch's operations, Triton's
launcher and CUDA graphs all take such a tensor as they take any other.
"""

import ctypes
import platform
import weakref
from contextlib import suppress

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
LEAST_FREE_HOST_BYTES = GIB // 2  # Loading stops if pinning would leave less than this.
# Under the driver's limit, this much is left for the engine's other pinned buffers, such as the loader's.
SPARE_PINNED_BYTES = 2**28
PROBE_BYTES = 2**26


class _Allocation:
    """Owns one allocation of pinned memory. torch keeps this object alive for as long as a tensor uses the memory.

    It calls the driver directly, because torch's own pinned allocator would round the size up to a power of two.
    """

    def __init__(self, nbytes: int) -> None:
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if status := driver.cuMemHostAlloc(ctypes.pointer(address), ctypes.c_size_t(nbytes), PORTABLE_AND_MAPPED):
            raise TooLittleMemory(
                f"Too little memory: the driver cannot pin more host memory for weights (CUDA error {status}). "
                "Free some, pin less with --cpu-offload-gb, or use a smaller model."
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


def driver_limit(wanted: int) -> int:
    """Returns how many of the `wanted` bytes the driver will pin.

    Only WSL has a limit other than free memory. It may be under 1 GiB and cannot be queried, so this tries to pin them.
    """
    if "microsoft" not in platform.release().lower():
        return wanted
    held: list[_Allocation] = []
    with suppress(TooLittleMemory):
        while len(held) * PROBE_BYTES < wanted + SPARE_PINNED_BYTES:
            held.append(_Allocation(PROBE_BYTES))
    return min(max(len(held) * PROBE_BYTES - SPARE_PINNED_BYTES, 0), wanted)


def require_free_host_memory(nbytes: int) -> None:
    """Raises if the memory that was free before loading has been taken since, for example by another replica.

    The driver would go on pinning until the operating system killed some process.
    """
    if memory.free_host_bytes() - nbytes < LEAST_FREE_HOST_BYTES:
        raise TooLittleMemory(
            "Too little memory: host memory ran out while experts were moved there, because another replica or "
            "program took some. Free some, or use a smaller model or --quantization."
        )


def link_bandwidth(device: torch.device) -> float:
    """Measures the PCIe link's bytes per second, and checks that a kernel reads back what was written to the host."""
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
