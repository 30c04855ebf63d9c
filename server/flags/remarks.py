"""The raw values that the operator gave, and the errors and notices that reading them produced."""

from dataclasses import dataclass, field
from typing import Any

# This maps a setting's name to its value and to its source, such as a flag or a variable, for error messages.
Given = dict[str, tuple[Any, str]]


@dataclass
class Remarks:
    """Mistakes stop the start, and notices are logged. Neither may quote a value, since it could be an API key."""

    mistakes: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    _ignored: dict[str, list[str]] = field(default_factory=dict)

    def ignore(self, place: str, why: str) -> None:
        self._ignored.setdefault(why, []).append(place)

    def all_notices(self) -> list[str]:
        return self.notices + [f"Ignoring {', '.join(places)}: {why}." for why, places in self._ignored.items()]
