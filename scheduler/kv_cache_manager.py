"""Allocates the KV and state blocks of running sequences, reusing and filling the prefix cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Node, Prefix, PrefixCache, blocks_for, round_down_to_block
from pagemill.scheduler.request_queue import WaitingQueue
from pagemill.scheduler.sequence import Sequence, Status
from pagemill.scheduler.snapshots import Snapshots


class KVCacheManager:
    def __init__(self, config: SchedulerConfig, waiting: WaitingQueue) -> None:
        self._config = config
        self.cache = PrefixCache(config.blocks)
        self.forks = Forks(config, self.cache, waiting)
        self.snapshots = Snapshots(config, self.cache, waiting)
        self._kv_edits: dict[tuple[int, int], int] = {}  # These block table changes go out with the next plan.
        # This is told the last node of each prefix that has just become reusable, or has been reused.
        self.on_reusable: Callable[[Node], None] = lambda node: None

    def prefill_end(self, sequence: Sequence) -> int:
        """Returns the position at which a sequence's prefill ends.

        In deterministic mode, output tokens are recomputed by decode rows, so that they get the same bits again.
        """
        return sequence.prompt_length if self._config.deterministic else len(sequence.tokens)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Returns the longest computed prefix that a waiting sequence could start from now."""
        if prefix := self.forks.prefix(sequence):
            return prefix
        path = self.cache.match(self.reusable_keys(sequence))
        while self._config.state_blocks and path and not path[-1].snapshot:
            path.pop()
        last_node = path[-1] if path else self.cache.root
        state = last_node.snapshot.blocks if last_node.snapshot else []
        return Prefix(len(path) * BLOCK_TOKENS, [node.block for node in path], last_node, state)

    def common_prefix_length(self, follower: Sequence, leader: Sequence, beyond: int) -> int:
        """Returns how many tokens of `leader`'s full blocks `follower` could reuse if that exceeds `beyond`, or 0."""
        first, theirs = beyond // BLOCK_TOKENS, leader.cache.keys
        if follower.cache.keys[first : first + 1] != theirs[first : first + 1] or self.forks.prefix(follower):
            return 0
        ours = self.reusable_keys(follower)
        count = min(len(ours), len(theirs), self.prefill_end(leader) // BLOCK_TOKENS)
        count = next((index for index in range(count) if ours[index] != theirs[index]), count)
        return count * BLOCK_TOKENS if count > first else 0

    def spare_blocks(self, sequence: Sequence, prefix: Prefix) -> int:
        """Returns how many blocks would be left after `allocate`, which is negative if the sequence does not fit."""
        own = self._config.state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if prefix.live or (self.forks.prefix(sequence) and self.forks.is_last(sequence)):
            own -= len(prefix.private)
        return self.cache.available - own - self.cache.count_evictable(prefix.shared)

    def allocate(self, sequence: Sequence, prefix: Prefix, plan: Plan) -> None:
        """Gives a sequence that has just got its slot the blocks for its state and for all its present tokens."""
        cache, num_state_blocks = self.cache, self._config.state_blocks
        sequence.cache.last_node, sequence.cache.num_shared_blocks = prefix.last_node, len(prefix.shared)
        cache.hold(prefix.shared)
        count = num_state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if self.forks.prefix(sequence):
            takes_over = self.forks.is_last(sequence)
        else:
            self.snapshots.choose_positions(sequence, prefix.length, self.reusable_keys(sequence))
            takes_over = prefix.live or self.snapshots.pin_or_take(sequence, prefix, count)
            self.on_reusable(prefix.last_node)
        if takes_over:
            own = prefix.private + cache.allocate(count - len(prefix.private))
        else:
            own = cache.allocate(count)
            plan.copies += zip(prefix.private, own)
        sequence.state_blocks, sequence.block_table = own[:num_state_blocks], prefix.shared + own[num_state_blocks:]
        plan.state_edits += [(sequence.slot, index, block) for index, block in enumerate(sequence.state_blocks)]
        self._kv_edits.update({(sequence.slot, index): block for index, block in enumerate(sequence.block_table)})
        self.forks.on_admitted(sequence, prefix.length)

    def append_block(self, sequence: Sequence) -> bool:
        """Returns False if the pool has no block left."""
        if not self.cache.available:
            return False
        (block,) = self.cache.allocate(1)
        self._kv_edits[sequence.slot, len(sequence.block_table)] = block
        sequence.block_table.append(block)
        return True

    def free(self, sequence: Sequence, was_prefilling: bool) -> None:
        """Releases a sequence's blocks, and leaves in the prefix cache whatever a later prompt could start from."""
        if self._config.state_blocks:
            self.snapshots.on_freed(sequence, was_prefilling)
        elif not self._config.deterministic and sequence.status is not Status.FINISHED_ERROR:
            self._cache_full_blocks(sequence, min(sequence.num_computed_tokens, len(sequence.tokens) - 1))
        if sequence.cache.last_node:
            self.on_reusable(sequence.cache.last_node)
        self.cache.release(sequence.block_table + sequence.state_blocks)
        self.forks.on_freed(sequence)
        sequence.block_table, sequence.state_blocks, sequence.cache.last_node = [], [], None

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Returns the position at which the next prefill chunk must end.

        A recurrent state can be copied only between steps, so a chunk stops early at a fork point or a snapshot.
        """
        point = self.forks.point(sequence)
        return self.snapshots.chunk_end(sequence, point if sequence.num_computed_tokens < point < end else end)

    def finish_plan(self, plan: Plan) -> None:
        """Adds the table edits and saves. Steps run in order, so the next plan can already reuse this plan's chunks."""
        plan.kv_edits = [(slot, index, block) for (slot, index), block in self._kv_edits.items()]
        self._kv_edits.clear()
        snapshots = self.snapshots.allocate(plan)
        for row in plan.prefill:
            sequence = row.sequence
            self._cache_full_blocks(sequence, sequence.num_computed_tokens)
            if sequence in snapshots:
                assert sequence.cache.last_node
                blocks, shared = snapshots[sequence]
                plan.saves += zip(sequence.state_blocks, blocks)
                self.cache.save(sequence.cache.last_node, blocks, shared)
            if sequence.cache.last_node and (sequence in snapshots or row.samples):
                self.on_reusable(sequence.cache.last_node)
            if sequence.num_computed_tokens == self.forks.point(sequence):
                self.forks.take_copy(sequence, plan)

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """Returns the keys of the blocks that may come from the cache. The last token is needed for its logits."""
        scores_prompt = not sequence.reads_cache and len(sequence.tokens) == sequence.prompt_length
        if scores_prompt or not self._config.prefix_caching:
            return []
        count = (self.prefill_end(sequence) - 1) // BLOCK_TOKENS
        return sequence.block_keys(count)[:count]

    def _cache_full_blocks(self, sequence: Sequence, length: int) -> None:
        """Adds a sequence's full blocks to the prefix cache.

        A block whose tokens are already cached is replaced by the cached block, starting with the next plan.
        """
        node = sequence.cache.last_node
        if not self._config.prefix_caching or node is None or node.dropped:
            return
        keys = sequence.block_keys(length // BLOCK_TOKENS)
        for index in range(node.depth, length // BLOCK_TOKENS):
            node = self.cache.extend(node, keys[index], sequence.block_table[index])
            if node.block != sequence.block_table[index]:
                sequence.block_table[index] = self._kv_edits[sequence.slot, index] = node.block
                sequence.cache.num_shared_blocks = index + 1
        sequence.cache.last_node = node


@dataclass(eq=False)
class Fork:
    length: int
    # These choices have yet to start from the copy of the prompt's state. Until `prefix` is set, only the first is
    # queued or running.
    choices: list[Sequence]
    reserved: list[int] = field(default_factory=list)  # These blocks receive the copy and become `Prefix.private`.
    prefix: Prefix | None = None


class Forks:
    """With n > 1, the first choice computes the prompt, and the others start from a copy taken just before its end."""

    def __init__(self, config: SchedulerConfig, cache: PrefixCache, waiting: WaitingQueue) -> None:
        self._config, self._cache, self._waiting = config, cache, waiting
        self._forks: dict[Sequence, Fork] = {}
        self.with_blocks: dict[Fork, None] = {}  # This is an ordered set, oldest first.

    def add(self, choices: list[Sequence]) -> None:
        length = choices[0].prompt_length - 1  # Each choice computes the last token itself, to get its logits.
        fork = Fork(round_down_to_block(length) if self._config.deterministic else length, list(choices))
        self._forks.update(dict.fromkeys(choices, fork))

    def prefix(self, sequence: Sequence) -> Prefix | None:
        fork = self._forks.get(sequence)
        return fork.prefix if fork else None

    def is_last(self, sequence: Sequence) -> bool:
        return len(self._forks[sequence].choices) == 1

    def point(self, sequence: Sequence) -> int:
        """Returns the position at which other choices will fork from this sequence, or 0 if none will."""
        fork = self._forks.get(sequence)
        return fork.length if fork and not fork.prefix else 0

    def blocks_to_reserve(self, sequence: Sequence, start: int) -> int:
        """Returns the size of the copy, which is the state and any partial KV block, for a prefill from `start`."""
        point = self.point(sequence)
        if point <= start:
            return 0
        return self._config.state_blocks + blocks_for(point % BLOCK_TOKENS)

    def on_admitted(self, sequence: Sequence, start: int) -> None:
        """Updates a fork when one of its choices is admitted.

        The first choice reserves blocks for the copy. Later choices have read it, and the last has taken it over.
        """
        fork = self._forks.get(sequence)
        if fork is None:
            return
        size = self.blocks_to_reserve(sequence, 0)
        if fork.prefix:
            if self.is_last(sequence):
                fork.reserved = []
            self.remove(sequence)
        elif fork.length > start and size <= self._cache.available:
            fork.reserved = self._cache.allocate(size)
            self.with_blocks[fork] = None
        else:
            self._dissolve(fork)

    def take_copy(self, sequence: Sequence, plan: Plan) -> None:
        """Saves the copy after the chunk that ends at the fork point, and queues the other choices."""
        fork = self._forks.pop(sequence)
        fork.choices.remove(sequence)
        full = fork.length // BLOCK_TOKENS
        plan.saves += zip(sequence.state_blocks + sequence.block_table[full : full + 1], fork.reserved)
        last_node = sequence.cache.last_node or self._cache.root
        fork.prefix = Prefix(fork.length, sequence.block_table[:full], last_node, fork.reserved)
        self._cache.hold(fork.prefix.shared)
        for choice in fork.choices:
            self._waiting.push(choice)

    def on_freed(self, sequence: Sequence) -> None:
        if fork := self._forks.get(sequence):
            self._release(fork)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of its fork. If it was to compute the prompt, the next choice does so instead."""
        fork = self._forks.pop(sequence, None)
        if fork is None:
            return
        was_first = not fork.prefix and sequence is fork.choices[0]
        fork.choices.remove(sequence)
        if was_first:
            self._waiting.push(fork.choices[0])
        if len(fork.choices) == (0 if fork.prefix else 1):
            self._dissolve(fork)

    def dissolve_newest(self) -> bool:
        """Frees one fork's blocks as a last resort. Returns False if no fork has any."""
        if not self.with_blocks:
            return False
        self._dissolve(next(reversed(self.with_blocks)))
        return True

    def _dissolve(self, fork: Fork) -> None:
        """Gives up the copy, so that the choices continue as separate requests would."""
        for index, choice in enumerate(fork.choices):
            del self._forks[choice]
            if index and not fork.prefix:
                self._waiting.push(choice)
        self._release(fork)

    def _release(self, fork: Fork) -> None:
        self._cache.release((fork.prefix.shared if fork.prefix else []) + fork.reserved)
        fork.reserved = []
        self.with_blocks.pop(fork, None)
