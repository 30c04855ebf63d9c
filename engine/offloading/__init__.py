"""KV offloading: tiers in host memory and on disk, and the threads that copy blocks between them and the pool.

`scheduler/offloading` decides what is copied. The core uses only the names below.
"""

from pagemill.engine.offloading.copier import Copier, Offloader
from pagemill.engine.offloading.start import start_offloading

__all__ = ["Copier", "Offloader", "start_offloading"]
