"""What the operator gave, and what there is to say about it."""

from dataclasses import dataclass, field
from typing import Any

Given = dict[str, tuple[Any, str]]  # a setting's value, and where the operator wrote it


@dataclass
class Remarks:
    """None quotes a value, since it may be a key."""

    mistakes: list[str] = field(default_factory=list)  # they stop the start
    notices: list[str] = field(default_factory=list)
    _ignored: dict[str, list[str]] = field(default_factory=dict)

    def ignore(self, place: str, why: str) -> None:
        self._ignored.setdefault(why, []).append(place)

    def all_notices(self) -> list[str]:
        return self.notices + [f"Ignoring {', '.join(places)}: {why}." for why, places in self._ignored.items()]
