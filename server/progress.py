"""The progress bar of offline work."""

import sys

from tqdm import tqdm


def progress_bar(total: int, unit: str, done: int = 0, shown: bool = True) -> tqdm:
    """Quick work shows none. A log gets a line every ten seconds."""
    terminal = sys.stderr.isatty()
    seconds = 0.5 if terminal else 10
    layout = "{l_bar}{bar}{r_bar}" if terminal else "{percentage:3.0f}% {r_bar}\n"
    pace = {"mininterval": seconds, "delay": seconds, "miniters": 1, "smoothing": 0}
    return tqdm(total=total, initial=done, unit=f" {unit}", disable=not shown, bar_format=layout, **pace)
