"""Estimates how many MoE experts a step reads. It imports no torch, since the scheduler and the planner use it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sparsity:
    """The defaults describe a dense model."""

    # This is the probability that a token chooses a given routed expert.
    chance: float = 0.0
    # This is the size of the experts that one token does not choose, as a multiple of the weights that it reads.
    unchosen: float = 0.0

    def reached(self, tokens: float) -> float:
        """Returns the expected fraction of one token's unchosen experts that a step of `tokens` tokens reads.

        It assumes that tokens choose uniformly and independently. If they favour some experts, a step reads fewer.
        """
        return 1 - (1 - self.chance) ** max(tokens - 1, 0)
