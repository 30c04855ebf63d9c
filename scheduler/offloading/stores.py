"""Copies out of the pool: reusable prefixes soon after they are computed, and the live state of a preempted sequence.

Prefixes are written through, so eviction from the pool stays immediate, and a lost engine loses little.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.cost import CostModel
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.offloading.transfers import (
    EXPECTED_RATES,
    Cancel,
    Connector,
    Discard,
    Done,
    Entry,
    SaveSlot,
    Store,
    Tier,
    Transfers,
    keyed_path,
    state_key,
)
from pagemill.scheduler.plan import SchedulerConfig
from pagemill.scheduler.prefix_cache import Node, blocks_for
from pagemill.scheduler.sequence import Sequence

# No prefix's store starts while the others hold more than this share of the pool. So if prefixes are computed faster
# than they are copied, some are not stored, and requests are not slowed to the rate of the copies.
POOL_SHARE = 1 / 32
MAX_QUEUED = 256  # At most this many prefixes wait for their turn, and as many again for the disk.
DECODERS_PER_SPARE_BLOCK = 16  # Stores leave one block available for each this many decoding sequences.


@dataclass(eq=False)
class LiveState:
    """A preempted sequence in the host tier."""

    key: bytes  # This entry has the state's blocks, and then the KV blocks after the shared ones.
    shared_blocks: int  # This many leading blocks were in the prefix cache, and are stored under their usual keys.
    decoding: bool
    stored: bool = False


class Stores:
    def __init__(
        self,
        config: SchedulerConfig,
        kv_cache: KVCacheManager,
        cost: CostModel,
        connector: Connector,
        transfers: Transfers,
    ) -> None:
        self._config, self._kv_cache, self._cost = config, kv_cache, cost
        self._connector, self._transfers = connector, transfers
        self.queued: dict[Node, None] = {}  # This is an ordered set of the prefixes to store. They stay evictable.
        self.live_states: dict[Sequence, LiveState] = {}
        self.reading_pool: dict[int, Tier] = {}  # This maps the id of each store that reads the pool to its tier.
        # This has the blocks that the stores of prefixes hold. Those of running sequences count too, since a store may
        # outlast its sequence.
        self._held: Counter[int] = Counter()
        self._writing: dict[int, bytes] = {}  # This maps the id of a prefix's store to its last key.
        self._live_keys = (b"live %d" % number for number in count())

    def queue(self, node: Node) -> None:
        if self._is_usable(node):
            self.queued[node] = None
            if len(self.queued) > MAX_QUEUED:
                del self.queued[next(iter(self.queued))]

    def start_queued(self, decoding: int) -> None:
        """Starts storing the queued prefixes, oldest first, as far as the pool can spare their blocks for a moment."""
        limit = max(POOL_SHARE * self._config.blocks, 4 * self._config.state_blocks)
        spare = math.ceil(decoding / DECODERS_PER_SPARE_BLOCK)
        while self.queued and len(self._held) <= limit:
            node = next(iter(self.queued))
            if self._is_usable(node) and not self._store_prefix(node, spare):
                return
            del self.queued[node]

    def store_live_state(self, sequence: Sequence, decoding: bool) -> bool:
        """Starts storing a sequence that is about to be preempted. Returns False if the host tier is too small."""
        cache, node = self._kv_cache.cache, sequence.cache.last_node
        kv = sequence.block_table[: blocks_for(sequence.num_computed_tokens)]
        blocks = kv + sequence.state_blocks
        if not kv or len(blocks) > self._connector.capacity.get("host", 0):
            return False
        path = keyed_path(node, self._connector.root_key) if node and not node.dropped else []
        live = self.live_states[sequence] = LiveState(next(self._live_keys), len(path), decoding)
        entries = [Entry(node.tier_key, [node.block]) for node in path]
        entries.append(Entry(live.key, sequence.state_blocks + kv[len(path) :]))

        def on_done(done: Done) -> None:
            del self.reading_pool[done.id]
            cache.release(blocks)
            live.stored, sequence.queue.num_uncached_tokens = True, 0

        cache.hold(blocks)
        self._connector.send(SaveSlot(live.key, sequence.slot))
        self.reading_pool[self._transfers.start(Store("host", entries), on_done)] = "host"
        return True

    def drop_live_state(self, sequence: Sequence) -> None:
        if live := self.live_states.pop(sequence, None):
            self._transfers.start(Discard([live.key]))

    def cancel(self) -> None:
        """Cancels the stores of prefixes, so that none goes on from the host tier to the disk either."""
        for id in self._writing:
            self._connector.send(Cancel(id))
        self._writing.clear()

    def _is_usable(self, node: Node) -> bool:
        """In a hybrid model, KV is of no use without the state at its end."""
        return node.depth > 0 and not node.dropped and bool(node.snapshot or not self._config.state_blocks)

    def _store_prefix(self, node: Node, spare: int) -> bool:
        """Returns False if the prefix must wait, because storing it would leave under `spare` blocks available."""
        cache, snapshots, snapshot = self._kv_cache.cache, self._kv_cache.snapshots, node.snapshot
        path = keyed_path(node, self._connector.root_key)
        last_key = state_key(node.tier_key) if snapshot else node.tier_key
        tiers = self._tiers_for(node, last_key)
        if not tiers:
            return True
        kv = [each.block for each in path]
        pinned = cache.count_evictable(kv) + self._config.state_blocks
        if spare and cache.available - pinned < spare:
            return False
        entries = [Entry(each.tier_key, [each.block]) for each in path]
        cache.hold(kv)
        if snapshot:
            entries.append(Entry(last_key, snapshot.blocks[:]))
            snapshots.hold(snapshot)
        held = Counter(block for entry in entries for block in entry.blocks)
        self._held += held

        def on_done(done: Done) -> None:
            del self.reading_pool[done.id]
            self._held -= held
            if snapshot:
                snapshots.release(snapshot)
            cache.release(kv)
            cancelled = self._writing.pop(done.id, None) is None
            if done.ok and not cancelled and len(tiers) > 1:
                self._store_from_host(entries)

        id = self._transfers.start(Store(tiers[0], entries), on_done)
        self.reading_pool[id], self._writing[id] = tiers[0], last_key
        return True

    def _tiers_for(self, node: Node, last_key: bytes) -> list[Tier]:
        """Returns the tiers that lack a prefix, have room for it, and could return it sooner than it is computed."""
        if last_key in self._writing.values():
            return []
        connector, blocks = self._connector, node.depth + self._config.state_blocks
        seconds = self._cost.chunk_seconds(0, node.depth * BLOCK_TOKENS)
        return [
            tier
            for tier, capacity in connector.capacity.items()
            if blocks <= capacity
            and blocks * connector.block_bytes / EXPECTED_RATES[tier] < seconds
            and not connector.holds(tier, last_key)
        ]

    def _store_from_host(self, entries: list[Entry]) -> None:
        """Writes to the disk from the host tier, so that a slow disk holds none of the pool's blocks."""

        def on_done(done: Done) -> None:
            self._writing.pop(done.id, None)

        if len(self._writing) < MAX_QUEUED:
            self._writing[self._transfers.start(Store("disk", entries, from_host=True), on_done)] = entries[-1].key
