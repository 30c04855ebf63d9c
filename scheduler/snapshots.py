"""When a recurrent state is saved in the prefix cache, and how long it stays there. Dense models have no snapshots.

KV can be reused up to any block. A recurrent state summarises every token before it, so a prompt can resume only where
a snapshot was taken. That is on a block boundary, after a prefill chunk that ends there, and never during decode.

A snapshot is taken:
1. At a request's hints, which are the positions up to which the server expects a later prompt to be the same.
2. Where a prompt diverges from a cached or a waiting one. Such a snapshot is known to be shared.
3. Where a prefill is preempted or aborted, if that is on a boundary. Its live state is kept, so nothing is copied.

It uses only free or evictable blocks, so it never causes a preemption. While sequences wait, a snapshot that is not
known to be shared needs room for two, so that it cannot evict the last shared one.

The least recently used snapshot is evicted first, and a hint counts as a use. A snapshot that only one conversation has
used is evicted before all others, once that conversation is about to take a later one and no longer hints at it.

A sequence starts from a copy of a snapshot, or takes over the snapshot itself if there is no room for both. But if the
snapshot is shared and others wait, the sequence waits too, until there is room for a copy or nothing else is running.
"""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache, Snapshot, round_down_to_block
from pagemill.scheduler.request_queue import WaitingQueue
from pagemill.scheduler.sequence import Sequence


class Snapshots:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, waiting: WaitingQueue) -> None:
        self._cache, self._waiting = cache, waiting
        self._size = config.state_blocks
        self._enabled = config.state_blocks and config.prefix_caching
        # The current plan copies from these snapshots. Each has a flag that says whether it should be kept afterwards.
        self._sources: dict[Snapshot, bool] = {}

    def choose_positions(self, sequence: Sequence, start: int, keys: list[bytes]) -> None:
        """Plans the snapshots of a prefill from `start`: at its hints, and where its `keys` diverge from the cache."""
        if not self._enabled:
            return
        due = dict.fromkeys(_hinted(sequence), False)
        diverges = len(self._cache.match(keys)) * BLOCK_TOKENS
        # A cache match that ends one block past a snapshot is the end of an earlier turn. A second snapshot there would
        # save too few tokens.
        if not sequence.was_preempted and not 0 < start == diverges - BLOCK_TOKENS:
            due[diverges] = True
        sequence.cache.snapshots_due = {position: shared for position, shared in due.items() if position > start}
        self._touch_hinted(sequence)

    def request(self, leader: Sequence, position: int) -> int:
        """Asks for a snapshot where a waiting prompt diverges from `leader`. Returns where that prompt could start."""
        if not self._size:
            return position
        if position > leader.num_computed_tokens:
            leader.cache.snapshots_due[position] = True
        return max((due for due in leader.cache.snapshots_due if due <= position), default=0)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Ends a prefill chunk at the first planned snapshot that there is room for, and cancels those before it."""
        for position, shared in sorted(sequence.cache.snapshots_due.items()):
            if position < end:
                if self._has_room(shared):
                    return position
                del sequence.cache.snapshots_due[position]
        return end

    def reserved_for_queue(self, prefix: Prefix) -> int:
        """Returns the blocks that admission must leave free.

        Admission leaves room to keep a shared snapshot, which helps the queue more than one more slot would.
        """
        snapshot = prefix.last_node.snapshot
        return self._blocks_to_pin(prefix) if snapshot and snapshot.shared and len(self._waiting) > 1 else 0

    def pin_or_take(self, sequence: Sequence, prefix: Prefix, blocks: int) -> bool:
        """Pins the prefix's snapshot for a copy. If `blocks` more do not fit beside it, takes it and returns True."""
        snapshot = prefix.last_node.snapshot
        if snapshot is None:
            return False
        if self._cache.available < blocks + self._blocks_to_pin(prefix):
            self._cache.take(snapshot)
            return True
        superseded = not snapshot.shared and sequence.cache.snapshots_due and prefix.length not in _hinted(sequence)
        self._sources[snapshot] = not superseded
        self._cache.pin(snapshot)
        snapshot.shared = True
        return False

    def allocate(self, plan: Plan) -> dict[Sequence, tuple[list[int], bool]]:
        """Returns the blocks for each snapshot that the plan's chunks end at, and whether it is known to be shared.

        All are allocated before any enters the cache, so that one of them cannot evict another.
        """
        for source, keep in self._sources.items():
            self._cache.touch(source, keep)
        self._sources.clear()
        taken = {}
        for row in plan.prefill:
            shared = row.sequence.cache.snapshots_due.pop(row.sequence.num_computed_tokens, None)
            if shared is not None and self._has_room(shared):
                taken[row.sequence] = self._cache.allocate(self._size), shared
        return taken

    def on_freed(self, sequence: Sequence, was_prefilling: bool) -> None:
        """If a prefill stops on a block boundary, its live state becomes a snapshot."""
        self._touch_hinted(sequence)
        sequence.cache.snapshots_due = {}
        node = sequence.cache.last_node
        if was_prefilling and node and 0 < node.depth * BLOCK_TOKENS == sequence.num_computed_tokens:
            self._cache.save(node, sequence.state_blocks)
            sequence.state_blocks = []

    def hold(self, snapshot: Snapshot) -> None:
        """Keeps a snapshot's blocks as they are until `release`, even if the cache is reset."""
        snapshot.holders += 1
        self._cache.pin(snapshot)
        self._cache.hold(snapshot.blocks)

    def release(self, snapshot: Snapshot) -> None:
        snapshot.holders -= 1
        self._cache.release(snapshot.blocks)
        if snapshot.node.snapshot is snapshot and snapshot not in self._sources:
            self._cache.touch(snapshot)

    def _blocks_to_pin(self, prefix: Prefix) -> int:
        """Counts the blocks that stop being evictable if the present plan copies from the prefix's snapshot."""
        snapshot = prefix.last_node.snapshot
        if snapshot is None or snapshot.blocks is not prefix.private:
            return 0
        return 0 if snapshot in self._sources or snapshot.holders else self._size

    def _has_room(self, shared: bool) -> bool:
        count = 2 if self._waiting and not shared else 1
        return self._cache.available + len(self._sources) * self._size >= count * self._size

    def _touch_hinted(self, sequence: Sequence) -> None:
        """Marks the snapshots at a sequence's hints as recently used.

        The deepest snapshot is touched last, so a full pool keeps the one that saves the most tokens.
        """
        hinted, snapshots, node = _hinted(sequence), [], sequence.cache.last_node
        while hinted and node:
            if node.snapshot and node.depth * BLOCK_TOKENS in hinted and node.snapshot not in self._sources:
                snapshots.append(node.snapshot)
            node = node.parent
        for snapshot in reversed(snapshots):
            self._cache.touch(snapshot)


def _hinted(sequence: Sequence) -> set[int]:
    return {round_down_to_block(min(hint, sequence.prompt_length - 1)) for hint in sequence.hints}
