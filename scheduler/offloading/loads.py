"""Copies into the pool, for a waiting sequence that would otherwise be admitted now.

A load reserves every block that its sequence needs, and keeps them until the sequence is admitted. So no other
admission can evict what has just been loaded.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.cost import CostModel
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.offloading.stores import LiveState
from pagemill.scheduler.offloading.transfers import (
    EXPECTED_RATES,
    Cancel,
    Connector,
    Discard,
    Done,
    Entry,
    Load,
    Tier,
    Transfers,
    keyed_path,
    next_key,
    state_key,
)
from pagemill.scheduler.plan import EngineStats, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, Snapshot, blocks_for
from pagemill.scheduler.sequence import Sequence

RATE_GAIN = 0.25  # This is the newest load's weight in the moving average of its tier's time per byte.
# Each load that is declined as too slow moves the rate this far back to the expected one. Otherwise a tier that was
# once slow would never be timed again.
RATE_RECOVERY = 0.01
# A load of under this many seconds is always made. It costs its request little, and leaves the device to the others.
BRIEF_SECONDS = 0.05


@dataclass(frozen=True)
class Hit:
    """A prefix whose blocks are each either in the pool or in a tier."""

    prefix: Prefix  # This has the whole length, and only those blocks that are in the pool already.
    kv_keys: list[bytes]  # There is a key for each shared block, including those in the pool.
    state_key: bytes | None
    tiers: list[Tier]  # This has the tier of each KV block to load, and then that of the state.
    live: LiveState | None = None

    @property
    def last_key(self) -> bytes:
        return self.state_key or self.kv_keys[-1]


@dataclass(eq=False)
class Reservation:
    """The pool blocks that a load holds for its sequence, until that is admitted."""

    hit: Hit
    kv: list[int]  # These are the shared blocks.
    private: list[int]  # These are the state's blocks, and then the sequence's other KV blocks.
    transfer: int | None = None  # This is the load's id while it is under way.
    snapshot: Snapshot | None = None
    followers: list[Sequence] = field(default_factory=list)  # These sequences wait for the same prefix.


class Loads:
    def __init__(
        self,
        config: SchedulerConfig,
        kv_cache: KVCacheManager,
        cost: CostModel,
        stats: EngineStats,
        connector: Connector,
        transfers: Transfers,
    ) -> None:
        self._config, self._kv_cache, self._cost, self._stats = config, kv_cache, cost, stats
        self._connector, self._transfers = connector, transfers
        self._rates = dict(EXPECTED_RATES)
        self.reservations: dict[Sequence, Reservation] = {}
        self.abandoned: set[Reservation] = set()  # These loads were cancelled, and may still be writing their blocks.
        self.waiting: set[Sequence] = set()  # These sequences wait for a load, their own or another's.
        self.failed: set[Sequence] = set()  # A load failed for these sequences, so they compute their prefix.

    def find_prefix(self, sequence: Sequence, cached: Prefix) -> Hit | None:
        """Returns the longest prefix in the tiers, if it is longer than `cached` and quicker to load than compute."""
        block_keys = self._kv_cache.reusable_keys(sequence)
        if len(block_keys) * BLOCK_TOKENS <= cached.length:
            return None
        in_pool, kv_keys, tiers = self._match(block_keys)
        for depth in range(len(kv_keys), cached.length // BLOCK_TOKENS, -1):
            last_key, needed = None, tiers[: max(depth - len(in_pool.shared), 0)]
            if self._config.state_blocks:
                last_key = state_key(kv_keys[depth - 1])
                if not (tier := self._tier_of(last_key)):
                    continue
                needed.append(tier)
            if depth < len(in_pool.shared):
                in_pool, _, _ = self._match(block_keys[:depth])
            hit = Hit(replace(in_pool, length=depth * BLOCK_TOKENS), kv_keys[:depth], last_key, needed)
            return hit if self._is_worth_loading(hit, cached.length) else None
        return None

    def find_live_state(self, sequence: Sequence, live: LiveState) -> Hit | None:
        """Returns a preempted sequence's live state, if the tiers still have all of it."""
        in_pool, kv_keys, tiers = self._match(sequence.block_keys(live.shared_blocks)[: live.shared_blocks])
        if len(kv_keys) < live.shared_blocks or not self._connector.holds("host", live.key):
            return None
        prefix = replace(in_pool, length=sequence.num_computed_tokens, live=True, decoding=live.decoding)
        return Hit(prefix, kv_keys, live.key, [*tiers, "host"], live)

    def wait_for_same_load(self, sequence: Sequence, hit: Hit) -> bool:
        """Makes a sequence wait if its prefix is being loaded for another. Returns whether it is."""
        for reservation in self.reservations.values():
            if reservation.transfer is not None and reservation.hit.last_key == hit.last_key:
                reservation.followers.append(sequence)
                self.waiting.add(sequence)
                return True
        return False

    def start(self, sequence: Sequence, hit: Hit) -> None:
        """Starts a load. The pool must have room for the whole sequence."""
        cache, state_blocks, in_pool = self._kv_cache.cache, self._config.state_blocks, hit.prefix.shared
        cache.hold(in_pool)
        missing = cache.allocate(len(hit.kv_keys) - len(in_pool))
        private = cache.allocate(state_blocks + blocks_for(len(sequence.tokens)) - len(hit.kv_keys))
        entries = [Entry(key, []) for key in hit.kv_keys[: len(in_pool)]]
        entries += [Entry(key, [block]) for key, block in zip(hit.kv_keys[len(in_pool) :], missing)]
        if hit.state_key:
            entries.append(Entry(hit.state_key, private[: self._private_blocks(hit)]))
        reservation = self.reservations[sequence] = Reservation(hit, in_pool + missing, private)
        load = Load("disk" if "disk" in hit.tiers else "host", entries)
        reservation.transfer = self._transfers.start(load, lambda done: self._finish(sequence, reservation, load, done))
        self.waiting.add(sequence)
        sequence.queue.num_uncached_tokens = len(sequence.tokens) - hit.prefix.length

    def loaded_prefix(self, sequence: Sequence) -> Prefix:
        """Returns where a sequence whose load has ended would start."""
        reservation = self.reservations[sequence]
        return reservation.hit.prefix if reservation.hit.live else self._kv_cache.find_prefix(sequence)

    def hand_over(self, sequence: Sequence) -> None:
        """Releases a reservation just before its sequence is admitted. A live state passes on to the sequence."""
        reservation = self.reservations.pop(sequence)
        sequence.queue.num_uncached_tokens = 0
        del reservation.private[: len(reservation.hit.prefix.private)]
        self._release(reservation)

    def drop(self, sequence: Sequence) -> None:
        """Gives up a sequence's reservation, if it has one. A load under way keeps its blocks until it has stopped."""
        self.waiting.discard(sequence)
        reservation = self.reservations.pop(sequence, None)
        if reservation is None:
            return
        sequence.queue.num_uncached_tokens = 0
        if reservation.transfer is None:
            self._release(reservation)
        else:
            self.abandoned.add(reservation)
            self._connector.send(Cancel(reservation.transfer))

    def _match(self, block_keys: list[bytes]) -> tuple[Prefix, list[bytes], list[Tier]]:
        """Finds leading KV blocks. Returns those in the pool, the keys of all, and the tiers of the rest."""
        cache, root_key = self._kv_cache.cache, self._connector.root_key
        path = cache.match(block_keys)
        last_node = path[-1] if path else cache.root
        kv_keys, tiers = [node.tier_key for node in keyed_path(last_node, root_key)], []
        for block_key in block_keys[len(path) :]:
            key = next_key(kv_keys[-1] if kv_keys else root_key, block_key)
            if not (tier := self._tier_of(key)):
                break
            kv_keys.append(key)
            tiers.append(tier)
        return Prefix(len(path) * BLOCK_TOKENS, [node.block for node in path], last_node, []), kv_keys, tiers

    def _tier_of(self, key: bytes) -> Tier | None:
        for tier in self._connector.capacity:
            if self._connector.holds(tier, key):
                return tier
        return None

    def _private_blocks(self, hit: Hit) -> int:
        """Counts the blocks under `hit.state_key`: the state's, and a live state's last blocks of KV."""
        return self._config.state_blocks + blocks_for(hit.prefix.length) - len(hit.kv_keys)

    def _bytes_by_tier(self, hit: Hit) -> dict[Tier, int]:
        blocks = Counter(hit.tiers)
        if hit.state_key:
            blocks[hit.tiers[-1]] += self._private_blocks(hit) - 1
        return {tier: count * self._connector.block_bytes for tier, count in blocks.items()}

    def _is_worth_loading(self, hit: Hit, start: int) -> bool:
        sizes = self._bytes_by_tier(hit)
        seconds = sum(size / self._rates[tier] for tier, size in sizes.items())
        if seconds < max(self._cost.chunk_seconds(start, hit.prefix.length - start), BRIEF_SECONDS):
            return True
        for tier in sizes:
            self._rates[tier] += RATE_RECOVERY * (EXPECTED_RATES[tier] - self._rates[tier])
        return False

    def _finish(self, sequence: Sequence, reservation: Reservation, load: Load, done: Done) -> None:
        reservation.transfer = None
        for follower in reservation.followers:
            follower.queue.num_uncached_tokens = 0
        self.waiting.difference_update(reservation.followers)
        if reservation in self.abandoned:
            self.abandoned.remove(reservation)
            self._release(reservation)
        elif done.ok:
            self.waiting.remove(sequence)
            self._record_load(sequence, reservation.hit, load.tier, done.seconds)
            self._add_to_cache(sequence, reservation)
        else:
            self.drop(sequence)
            self.failed.add(sequence)
            # Without its last key on any rank, the prefix is stored again once it has been computed.
            self._transfers.start(Discard([reservation.hit.last_key]))

    def _record_load(self, sequence: Sequence, hit: Hit, tier: Tier, seconds: float) -> None:
        size = sum(self._bytes_by_tier(hit).values())
        if size and seconds > 0:
            self._rates[tier] = 1 / ((1 - RATE_GAIN) / self._rates[tier] + RATE_GAIN * seconds / size)
        if not sequence.was_preempted:
            tokens = max(hit.prefix.length - self._kv_cache.find_prefix(sequence).length, 0)
            if tier == "host":
                self._stats.host_hits += tokens
            else:
                self._stats.disk_hits += tokens

    def _add_to_cache(self, sequence: Sequence, reservation: Reservation) -> None:
        cache, hit, kv = self._kv_cache.cache, reservation.hit, reservation.kv
        node, block_keys = hit.prefix.last_node, sequence.block_keys(len(kv))
        for index in range(node.depth, len(kv)):
            node = cache.extend(node, block_keys[index], kv[index])
            kv[index] = node.block
        if hit.live:
            state = reservation.private[: self._private_blocks(hit)]
            reservation.hit = replace(hit, prefix=replace(hit.prefix, shared=kv, last_node=node, private=state))
        elif hit.state_key:
            if node.snapshot is None:
                cache.save(node, reservation.private[: self._config.state_blocks])
                del reservation.private[: self._config.state_blocks]
            assert node.snapshot
            reservation.snapshot = node.snapshot
            self._kv_cache.snapshots.hold(node.snapshot)

    def _release(self, reservation: Reservation) -> None:
        if reservation.snapshot:
            self._kv_cache.snapshots.release(reservation.snapshot)
        self._kv_cache.cache.release(reservation.kv + reservation.private)
