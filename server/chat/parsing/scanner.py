"""The tool that the reply parsers are made of: a search for markup in text that is still arriving."""

from typing import Literal

import regex

# A reply is a list of these. The text of a "call" is the tool's name, and the "arguments" after it join up to JSON.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]

END = "\ud800"  # follows a reply that the model itself ended. Half a surrogate pair, so decoded text never holds it.
GAP = r"\s{0,64}"  # bounded, so that a model which loops on whitespace is not held back and searched again and again


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet taken
        self.replaying = False  # the reply has ended, and text that was taken on a wrong guess has been put back

    def until(self, markup: regex.Pattern[str]) -> tuple[str, regex.Match[str] | None]:
        """Takes the text that is surely before any markup, and the markup too if all of it has arrived."""
        text = self.text
        match = markup.search(text, partial=True, concurrent=False)  # giving up the GIL for each token is slow
        start = match.start() if match else len(text)
        if match is None or match.partial:
            self.text = text[start:]
            return text[:start], None
        self.text = text[match.end() :]
        return text[:start], match

    def reject(self, match: regex.Match[str]) -> str:
        """What `until` took is text after all. Gives its start, and puts back what follows the first `<`."""
        cut = match[0].index("<") + 1
        self.text = match[0][cut:] + self.text
        return match[0][:cut]


def joined(pieces: list[Piece]) -> list[Piece]:
    """Runs of one kind become one piece. Each call stays its own."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        elif text:
            runs.append((kind, [text]))
    return [(kind, "".join(texts)) for kind, texts in runs]
