"""One result of a check, which is printed as a line and saved as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "FAILED", "timed", "skipped"]
    figures: dict[str, float] = field(default_factory=dict)
    note: str = ""
    setup: str = ""  # This names the model and options, in a report that has several.

    def line(self) -> str:
        figures = [f"{name} {value:{'.3g' if abs(value) < 100 else '.0f'}}" for name, value in self.figures.items()]
        return f"  {self.status:<8}{self.subject:<52} {'  '.join([*figures, self.note])}".rstrip()

    def record(self, check: str) -> dict[str, Any]:
        figures = {name: value if math.isfinite(value) else None for name, value in self.figures.items()}
        subject = f"{self.setup}: {self.subject}" if self.setup else self.subject
        return {"check": check, "subject": subject, "status": self.status, "figures": figures, "note": self.note}


def at_most(subject: str, error: float, limit: float) -> Finding:
    """Passes if the error is within the limit. An error of NaN fails."""
    return Finding(subject, "ok" if error <= limit else "FAILED", {"error": error, "limit": limit})


def no_room(subject: str) -> Finding:
    return Finding(subject, "skipped", note="beyond this card's memory or this model's context")
