"""What ranks settle between them at start. With one rank, none of this has any effect.

NCCL needs every rank to issue the same collectives, of the same sizes, and all of them inside a graph or all outside.
Kernels and tiles may otherwise differ from card to card, since only rank 0's samples count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pagemill.engine.errors import StartupError
from pagemill.engine.models.tp_group import Ranks


def require_same(ranks: Ranks, what: str, value: object, remedy: str) -> None:
    values = ranks.each(value)
    if other := next((rank for rank, each in enumerate(values) if each != values[0]), None):
        raise StartupError(
            f"The ranks differ in {what}: rank 0 has {values[0]}, and rank {other} {values[other]}. {remedy}"
        )


@contextmanager
def rank_0_first(ranks: Ranks) -> Iterator[None]:
    """Cards of one kind share a cache, so the other ranks find rank 0's winners and compiled kernels there."""
    if ranks.share.rank:
        ranks.each(None)
    yield
    if not ranks.share.rank:
        ranks.each(None)


def leave_graphs_together(ranks: Ranks, kernels: Any) -> None:
    """Far attention takes a step out of the graphs, so the Triton kernels keep it only if all have chosen it alike."""
    if len(set(ranks.each(kernels.tuning.far_attention))) > 1:
        kernels.tuning = replace(kernels.tuning, far_attention=None)


def merged(ranks: Ranks, own: list[str]) -> list[str]:
    """Every rank's lines, each once."""
    return list(dict.fromkeys(line for lines in ranks.each(own) for line in lines))
