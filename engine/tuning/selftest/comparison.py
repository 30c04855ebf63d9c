"""A test case calls one kernel, and compares its effects with the reference's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagemill.engine.tuning.selftest.cases import copied
from pagemill.engine.tuning.selftest.rounding import RoundingReference
from pagemill.kernels.interface import Kernels
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.token_ranges import LEAST_PDL_TOKENS


class Errors(NamedTuple):
    # This limits the error of one value, relative to its size plus the RMS. This detects a fault in a few values.
    largest: float
    # This limits the RMS error, relative to the values' RMS. This detects a small fault in all of them.
    rms: float

    def within(self, limits: "Errors") -> bool:
        return self.largest <= limits.largest and self.rms <= limits.rms


# With a GPU's rounding, correct kernels stay under half of each limit.
LIMITS = {
    torch.bfloat16: Errors(0.12, 0.012),
    torch.float16: Errors(0.03, 0.003),
    torch.float32: Errors(3e-3, 3e-4),
}
MIDWAY_SHARE = 0.005
# These kernels have a test for each range of token counts that is tuned separately.
TESTED_IN_EVERY_RANGE = ("linear", "route", "experts")


@dataclass(frozen=True)
class KernelTest:
    # This is the name of a method of `Kernels`.
    kernel: str
    label: str
    # The reference runs on these arguments' device.
    args: tuple[Any, ...]
    named: dict[str, Any] = field(default_factory=dict)
    # This extracts the tensors to compare from the result and the arguments. Each is compared separately.
    effects: Callable[..., list[Tensor]] = lambda result, *args: [result]

    @property
    def subject(self) -> str:
        return f"the Triton kernel {self.kernel}" + (f" ({self.label})" if self.label else "")

    def pdl_variants(self, kernels: Any) -> list[Any]:
        """A kernel compiles separately with and without PDL. Returns a kernel set for each variant that will serve."""
        if not isinstance(kernels, TritonKernels) or self.kernel in TESTED_IN_EVERY_RANGE:
            return [kernels]
        never, always = frozenset[int](), frozenset(LEAST_PDL_TOKENS)
        if kernels.tuning.pdl_ranges in (never, always):
            return [kernels]
        return [kernels.with_tuning(replace(kernels.tuning, pdl_ranges=ranges)) for ranges in (never, always)]

    def call(self, kernels: Kernels, device: torch.device) -> tuple[Any, ...]:
        args, named = copied(self.args, device), {name: copied(value, device) for name, value in self.named.items()}
        return getattr(kernels, self.kernel)(*args, **named), *args

    def errors(self, kernels: Kernels, device: torch.device) -> Errors:
        # The first argument is a tensor or a batch.
        home = getattr(self.args[0], "token", self.args[0]).device
        found = [self.effects(*copied(self.call(each, device), home)) for each in self.pdl_variants(kernels)]
        wanted = self.effects(*self.call(_reference_for(kernels, device), home))
        return worst([compare(*pair) for each in found for pair in zip(each, wanted, strict=True)])


def _reference_for(kernels: Kernels, device: torch.device) -> Kernels:
    """Returns the reference kernels to compare with.

    Before FP8 arithmetic, the reference uses the Triton norm, because the last bit of a group's largest value decides
    how the whole group rounds. The tests with few tokens check that norm.
    """
    if not isinstance(kernels, TritonKernels):
        return ReferenceKernels()
    return RoundingReference(kernels.tuning, lambda *args: kernels.norm(*copied(args, device)).to(args[0].device))


def compare(found: Tensor, wanted: Tensor) -> Errors:
    """Returns the errors of a result against the reference's.

    Integers must be equal. NaN marks a pool's unwritten parts, so it must be in the same places in both.
    """
    wrong = Errors(math.inf, math.inf)
    if not wanted.is_floating_point():
        return Errors(0, 0) if torch.equal(found, wanted) else wrong
    if wanted.dtype == torch.float8_e4m3fn:
        return Errors(0, 0) if _rounded_alike(found, wanted) else wrong
    written = wanted.isfinite()
    if not torch.equal(found.isfinite(), written):
        return wrong
    if not written.any():
        return Errors(0, 0)
    wanted = wanted[written].float()
    errors, typical = found[written].float() - wanted, wanted.square().mean().sqrt() + 1e-30
    largest = (errors.abs() / (wanted.abs() + typical)).max()
    return Errors(float(largest), float(errors.square().mean().sqrt() / typical))


def _rounded_alike(found: Tensor, wanted: Tensor) -> bool:
    """Compares two FP8 tensors.

    A difference of one code exceeds every tolerance, so the codes must be equal, except that a few ties may round
    either way.
    """
    codes = torch.stack([part.view(torch.int8).int() for part in (found, wanted)])
    steps = (codes.sign() * (codes & 127)).diff(dim=0).abs()
    return bool((steps <= 1).all() and steps.sum() <= MIDWAY_SHARE * steps.numel())


def worst(errors: list[Errors]) -> Errors:
    return Errors(*map(max, zip(*errors)))
