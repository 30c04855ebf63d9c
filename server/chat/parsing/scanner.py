"""Searches for markup in text that is still arriving. The reply parsers are built on it."""

from typing import Literal

import regex

# A reply is a list of pieces. A "call" piece holds a tool's name, and the "arguments" after it join into JSON.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]

# This is appended to a reply that the model ended itself. Decoded text never holds a lone surrogate.
END = "\ud800"
# Whitespace is bounded, so that a model that loops on it does not have its text buffered and searched repeatedly.
GAP = r"\s{0,64}"


class Scanner:
    def __init__(self) -> None:
        # This is the text that has arrived and has not been consumed.
        self.text = ""
        # This is true once the reply has ended and wrongly parsed text has been put back to be parsed again.
        self.replaying = False

    def until(self, markup: regex.Pattern[str]) -> tuple[str, regex.Match[str] | None]:
        """Consumes the text that cannot be part of `markup`, and the markup too if all of it has arrived."""
        text = self.text
        # Releasing the GIL for each token would be slower than the search.
        match = markup.search(text, partial=True, concurrent=False)
        start = match.start() if match else len(text)
        if match is None or match.partial:
            self.text = text[start:]
            return text[:start], None
        self.text = text[match.end() :]
        return text[:start], match

    def reject(self, match: regex.Match[str]) -> str:
        """Treats a match of `until` as plain text. Returns it up to its first `<`, and puts the rest back."""
        cut = match[0].index("<") + 1
        self.text = match[0][cut:] + self.text
        return match[0][:cut]


def joined(pieces: list[Piece]) -> list[Piece]:
    """Merges neighbouring pieces of one kind. Each "call" piece stays separate."""
    if len(pieces) < 2:
        return pieces
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        elif text:
            runs.append((kind, [text]))
    return [(kind, "".join(texts)) for kind, texts in runs]
