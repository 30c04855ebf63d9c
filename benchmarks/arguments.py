"""The argparse types that `pagemill bench` and `pagemill plan` share."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress

from pagemill.engine.options import read_size


def count(most: int) -> Callable[[str], int]:
    """Returns an argparse type for a whole number from 1 to `most`. It reads 32k and 32K as `pagemill serve` does."""

    def read(text: str) -> int:
        with suppress(ValueError):
            if 1 <= (value := int(read_size(text))) <= most:
                return value
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")

    return read


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a finite number above 0")
