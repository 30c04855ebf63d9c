"""At start, each Triton kernel is compared with its reference, and CUDA graphs are compared with eager steps.

When a test fails, only the tuned choices that make it fail are undone. If it fails without any of them, the reference
replaces the kernel, or steps run without graphs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from types import MethodType

import torch

from pagemill.engine.host_weights.prefetch import PREFETCH_TOKENS
from pagemill.engine.model import Model
from pagemill.engine.tuning.selftest.choices import Choice, graph_choices, kernel_choices, key_of, without
from pagemill.engine.tuning.selftest.comparison import LIMITS, Errors, KernelTest
from pagemill.engine.tuning.selftest.compiling import compile_ahead, recorded_under_watch
from pagemill.engine.tuning.selftest.graphs import graph_errors, graph_token_counts
from pagemill.engine.tuning.selftest.model_tests import full_size_tests, model_tests
from pagemill.engine.tuning.selftest.prefetch import prefetch_errors
from pagemill.engine.tuning.watchdog import cause, raise_if_sticky, watched
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tiles import TorchGemm
from pagemill.kernels.triton.tuning import Tuning

Measure = Callable[[TritonKernels], Errors]


@dataclass
class SelfTest:
    """After `run`, `kernels` and `graphs` hold the configuration that passed."""

    kernels: TritonKernels
    model: Model
    layout: Layout
    limits: Capacity
    graphs: bool
    crash_record: Path | None = None
    # Each fallback is the name of what failed, and a message.
    fallbacks: list[tuple[str, str]] = field(default_factory=list)

    def run(self) -> None:
        torch.cuda.empty_cache()  # The driver needs free memory to load kernels, and cannot take it from torch's cache.
        tested = None
        while tested != self.kernels.tuning:  # Undoing a choice brings in kernel variants that were not tested.
            tested = self.kernels.tuning
            self._test_kernels()
            self.graphs = self.graphs and self.kernels.graph_safe
            self._test_prefetch()
            self._test_graphs()

    def _test_kernels(self) -> None:
        device, shape = self.model.device, (self.model, self.layout, self.limits, self.kernels.tuning)
        tests = list(model_tests(*shape, self.model.dtype))
        prepare(tests, self.kernels, device, self.crash_record)
        for test in chain(tests, full_size_tests(*shape)):
            if test.kernel in vars(self.kernels):  # The reference has replaced this kernel.
                continue
            choices = kernel_choices(test, self.kernels.tuning)
            if failure := self._test(test.kernel, test.subject, partial(test.errors, device=device), choices):
                self._take_reference(test, failure)

    def _test_prefetch(self) -> None:
        prefetcher = self.model.host_weights and self.model.host_weights.prefetcher
        if not prefetcher or not prefetcher.enabled:
            return
        measure = partial(prefetch_errors, self.model, self.layout, self.graphs)
        choices = graph_choices(PREFETCH_TOKENS, self.kernels.tuning)
        if failure := self._test("prefetch", "the prefetching of experts from host memory", measure, choices):
            prefetcher.enabled = False
            self.fallbacks.append(("prefetch", f"{failure} Prompts run without it, which is slower."))

    def _test_graphs(self) -> None:
        for tokens in graph_token_counts(self.model, self.limits):
            if not self.graphs:
                return
            measure = partial(graph_errors, self.model, self.layout, self.limits, tokens)
            choices = graph_choices(tokens, self.kernels.tuning)
            if failure := self._test("graphs", f"a CUDA graph of {tokens} tokens", measure, choices):
                self.graphs = False
                self.fallbacks.append(("graphs", f"{failure} Steps run without graphs, which is slower."))

    def _test(self, name: str, subject: str, measure: Measure, choices: list[Choice]) -> str | None:
        """Undoes the choices that make the test fail. Returns the failure if undoing them all does not help."""
        tuning = self.kernels.tuning

        def fault_without(undone: list[Choice]) -> str | None:
            return self._fault(subject, measure, without(tuning, undone))

        fault = fault_without([])
        if fault is None:
            return None
        failure = f"The self-test of {subject} FAILED: {fault}."
        if not choices or fault_without(choices):
            return failure
        guilty = choices
        for choice in choices:
            others = [each for each in guilty if each != choice]
            if others and not fault_without(others):
                guilty = others
        self.kernels.tuning = without(tuning, guilty)
        names = " and ".join(choice.name for choice in guilty)
        self.fallbacks.append((name, f"{failure} It passes, and serves, without {names}."))
        return None

    def _fault(self, subject: str, measure: Measure, tuning: Tuning) -> str | None:
        with watched(f"the self-test of {subject}", self.crash_record):
            kernels = self.kernels.with_tuning(tuning)
            return judge(subject, partial(measure, kernels), self.model.device, self.model.dtype)[1]

    def _take_reference(self, test: KernelTest, failure: str) -> None:
        kernels = self.kernels
        if test.kernel == "linear":  # The other GEMMs stay as they are.
            kernels.tuning = kernels.tuning.changed({"gemms": {key_of(test): TorchGemm()}})
        else:
            setattr(kernels, test.kernel, MethodType(getattr(ReferenceKernels, test.kernel), kernels))
        slowly = "slowly and without graphs" if test.kernel in READ_ON_THE_HOST else "slowly"
        lost = " Its results may now depend on the batch." if kernels.tuning.deterministic else ""
        self.fallbacks.append((test.kernel, f"{failure} Plain torch replaces it, {slowly}.{lost}"))


def prepare(
    tests: Iterable[KernelTest], kernels: TritonKernels, device: torch.device, crash_record: Path | None = None
) -> None:
    """Compiles the tests' kernels in parallel, which makes a first start several times quicker."""
    if device.type != "cuda":
        return
    launches = []
    for test in tests:
        for each in test.pdl_variants(kernels):
            work, subject = partial(test.call, each, device), f"the self-test of {test.subject}"
            launches += recorded_under_watch(work, device, subject, crash_record)
    compile_ahead(launches, kernels.tuning.capability)


def judge(
    subject: str, measure: Callable[[], Errors], device: torch.device, dtype: torch.dtype
) -> tuple[Errors | None, str | None]:
    """Returns the measured errors, and a description of any fault. Raises after a sticky CUDA error."""
    try:
        errors = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler, its launcher and the driver raise different types of exception.
        raise_if_sticky(device, f"the self-test of {subject}", failure)
        return None, f"it does not run ({cause(failure)})"
    if errors.within(LIMITS[dtype]):
        return errors, None
    return errors, f"it differs from its reference by up to {errors.largest:.2g}, and by {errors.rms:.2g} in RMS"
