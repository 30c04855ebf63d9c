"""Never silently wrong: at start, each Triton kernel is compared with its reference, which replaces it if it fails."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from pagemill.engine.check.compiling import compile_ahead, recorded
from pagemill.engine.check.trials import TOLERANCE, Trial, model_trials
from pagemill.engine.errors import StartupError
from pagemill.engine.models.decoder import Decoder
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.scheduler.plan import SchedulerConfig


class Mended:
    """A kernel set with some of its functions taken from the reference."""

    def __init__(self, kernels: Kernels, failed: Iterable[str]) -> None:
        self._kernels = kernels
        for name in failed:
            setattr(self, name, getattr(ReferenceKernels(), name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def verified(
    kernels: TritonKernels, model: Decoder, layout: Layout, limits: SchedulerConfig, device: torch.device
) -> tuple[Kernels, dict[str, str]]:
    """The kernels to serve with, and why each one that was replaced failed."""
    trials = list(model_trials(model, layout, limits, kernels.row_counts, model.dtype))
    prepare(trials, kernels, device)
    failures: dict[str, str] = {}
    for trial in trials:
        if trial.kernel not in failures and (fault := judge(trial, kernels, device, model.dtype)[1]):
            failures[trial.kernel] = fault
    return cast(Kernels, Mended(kernels, failures)) if failures else kernels, failures


def prepare(trials: list[Trial], kernels: TritonKernels, device: torch.device) -> None:
    """Compile what the trials will launch side by side, which makes a first start several times quicker."""
    launches = []
    for trial in trials if device.type == "cuda" else []:
        with suppress(Exception):  # `judge` will meet it again, and report it
            launches += recorded(partial(trial.call, kernels, device))
    compile_ahead(launches, kernels.tuning.capability)


def judge(trial: Trial, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> tuple[float | None, str | None]:
    """The trial's error, and what is wrong, if anything is. Raises if no later trial could be believed."""
    try:
        error = trial.error(kernels, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler, its launcher and the driver each have their own
        if _spoilt(device):
            name = f"{trial.kernel} ({trial.label})" if trial.label else trial.kernel
            raise StartupError(
                f"The Triton kernel {name} made the GPU fault ({cause(failure)}). "
                "Please report this with the output of `pagemill check`. To go on slowly, pass --kernels torch."
            ) from None
        return None, f"it does not run ({cause(failure)})"
    return error, None if error <= TOLERANCE[dtype] else f"it differs from its reference by {error:.2g}"


def _spoilt(device: torch.device) -> bool:
    """After a bad address, every later call to the GPU fails, the reference's included."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        return True
    return False


def cause(error: BaseException) -> str:
    """One line. Triton's compiler puts the reason after the source, and torch puts advice after the reason."""
    while error.__cause__:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
