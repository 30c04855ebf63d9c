"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left


class StopStrings:
    """Passes text through, but holds back a suffix that may still grow into a stop string."""

    def __init__(self, stops: list[str], include: bool = False) -> None:
        self._stops = sorted(stops)
        self._include = include
        self._starts = {stop[0] for stop in stops}
        self._held = ""
        # This is the stop string that matched, once one has.
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that can be sent. Nothing more is returned once a stop string has been `found`."""
        if self.found:
            return ""
        text = self._held + text
        if self._starts.isdisjoint(text):
            return text
        # The string that is complete first wins, so the result does not depend on where the text was cut.
        if hits := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(hits)
            self.found, self._held = text[start:end], ""
            return text[: end if self._include else start]
        cut = next((at for at in range(len(text)) if text[at] in self._starts and self._begins(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _begins(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
