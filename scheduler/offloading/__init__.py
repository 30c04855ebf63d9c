"""Decides which blocks are copied to host memory and to disk, and when they come back. `engine/offloading` copies them.

- `manager.py` has `OffloadingManager`, through which the scheduler reaches the rest.
- `transfers.py` has the keys, and the messages to whatever makes the copies.
- `stores.py` and `loads.py` have the two directions.

A pool block is referenced for as long as a copy reads or writes it, so no step ever has to wait for a copy.
"""

from pagemill.scheduler.offloading.loads import Hit
from pagemill.scheduler.offloading.manager import OffloadingManager
from pagemill.scheduler.offloading.transfers import Connector

__all__ = ["Connector", "Hit", "OffloadingManager"]
