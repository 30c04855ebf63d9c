"""One stream of tokens, from its arrival to its end."""

from dataclasses import dataclass
from typing import Literal


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, and then each committed output token
    max_tokens: int  # with 0, the sequence ends when its prompt is computed
    stop_tokens: frozenset[int] = frozenset()
    priority: int = 0
    group: int = 0
    salt: str = ""
    hints: tuple[int, ...] = ()
    reads_cache: bool = True  # False when every prompt token needs its logits
    takes_drafts: bool = True  # the engine clears this while each token's mask depends on the token before

    # Kept by the scheduler.
    prompt_length: int = 0
    seat: int = -1  # its row in the device's tables while it runs
    cached_tokens: int = 0
    finish: Literal["stop", "length", "error", "abort"] | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
