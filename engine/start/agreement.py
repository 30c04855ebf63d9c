"""What ranks settle between them at start. With one rank, none of this has any effect.

NCCL needs every rank to issue the same collectives, of the same sizes, and all of them inside a graph or all outside.
Kernels and tiles may otherwise differ from card to card, since only rank 0's samples count.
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
        raise StartupError(
            f"The ranks differ in {what}: rank 0 has {values[0]}, and rank {other} {values[other]}. {remedy}"
        )


@contextmanager
def rank_0_first(tp_group: TpGroup) -> Iterator[None]:
    """Cards of one kind share a cache, so the other ranks find rank 0's winners and compiled kernels there."""
    if tp_group.shard.rank:
        tp_group.each(None)
    yield
    if not tp_group.shard.rank:
        tp_group.each(None)


def leave_graphs_together(tp_group: TpGroup, kernels: Any) -> None:
    """Far attention takes a step out of the graphs, so the Triton kernels keep it only if all have chosen it alike."""
    if len(set(tp_group.each(kernels.tuning.far_attention))) > 1:
        kernels.tuning = replace(kernels.tuning, far_attention=None)


def merged(tp_group: TpGroup, own: list[str]) -> list[str]:
    """Every rank's lines, each once."""
    return list(dict.fromkeys(line for lines in tp_group.each(own) for line in lines))
