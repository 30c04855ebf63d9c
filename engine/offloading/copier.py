"""Carries out the scheduler's transfers on one rank."""

import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from pagemill.engine.offloading.disk import DiskTier
from pagemill.engine.offloading.host import HostTier, Miss
from pagemill.engine.offloading.threads import CopyThreads
from pagemill.scheduler.offloading.transfers import (
    Cancel,
    Connector,
    Discard,
    Done,
    Entry,
    Load,
    Message,
    RestoreSlot,
    SaveSlot,
    Store,
    Tier,
    Transfer,
)
from pagemill.scheduler.plan import EngineStats

LOAD_THREADS = 4  # Each tier has this many threads that load, so a short load does not queue behind a long one.


class Offloader(Connector, Protocol):
    """A `Connector` for one rank or for several, with the two methods that only the engine needs."""

    def update_stats(self, stats: EngineStats) -> None: ...

    def close(self) -> None: ...


class Copier:
    """The `Offloader` of one rank. Each tier has one thread that changes it, and several that load."""

    def __init__(
        self, pool: Tensor, num_updates: Tensor, tiers: dict[Tier, HostTier | DiskTier], root_key: bytes
    ) -> None:
        self.block_bytes, self.root_key = pool[0].nbytes, root_key
        self.capacity = {name: tier.capacity for name, tier in tiers.items()}
        self._tiers, self._num_updates = tiers, num_updates
        self._writers = {name: CopyThreads(pool, 1) for name in tiers}
        self._loaders = {name: CopyThreads(pool, LOAD_THREADS) for name in tiers}
        # This keeps the length of each preempted sequence's update buffer, which is not in the pool, on the device.
        self._saved_slots: dict[bytes, Tensor] = {}
        self._cancelled: dict[int, threading.Event] = {}  # This has an entry for each copy that is under way.
        self._finished: deque[Done] = deque()
        self.on_done: Callable[[Done], object] = self._finished.append  # This is called from a copying thread.
        self._moved: Counter[tuple[Tier, str]] = Counter()
        self._lock = threading.Lock()

    def holds(self, tier: Tier, key: bytes) -> bool:
        return key in self._tiers[tier]

    def send(self, message: Message) -> None:
        match message:
            case Transfer(id, Store() as store):
                threads = self._writers[store.tier]
                self._start(id, threads, partial(self._store, threads, store))
            case Transfer(id, Load() as load):
                threads = self._loaders[load.tier]
                self._start(id, threads, partial(self._load, threads, load))
            case Transfer(id, Discard(keys)):
                self._discard(id, keys)
            case Cancel(id) if cancelled := self._cancelled.get(id):
                cancelled.set()
            # These two are queued on the steps' own stream, so they need no event.
            case SaveSlot(key, slot):
                self._saved_slots[key] = self._num_updates[slot : slot + 1].clone()
            case RestoreSlot(key, slot):
                self._num_updates[slot : slot + 1].copy_(self._saved_slots[key])

    def finished(self) -> list[Done]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def update_stats(self, stats: EngineStats) -> None:
        used = {name: tier.used_bytes for name, tier in self._tiers.items()}
        stats.host_bytes, stats.disk_bytes = used.get("host", 0), used.get("disk", 0)
        stats.host_loaded_bytes, stats.host_stored_bytes = self._moved["host", "loaded"], self._moved["host", "stored"]
        stats.disk_loaded_bytes, stats.disk_stored_bytes = self._moved["disk", "loaded"], self._moved["disk", "stored"]

    def close(self) -> None:
        for cancelled in list(self._cancelled.values()):
            cancelled.set()
        for threads in (*self._writers.values(), *self._loaders.values()):
            threads.close()

    def _start(self, id: int, threads: CopyThreads, copy: Callable[[threading.Event], None]) -> None:
        cancelled = self._cancelled[id] = threading.Event()

        def timed() -> float:
            began = time.perf_counter()
            copy(cancelled)
            return time.perf_counter() - began

        def report(future: Future[float]) -> None:
            del self._cancelled[id]
            if future.cancelled():
                return
            # Any failure is only a miss. A fault of the device also shows in the next step, which ends the engine.
            error = future.exception()
            if error and not isinstance(error, Miss):
                traceback.print_exception(error)
            self.on_done(Done(id, False) if error else Done(id, True, future.result()))

        threads.submit_after_steps(timed).add_done_callback(report)

    def _store(self, threads: CopyThreads, store: Store, cancelled: threading.Event) -> None:
        """Stores a whole prefix, or nothing of it."""
        tier, written = self._tiers[store.tier], []
        if not tier.has_room_for(sum(len(entry.blocks) for entry in store.entries)):
            raise Miss
        # The entries that are there already are touched first, so that writing the others cannot evict them.
        present = self._touch(store.tier, store.entries)
        try:
            for key, blocks in store.entries:
                if key not in present:
                    source = self._tiers["host"].read(key, len(blocks)) if store.from_host else threads.read(blocks)
                    tier.write(key, len(blocks), self._counted(source, (store.tier, "stored"), cancelled))
                    written.append(key)
        except Miss:
            for key in written:
                tier.discard(key)
            raise
        self._touch(store.tier, store.entries)

    def _load(self, threads: CopyThreads, load: Load, cancelled: threading.Event) -> None:
        for key, blocks in load.entries:
            if blocks:
                name = next((name for name, tier in self._tiers.items() if key in tier), load.tier)
                source = self._tiers[name].read(key, len(blocks))
                threads.write(blocks, self._counted(source, (name, "loaded"), cancelled))
        for name, writer in self._writers.items():
            writer.submit(partial(self._touch, name, load.entries))

    def _touch(self, name: Tier, entries: list[Entry]) -> set[bytes]:
        """Marks a prefix as used, from its end to its start, and returns the keys that the tier has.

        So a state is always evicted before its KV, and KV from the end. KV that has lost its state is the next to go.
        """
        return {entry.key for entry in reversed(entries) if self._tiers[name].touch(entry.key)}

    def _counted(
        self, blocks: Iterator[np.ndarray], counter: tuple[Tier, str], cancelled: threading.Event
    ) -> Iterator[np.ndarray]:
        """Passes blocks on and counts their bytes, until the transfer is cancelled."""
        for block in blocks:
            if cancelled.is_set():
                raise Miss
            yield block
            with self._lock:
                self._moved[counter] += self.block_bytes

    def _discard(self, id: int, keys: list[bytes] | None) -> None:
        if keys is None:
            self._saved_slots.clear()
        for key in keys or ():
            self._saved_slots.pop(key, None)
        left = list(self._tiers)

        def discard_from(name: Tier) -> None:
            if keys is None:
                self._tiers[name].clear()
            for key in keys or ():
                self._tiers[name].discard(key)
            with self._lock:
                left.remove(name)
                was_last = not left
            if was_last:
                self.on_done(Done(id, True))

        for name, writer in self._writers.items():
            writer.submit(partial(discard_from, name))
