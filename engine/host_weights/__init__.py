"""Weights in pinned host memory, which a GPU's kernels read over PCIe. `models/placement.py` chooses which.

The rest of the engine uses only the names that are imported here.
"""

from pagemill.engine.host_weights.pinned import driver_limit, pinnable_bytes
from pagemill.engine.host_weights.placer import HostWeights

__all__ = ["HostWeights", "driver_limit", "pinnable_bytes"]
