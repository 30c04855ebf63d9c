"""The choices of a prompt keep it once. Only one with a seat pays for a list of its own, which steps read faster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class SharedPrompt:
    tokens: list[int]
    keys: list[bytes] = field(default_factory=list)  # the cache's, for as many of its blocks as any choice has needed


@dataclass(eq=False, slots=True)
class Shelved(Sequence[int]):
    """The tokens of a choice that has no seat."""

    prompt: list[int]
    output: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def __getitem__(self, index: Any) -> Any:
        at, edge = range(len(self))[index], len(self.prompt)
        if isinstance(at, int):
            return self.prompt[at] if at < edge else self.output[at - edge]
        assert at.step == 1
        return self.prompt[at.start : at.stop] + self.output[max(at.start - edge, 0) : max(at.stop - edge, 0)]

    def append(self, token: int) -> None:
        """From a step that was in flight when it lost its seat."""
        self.output.append(token)
