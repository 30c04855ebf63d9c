"""How many of a mixture's experts a step reads. No torch, since the scheduler and the planner ask too."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sparsity:
    """The default is a dense model's."""

    chance: float = 0.0  # that a token takes a given routed expert
    unchosen: float = 0.0  # the weights that one token passes by, in multiples of those that it reads

    def reached(self, tokens: float) -> float:
        """The share of the experts that one token passes by which a step of `tokens` is expected to read.

        Tokens are taken to choose evenly and independently. Where they favour some experts, a step reads fewer.
        """
        return 1 - (1 - self.chance) ** max(tokens - 1, 0)
