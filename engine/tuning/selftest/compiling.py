"""Compiles recorded launches for a GPU that need not be present, and reads what the compiler made."""

import gc
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from pagemill.engine.tuning.watchdog import raise_if_sticky, watched
from pagemill.kernels.triton.launch import Launch, intercepted
from pagemill.kernels.triton.tuning import Tuning

T = TypeVar("T")
# Threads are enough, because the compiler and ptxas release the GIL.
THREADS = min(os.cpu_count() or 1, 8)


@dataclass(frozen=True)
class Compiled:
    """A compiled kernel's use of resources. Registers and spilled bytes are per thread."""

    name: str
    constants: dict[str, Any]
    registers: int
    spilled_bytes: int
    shared_bytes: int
    fits: bool
    ptx: str = field(repr=False)


def recorded(work: Callable[[], object]) -> list[Launch]:
    """Returns the launches that `work` makes, without running them."""
    launches: list[Launch] = []
    with intercepted(launches.append):
        work()
    return launches


def recorded_under_watch(
    work: Callable[[], object], device: torch.device, subject: str, record: Path | None
) -> list[Launch]:
    """Records launches under the watchdog, since torch's own operations do run and can crash."""
    with watched(subject, record):
        try:
            launches = recorded(work)
            torch.cuda.synchronize(device)
        except Exception as failure:  # Running the work will meet the same error, and report it.
            raise_if_sticky(device, subject, failure)
            return []
    return launches


def variant(launch: Launch) -> tuple[Any, ...]:
    """Returns the key under which Triton caches a launch's compiled kernel."""
    _, specialisation, options = _binder(launch.kernel, 90)(*launch.args, **launch.options)
    return launch.kernel.fn, tuple(specialisation), tuple(sorted(options.items()))


def distinct(launches: Iterable[Launch]) -> list[Launch]:
    return list({variant(launch): launch for launch in launches}.values())


def compile_ahead(launches: Iterable[Launch], capability: int) -> None:
    """Fills Triton's disk cache, using several cores. A kernel that does not compile is left to fail at its launch."""

    def attempt(launch: Launch) -> None:
        with suppress(Exception):
            binary_for(launch, capability)

    parallel_map(attempt, distinct(launches))


def parallel_map(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    # In early Python 3.11, a garbage collection inside `ast.parse` lets another thread corrupt that parse.
    gc.disable()
    try:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(function, items))
    finally:
        gc.enable()


def binary_for(launch: Launch, capability: int) -> Any:
    """Compiles exactly as a real launch would, so that the launch later finds the kernel in Triton's cache."""
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    named = {"debug": triton.knobs.runtime.debug, **launch.options}
    bound, specialisation, given = _binder(kernel, capability)(*launch.args, **named)
    backend = make_backend(target)
    options, signature, constants, attributes = kernel._pack_args(backend, named, bound, specialisation, given)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def compile_for(launch: Launch, capability: int) -> Compiled:
    binary = binary_for(launch, capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"([A-Z]+):(\d+)", subprocess.check_output(command, text=True)))
    # Blackwell has 512 columns of tensor memory.
    tensor_memory_fits = (getattr(binary.metadata, "tmem_size", 0) or 0) <= 512
    return Compiled(
        name=launch.kernel.fn.__name__.lstrip("_"),
        constants={name: value for name, value in launch.options.items() if name.isupper() and type(value) is not str},
        registers=int(usage["REG"]),
        spilled_bytes=int(usage["STACK"]) + int(usage["LOCAL"]),
        shared_bytes=binary.metadata.shared,
        fits=binary.metadata.shared <= Tuning(capability).shared_bytes and tensor_memory_fits,
        ptx=binary.asm["ptx"],
    )


@cache
def _binder(kernel: Any, capability: int) -> Callable[..., Any]:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)
