"""The scheduler's only interface to the tiers."""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.cost import CostModel
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.offloading.loads import Hit, Loads
from pagemill.scheduler.offloading.stores import Stores
from pagemill.scheduler.offloading.transfers import (
    Cancel,
    Connector,
    Discard,
    Done,
    RestoreSlot,
    Transfers,
    next_key,
    state_key,
)
from pagemill.scheduler.plan import EngineStats, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix
from pagemill.scheduler.sequence import Sequence, Status


class OffloadingManager:
    """Copies start only within `Scheduler.schedule`, when every earlier plan has been launched in full."""

    def __init__(
        self,
        config: SchedulerConfig,
        kv_cache: KVCacheManager,
        cost: CostModel,
        stats: EngineStats,
        connector: Connector,
    ) -> None:
        self._kv_cache, self._connector = kv_cache, connector
        self.transfers = Transfers(connector)
        self.stores = Stores(config, kv_cache, cost, connector, self.transfers)
        self.loads = Loads(config, kv_cache, cost, stats, connector, self.transfers)
        # This counts the resets and purges under way. Meanwhile no prefix is looked up or stored, since the tiers still
        # list what they will remove.
        self._discarding = 0
        kv_cache.on_reusable = self.stores.queue

    @property
    def pending(self) -> int:
        """The number of transfers that are under way or queued."""
        return len(self.transfers) + len(self.stores.queued)

    @property
    def frees_blocks_of_preempted(self) -> bool:
        """True while a preempted sequence's blocks are being copied. Another preemption should wait for those."""
        return any(not live.stored for live in self.stores.live_states.values())

    @property
    def copies_hold_blocks(self) -> bool:
        return bool(self.stores.reading_pool or self.loads.waiting or self.loads.abandoned)

    def poll(self) -> bool:
        """Handles the copies that have ended, and returns whether there were any."""
        return self.transfers.poll()

    def start_stores(self, decoding: int) -> None:
        if not self._discarding:
            self.stores.start_queued(decoding)

    def is_copying(self, sequence: Sequence) -> bool:
        """Returns whether a waiting sequence cannot start until a copy has ended."""
        live = self.stores.live_states.get(sequence)
        return sequence in self.loads.waiting or (live is not None and not live.stored)

    def is_loaded(self, sequence: Sequence) -> bool:
        return sequence in self.loads.reservations and sequence not in self.loads.waiting

    def find(self, sequence: Sequence, cached: Prefix) -> Hit | None:
        """Returns what a waiting sequence should load, given that the pool has `cached`."""
        if self._discarding or sequence in self.loads.failed or self._kv_cache.forks.prefix(sequence):
            return None
        live = self.stores.live_states.get(sequence)
        # Until its last step is committed, a preempted sequence lacks the token that it would resume with.
        resumable = live and cached.length < sequence.num_computed_tokens < len(sequence.tokens)
        if live and resumable and (hit := self.loads.find_live_state(sequence, live)):
            return hit
        return self.loads.find_prefix(sequence, cached)

    def on_admitted(self, sequence: Sequence, prefix: Prefix) -> None:
        if prefix.live:
            self._connector.send(RestoreSlot(self.stores.live_states[sequence].key, sequence.slot))
        self.forget(sequence)

    def on_preempted(self, sequence: Sequence) -> bool:
        """Starts storing the live state of a sequence that still has its blocks. Returns whether it does."""
        # A sequence that waits for its bitmask needs its last logits, which its state cannot give back.
        if sequence.status is Status.WAITING_FOR_BITMASK:
            return False
        return self.stores.store_live_state(sequence, decoding=sequence.status is Status.DECODING)

    def forget(self, sequence: Sequence) -> None:
        """Drops the load and the live state of a sequence that has been admitted or has finished."""
        self.loads.drop(sequence)
        self.loads.failed.discard(sequence)
        self.stores.drop_live_state(sequence)

    def cancel_disk_stores(self) -> bool:
        """Cancels the stores from the pool to the disk, which are too slow for a running sequence to wait for.

        Returns whether any copy will soon release blocks.
        """
        for id, tier in self.stores.reading_pool.items():
            if tier == "disk":
                self._connector.send(Cancel(id))
        return bool(self.stores.reading_pool or self.loads.abandoned)

    def drop_newest_load(self) -> bool:
        """Gives up the blocks that the newest load has reserved. Returns False if no load has any."""
        if not self.loads.reservations:
            return False
        self.loads.drop(next(reversed(self.loads.reservations)))
        return True

    def reset(self) -> None:
        """Empties every tier."""
        self.stores.live_states.clear()
        self._discard(None)

    def purge(self, sequence: Sequence) -> None:
        """Removes from the tiers whatever a sequence with NaN logits computed or started from."""
        keys, key = [], self._connector.root_key
        for block_key in sequence.block_keys(len(sequence.tokens) // BLOCK_TOKENS):
            key = next_key(key, block_key)
            keys += [key, state_key(key)]
        if keys:
            self._discard(keys)

    def _discard(self, keys: list[bytes] | None) -> None:
        def on_done(done: Done) -> None:
            self._discarding -= 1

        while self.drop_newest_load():
            pass
        self.stores.cancel()
        self._discarding += 1
        self.transfers.start(Discard(keys), on_done)
