"""`--target`: compile every variant that a model would launch, for a GPU that need not be present."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pagemill.engine.check.findings import Finding
from pagemill.engine.check.loaded import LoadedModel
from pagemill.engine.options import EngineOptions
from pagemill.engine.start import warmup
from pagemill.engine.tuning.candidates import with_candidates
from pagemill.engine.tuning.selftest.compiling import compile_for, distinct, parallel_map, recorded, variant
from pagemill.engine.tuning.watchdog import cause
from pagemill.kernels.triton.launch import Launch
from pagemill.kernels.triton.tuning import for_target

META = torch.device("meta")
SETUPS: dict[str, dict[str, Any]] = {
    "default": {},
    "no speculation": {"speculation": "off"},
    "float16": {"dtype": "float16"},
    "float16 state": {"mamba_ssm_cache_dtype": "float16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "FP8": {"quantization": "fp8"},
    "adapters": {"enable_lora": True},
    "FP8 KV": {"kv_cache_dtype": "fp8"},
    "deterministic": {"deterministic": True},
}


def launches_for(options: EngineOptions, capability: int) -> list[Launch]:
    """Returns one launch of each variant that the warm-up uses, with default kernels and with autotuning candidates."""
    loaded = LoadedModel(replace(options, load_format="dummy"), META, for_target(capability, options.deterministic))
    launches = recorded(partial(warmup.visit_kernels, loaded.eager))
    if not options.deterministic:
        loaded.kernels.tuning = with_candidates(loaded.kernels.tuning, *loaded.setup)
        launches += recorded(partial(warmup.visit_kernels, loaded.eager))
    return distinct(launches)


def compile_all(options: EngineOptions, capability: int) -> Iterator[Finding]:
    seen: set[Any] = set()
    for setup, changes in SETUPS.items():
        launches = launches_for(replace(options, **changes), capability)
        new = [launch for launch in launches if variant(launch) not in seen]
        seen.update(map(variant, new))
        yield from parallel_map(partial(compiled, setup, capability=capability), new)


def compiled(setup: str, launch: Launch, capability: int) -> Finding:
    try:
        kernel = compile_for(launch, capability)
    # Each stage of the compiler raises a different type of exception.
    except Exception as error:
        return Finding(f"{setup}: {launch.kernel.fn.__name__}", "FAILED", note=cause(error))
    figures = {"registers": kernel.registers, "spilled": kernel.spilled_bytes, "shared": kernel.shared_bytes}
    numbers = {name: value for name, value in kernel.constants.items() if isinstance(value, int | float)}
    constants = " ".join(f"{name.lower()}={value:g}" for name, value in numbers.items())
    note = constants if kernel.fits else f"too much shared memory: {constants}"
    return Finding(f"{setup}: {kernel.name}", "ok" if kernel.fits else "FAILED", dict(figures), note)
