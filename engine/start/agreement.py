"""Makes the ranks agree on their settings at startup. With one rank, none of this has any effect.

NCCL needs every rank to issue the same collectives with the same sizes, either all inside a graph or all outside.
Kernels and tiles may otherwise differ between GPUs, since only rank 0's samples are used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pagemill.engine.errors import StartupError
from pagemill.engine.models.tp_group import TpGroup


def require_same(tp_group: TpGroup, what: str, value: object, remedy: str) -> None:
    values = tp_group.each(value)
    if other := next((rank for rank, each in enumerate(values) if each != values[0]), None):
        found = f"rank 0 has {values[0]}, and rank {other} {values[other]}"
        raise StartupError(f"The ranks differ in {what}: {found}. {remedy}")


@contextmanager
def rank_0_first(tp_group: TpGroup) -> Iterator[None]:
    """Runs the body on rank 0 first, so that the others find its autotuning results and compiled kernels cached."""
    if tp_group.shard.rank:
        tp_group.each(None)
    yield
    if not tp_group.shard.rank:
        tp_group.each(None)


def agree_on_eager_attention(tp_group: TpGroup, kernels: Any) -> None:
    """cuDNN's long-context attention runs eagerly, so it is turned off unless all ranks chose the same setting."""
    if len(set(tp_group.each(kernels.tuning.long_context))) > 1:
        kernels.tuning = replace(kernels.tuning, long_context=None)


def merged(tp_group: TpGroup, own: list[str]) -> list[str]:
    """Merges every rank's list of messages into one, without duplicates."""
    return list(dict.fromkeys(line for lines in tp_group.each(own) for line in lines))
