"""Never silently wrong: at start, each Triton kernel is compared with its reference.

A kernel that fails first loses what was chosen for it by measurement, then overlapped launches, and if it still fails,
the reference replaces it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from types import MethodType

import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.graphs import Capture, capture_on
from pagemill.engine.start.selftest.cases import RowCase, bulk_case, copied
from pagemill.engine.start.selftest.compiling import compile_ahead, recorded
from pagemill.engine.start.selftest.trial import LIMITS, Errors, Trial, compare, worst
from pagemill.engine.start.selftest.trials import full_size_trials, model_trials
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import Launch, intercepted

OVERLAP = "overlap"  # fails in the place of a kernel
REPLAYS = 20  # a race need not show each time


@dataclass(frozen=True)
class Verdict:
    kernels: TritonKernels  # to serve with
    reverted: dict[str, str]  # why each of these is back in its plain form,
    replaced: dict[str, str]  # and why these are the reference's


def verified(kernels: TritonKernels, model: Decoder, layout: Layout, limits: Capacity, device: torch.device) -> Verdict:
    kernels, reverted = copy(kernels), dict[str, str]()
    while True:
        tuning = kernels.tuning
        failed = _failures(kernels, model, layout, limits, device)
        plainer = tuning.without_choices(failed)
        if failed and plainer == tuning:
            plainer = replace(tuning, overlap=False)
        if plainer == tuning:
            break
        kernels.tuning, reverted = plainer, failed | reverted
    for name in failed:
        setattr(kernels, name, MethodType(getattr(ReferenceKernels, name), kernels))
    return Verdict(kernels, {name: fault for name, fault in reverted.items() if name not in failed}, failed)


def _failures(
    kernels: TritonKernels, model: Decoder, layout: Layout, limits: Capacity, device: torch.device
) -> dict[str, str]:
    trials = list(model_trials(model, layout, limits, kernels.tuning, model.dtype))
    prepare(trials, kernels, device)
    failed: dict[str, str] = {}
    for trial in chain(trials, full_size_trials(model, layout, limits, kernels.tuning)):
        if trial.kernel not in failed and (fault := judge(trial, kernels, device, model.dtype)[1]):
            failed[trial.kernel] = fault
    if kernels.tuning.overlap and not failed:
        race = partial(overlap_errors, kernels, model, layout, device, capture_on(device))
        if fault := _judged(OVERLAP, race, device, model.dtype)[1]:
            failed[OVERLAP] = fault
    return failed


def overlap_errors(kernels: Kernels, model: Decoder, layout: Layout, device: torch.device, capture: Capture) -> Errors:
    """A pass in a graph, where launches overlap most, against the same pass with a wait before each launch."""

    def alone(launch: Launch) -> None:
        torch.get_device_module(device).synchronize(device)
        launch.run()

    case = bulk_case(layout, model.dtype, [RowCase(1, 1 + layout.max_drafts), RowCase(2, 1)], [RowCase(0, 2)], device)
    before, work = copied(case.pool.data), partial(model.abridged(), ForwardContext(kernels, *case.parts))
    # The replays take two sets of tokens in turn. Otherwise a value that was read too early would be the right one.
    tokens = [(case.batch.token + shift) % model.embedding.rows for shift in (0, 1)]

    def run(work: Callable[[], torch.Tensor], turn: int) -> torch.Tensor:
        case.pool.data.copy_(before)
        case.batch.token.copy_(tokens[turn])
        return work()

    with intercepted(alone):
        wanted = [run(work, turn) for turn in (0, 1)]
    replay, replays = capture(work), REPLAYS if device.type == "cuda" else 2
    return worst([compare(run(replay, turn % 2), wanted[turn % 2]) for turn in range(replays)])


def prepare(trials: Iterable[Trial], kernels: TritonKernels, device: torch.device) -> None:
    """Compile what the trials will launch side by side, which makes a first start several times quicker."""
    launches = []
    for trial in trials if device.type == "cuda" else []:
        with suppress(Exception):  # `judge` will meet it again, and report it
            launches += recorded(partial(trial.call, kernels, device))
    compile_ahead(launches, kernels.tuning.capability)


def judge(trial: Trial, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> tuple[Errors | None, str | None]:
    """The trial's errors, and what is wrong, if anything is. Raises if no later trial could be believed."""
    name = f"{trial.kernel} ({trial.label})" if trial.label else trial.kernel
    return _judged(name, partial(trial.errors, kernels, device), device, dtype)


def _judged(
    name: str, measure: Callable[[], Errors], device: torch.device, dtype: torch.dtype
) -> tuple[Errors | None, str | None]:
    try:
        errors = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler, its launcher and the driver each have their own
        if spoilt(device):
            raise StartupError(
                f"The Triton kernel {name} made the GPU fault ({cause(failure)}). "
                "Please report this with the output of `pagemill check`. To go on slowly, pass --kernels torch."
            ) from None
        return None, f"it does not run ({cause(failure)})"
    fault = f"it differs from its reference by up to {errors.largest:.2g}, and by {errors.rms:.2g} in RMS"
    return errors, None if errors.within(LIMITS[dtype]) else fault


def spoilt(device: torch.device) -> bool:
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
