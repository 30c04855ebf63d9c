"""The tuned choices that a failed test may be blamed on, and how each is undone.

The self-test tries to keep them in the order in which they are listed. So the broad ones come first, and PDL comes
last, since a race may let a test pass by chance.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.triton.linear import role_of
from pagemill.kernels.triton.tiles import TorchGemm
from pagemill.kernels.triton.token_ranges import pdl_range
from pagemill.kernels.triton.tuning import CHOICES, GemmKey, Tuning, gemm_key


class Choice(NamedTuple):
    name: str
    field: str  # This is a field of `Tuning`.
    key: Any = None  # This picks one entry, if the field has several.


def without(tuning: Tuning, choices: Iterable[Choice]) -> Tuning:
    for _, field, key in choices:
        if field == "gemms":
            tuning = tuning.changed({field: {key: None}})
        elif field == "pdl_ranges":
            tuning = replace(tuning, pdl_ranges=tuning.pdl_ranges - {key})
        elif field == "without_pdl":
            tuning = replace(tuning, without_pdl=tuning.without_pdl | {key})
        else:
            tuning = replace(tuning, **{field: getattr(Tuning(), field)})
    return tuning


def key_of(test: KernelTest) -> GemmKey:
    """Returns the key under which a test of `linear` finds its GEMM."""
    (x, matrix), named = test.args, test.named
    role = role_of(named.get("norm"), named.get("swiglu", False), named.get("add_to"))
    return gemm_key(matrix.format, role, matrix.columns, len(x))


def kernel_choices(test: KernelTest, tuning: Tuning) -> list[Choice]:
    choices = _fields(tuning, CHOICES.get(test.kernel, ()))
    if test.kernel == "linear":
        choices += _gemms(tuning, [key_of(test)])
    if tuning.pdl_ranges and test.kernel not in tuning.without_pdl:
        choices.append(Choice(f"PDL for {test.kernel}", "without_pdl", test.kernel))
    return choices


def graph_choices(tokens: int, tuning: Tuning) -> list[Choice]:
    choices = _fields(tuning, dict.fromkeys(field for fields in CHOICES.values() for field in fields))
    choices += _gemms(tuning, [key for key in tuning.gemms if key == gemm_key(*key[:3], tokens)])
    if pdl_range(tokens) in tuning.pdl_ranges:
        choices.append(Choice("PDL at this size of step", "pdl_ranges", pdl_range(tokens)))
    return choices


def _gemms(tuning: Tuning, keys: list[GemmKey]) -> list[Choice]:
    chosen = [key for key in keys if tuning.gemms.get(key) not in (None, TorchGemm())]
    return [Choice(f"{tuning.gemms[key]} for {key[2]} columns", "gemms", key) for key in chosen]


def _fields(tuning: Tuning, fields: Iterable[str]) -> list[Choice]:
    chosen = [field for field in fields if getattr(tuning, field) != getattr(Tuning(), field)]
    return [Choice(f"{field}={getattr(tuning, field)}", field) for field in chosen]
