"""Which checks each form of `pagemill check` runs, in which order, and in which processes."""

from argparse import Namespace
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pagemill.engine.check import correctness, ranks, serving, speed, tiles
from pagemill.engine.check.context import Check
from pagemill.engine.errors import StartupError


class Group(NamedTuple):
    """Checks that share a process, and so one loaded model."""

    checks: list[Check]
    label: str = ""
    shape: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    drafter: str | None = None  # This is a value of --draft-model.


CORRECTNESS: list[Check] = [correctness.kernels, correctness.model, correctness.drafts, correctness.long_context]
TIMINGS: list[Check] = [speed.limits, speed.steps, tiles.gemms, tiles.experts, tiles.mixers, tiles.small_kernels]
SERVING: list[Check] = [serving.start, serving.stream, serving.long_prompt, serving.throughput]
ONE_STREAM: list[Check] = [serving.start, serving.stream]
NO_DRAFTS = {"speculation": "off"}  # Dummy weights would reject every draft.
# On any card, this keeps as many experts in host memory as a card of 12 GB would.
AS_ON_12_GB = {"quantization": "int4", "cpu_offload_gb": 10.3}

# The most important groups come first, since a run may be cut short.
REPORT = [
    Group(CORRECTNESS, "4B"),
    Group(ONE_STREAM, "4B, no drafts", options=NO_DRAFTS),
    Group(ONE_STREAM, "4B in FP8, no drafts", options=NO_DRAFTS | {"quantization": "fp8"}),
    Group(ONE_STREAM, "4B in int4, no drafts", options=NO_DRAFTS | {"quantization": "int4"}),
    Group([speed.limits, speed.steps, speed.profile], "4B"),
    Group([correctness.drafts, speed.steps, speed.profile], "4B with DFlash", drafter="dflash"),
    Group([speed.steps], "4B in FP8 with DFlash", options={"quantization": "fp8"}, drafter="dflash"),
    Group([speed.steps], "4B, float16 state", options={"mamba_ssm_cache_dtype": "float16"}),
    Group([serving.throughput], "4B, float16 state", options=NO_DRAFTS | {"mamba_ssm_cache_dtype": "float16"}),
    Group([serving.start, serving.throughput, serving.long_prompt], "4B, no drafts", options=NO_DRAFTS),
    Group([*ONE_STREAM, serving.long_prompt], "35B-A3B in int4, as on 12 GB", "35B-A3B", NO_DRAFTS | AS_ON_12_GB),
    Group([correctness.model, speed.steps], "27B in FP8", "27B", {"quantization": "fp8"}),
    Group([correctness.model, speed.steps], "35B-A3B in FP8", "35B-A3B", {"quantization": "fp8"}),
    Group([correctness.drafts], "4B with DFlash 2", drafter="dflash2"),
]


def groups_for(flags: Namespace) -> list[Group]:
    if flags.report:
        groups = REPORT
    elif flags.golden:
        groups = [Group([correctness.golden])]
    elif flags.profile:
        groups = [Group([speed.profile])]
    elif flags.tune:
        groups = [Group([tiles.tune]), Group([correctness.kernels, correctness.model, speed.limits, speed.steps])]
    elif flags.tensor_parallel_size > 1:
        groups = [Group([check]) for check in (ranks.collectives, correctness.kernels, ranks.split_model)]
        groups.append(Group(SERVING))
    else:
        groups = [Group(CORRECTNESS + TIMINGS), Group(SERVING)]
    if flags.draft_model:
        # In a report, the named drafter replaces the 4B's DFlash.
        replaced = "dflash" if flags.report else None
        groups = [group._replace(drafter=flags.draft_model) if group.drafter == replaced else group for group in groups]
    if not flags.only:
        return groups

    names = dict.fromkeys(check.__name__ for group in groups for check in group.checks)
    for name in flags.only:
        if name not in names:
            raise StartupError(f"--only {name} names no check. With these flags, the checks are {', '.join(names)}.")
    return [group._replace(checks=[each for each in group.checks if each.__name__ in flags.only]) for group in groups]
