"""Reads a checkpoint straight to the device, in the one layout that the kernels take."""

from pagemill.engine.weights.loader import Weights, open_weights
from pagemill.engine.weights.rounding import quantize

__all__ = ["Weights", "open_weights", "quantize"]
