"""When a recurrent state is saved in the prefix cache, and how long it stays. Dense models have no snapshots.

KV can be reused up to any block. A state sums up every token before it, so a prompt can start only where a snapshot was
taken. One is taken on a block boundary, after a prefill row that is cut to end there, and never while decoding.

Where:
1. At a request's hints, which are the places from which the server expects a later prompt to go on.
2. Where a prompt branches from another: one in the cache, or one that waits. Such a snapshot is known to be wanted.
3. Where a prefill is preempted or aborted, if that is on a boundary. Its live state is kept, so nothing is copied.

Whether: only into blocks that are free or evictable, so a snapshot never causes a preemption. While others wait,
one that is not known to be wanted needs room for two, so that it cannot evict the last one that is.

For how long: the least recently used goes first, and a hint counts as a use. A snapshot that one conversation alone has
used goes before all others, once that conversation is about to take a later one and no longer hints at it. A sequence
starts from a copy of a snapshot, or takes the snapshot itself if there is no room for both. But if the snapshot is
wanted and others wait, that sequence waits too, until there is room for a copy or nobody else is running.
"""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import on_grid
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache, Snapshot
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting


class Snapshots:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, waiting: Waiting) -> None:
        self._size = config.state_blocks
        self._enabled = config.state_blocks and config.prefix_caching
        self._cache = cache
        self._waiting = waiting
        self._sources: dict[Snapshot, bool] = {}  # that this plan copies from, and whether each is worth keeping

    def choose(self, sequence: Sequence, start: int, keys: list[bytes]) -> None:
        """For a prefill from `start`: its hints, and where its `keys` branch from the cache."""
        if not self._enabled:
            return
        due = dict.fromkeys(_hinted(sequence), False)
        branch = len(self._cache.match(keys)) * BLOCK_TOKENS
        # One block past a snapshot is where an earlier turn ended, and too little to be worth another.
        if not sequence.preempted and not 0 < start == branch - BLOCK_TOKENS:
            due[branch] = True
        sequence.snapshots_due = {position: wanted for position, wanted in due.items() if position > start}
        self._touch_hinted(sequence)

    def request(self, leader: Sequence, branch: int) -> int:
        """A waiting prompt branches from `leader` at this position. Returns the one that it could start from, or 0."""
        if not self._size:
            return branch
        if branch > leader.computed:
            leader.snapshots_due[branch] = True
        return max((position for position in leader.snapshots_due if position <= branch), default=0)

    def cut(self, sequence: Sequence, end: int) -> int:
        """Shorten a prefill row to the first snapshot that there is room for. Those that it passes are given up."""
        for position, wanted in sorted(sequence.snapshots_due.items()):
            if position < end:
                if self._has_room(wanted):
                    return position
                del sequence.snapshots_due[position]
        return end

    def pinned_by(self, prefix: Prefix) -> int:
        """The blocks that stop being available when this plan keeps the prefix's snapshot to copy from."""
        snapshot = prefix.tip.snapshot
        return self._size if snapshot and snapshot.blocks is prefix.private and snapshot not in self._sources else 0

    def reserved_for_queue(self, prefix: Prefix) -> int:
        """What admission must leave room for: a queue gains more from a snapshot that it shares than from a seat."""
        snapshot = prefix.tip.snapshot
        return self.pinned_by(prefix) if snapshot and snapshot.wanted and len(self._waiting) > 1 else 0

    def claim(self, sequence: Sequence, prefix: Prefix, blocks: int) -> bool:
        """Pin the prefix's snapshot for a copy, or hand it over (True) if `blocks` more would not fit beside it."""
        snapshot = prefix.tip.snapshot
        if snapshot is None:
            return False
        if self._cache.available < blocks + self.pinned_by(prefix):
            self._cache.take(snapshot)
            return True
        superseded = not snapshot.wanted and sequence.snapshots_due and prefix.length not in _hinted(sequence)
        self._sources[snapshot] = not superseded
        self._cache.pin(snapshot)
        snapshot.wanted = True
        return False

    def allocate(self, plan: Plan) -> dict[Sequence, tuple[list[int], bool]]:
        """Blocks for the snapshots that the plan's rows end at, and whether each is wanted.

        All are allocated before any enters the cache, so that one of them cannot evict another.
        """
        for source, keep in self._sources.items():
            self._cache.touch(source, keep)
        self._sources.clear()
        taken = {}
        for row in plan.prefill:
            wanted = row.sequence.snapshots_due.pop(row.sequence.computed, None)
            if wanted is not None and self._has_room(wanted):
                taken[row.sequence] = self._cache.allocate(self._size), wanted
        return taken

    def leave(self, sequence: Sequence, prefilling: bool) -> bool:
        """The sequence loses its seat. True if its live state has become a snapshot."""
        self._touch_hinted(sequence)
        sequence.snapshots_due, tip = {}, sequence.tip
        if prefilling and tip and 0 < tip.depth * BLOCK_TOKENS == sequence.computed:
            self._cache.save(tip, sequence.state)
            return True
        return False

    def _has_room(self, wanted: bool) -> bool:
        count = 2 if self._waiting and not wanted else 1
        return self._cache.available + len(self._sources) * self._size >= count * self._size

    def _touch_hinted(self, sequence: Sequence) -> None:
        """The latest is touched last, so a tight pool keeps the one that saves the most."""
        hinted, snapshots, node = _hinted(sequence), [], sequence.tip
        while hinted and node:
            if node.snapshot and node.depth * BLOCK_TOKENS in hinted and node.snapshot not in self._sources:
                snapshots.append(node.snapshot)
            node = node.parent
        for snapshot in reversed(snapshots):
            self._cache.touch(snapshot)


def _hinted(sequence: Sequence) -> set[int]:
    return {on_grid(min(hint, sequence.prompt_length - 1)) for hint in sequence.hints}
