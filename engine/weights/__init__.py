"""Reads a checkpoint directly to the device, in the one internal layout that the kernels take."""

from pagemill.engine.weights.loader import Weights, open_weights
from pagemill.engine.weights.rounding import quantize

__all__ = ["Weights", "open_weights", "quantize"]
