"""The running sequences' seats and block tables: what they take from the cache, and what they leave in it."""

from collections import Counter

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import blocks_for
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.snapshots import Snapshots


class Seating:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, forks: Forks, snapshots: Snapshots) -> None:
        self._config = config
        self._cache = cache
        self._forks = forks
        self._snapshots = snapshots
        self.free_slots = list(range(config.slots - 1, -1, -1))
        # Sets, in the order of joining.
        self.prefilling: dict[Sequence, None] = {}
        self.decoding: dict[Sequence, None] = {}
        # How many seats each has.
        self.by_group: Counter[int] = Counter()
        self.by_priority: Counter[int] = Counter()
        self._kv_edits: dict[tuple[int, int], int] = {}  # for the next plan that runs

    def __len__(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def running(self) -> list[Sequence]:
        return [*self.decoding, *self.prefilling]

    def prompt_end(self, sequence: Sequence) -> int:
        """Where its prefill ends. Deterministic mode recomputes a token by the kind of row that computed it first."""
        return sequence.prompt_length if self._config.deterministic else len(sequence.tokens)

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of the blocks that it may take from others. Its last token must be computed, for the logits."""
        scoring = not sequence.reads_cache and len(sequence.tokens) == sequence.prompt_length
        if scoring or not self._config.prefix_caching:
            return []
        count = (self.prompt_end(sequence) - 1) // BLOCK_TOKENS
        return sequence.block_keys(count)[:count]

    def find(self, sequence: Sequence) -> Prefix:
        """The longest prefix that a waiting sequence could start from now."""
        if prefix := self._forks.prefix(sequence):
            return prefix
        path = self._cache.match(self.reusable_keys(sequence))
        while self._config.state_blocks and path and not path[-1].snapshot:
            path.pop()
        tip = path[-1] if path else self._cache.root
        state = tip.snapshot.blocks if tip.snapshot else []
        return Prefix(len(path) * BLOCK_TOKENS, [node.block for node in path], tip, state)

    def branch(self, follower: Sequence, leader: Sequence, beyond: int) -> int:
        """The block boundary up to which `follower` could reuse `leader`'s prompt; 0 unless that is past `beyond`."""
        first, theirs = beyond // BLOCK_TOKENS, leader.keys
        if follower.keys[first : first + 1] != theirs[first : first + 1] or self._forks.prefix(follower):
            return 0
        ours = self.reusable_keys(follower)
        count = min(len(ours), len(theirs), leader.prompt_end // BLOCK_TOKENS)
        count = next((index for index in range(count) if ours[index] != theirs[index]), count)
        return count * BLOCK_TOKENS if count > first else 0

    def spare(self, sequence: Sequence, prefix: Prefix) -> int:
        """The blocks that would be left with this sequence seated."""
        own = self._config.state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if self._forks.prefix(sequence) and self._forks.is_last(sequence):
            own -= len(prefix.private)
        return self._cache.available - own - self._cache.count_idle(prefix.shared)

    def slot(self, sequence: Sequence, prefix: Prefix, plan: Plan) -> None:
        """Give it a seat, and blocks for all the tokens that it has."""
        cache, state_blocks = self._cache, self._config.state_blocks
        sequence.unshelve()
        sequence.prompt_end = self.prompt_end(sequence)
        sequence.tip, sequence.inherited = prefix.tip, len(prefix.shared)
        cache.hold(prefix.shared)
        count = state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if self._forks.prefix(sequence):
            takes_over = self._forks.is_last(sequence)
        else:
            self._snapshots.choose(sequence, prefix.length, self.reusable_keys(sequence))
            takes_over = self._snapshots.claim(sequence, prefix, count)
        if takes_over:
            own = prefix.private + cache.allocate(count - len(prefix.private))
        else:
            own = cache.allocate(count)
            plan.copies += zip(prefix.private, own)
        sequence.state, sequence.blocks = own[:state_blocks], prefix.shared + own[state_blocks:]
        slot = sequence.slot = self.free_slots.pop()
        plan.admitted.append(sequence)
        plan.state_edits += [(slot, index, block) for index, block in enumerate(sequence.state)]
        self._kv_edits.update({(slot, index): block for index, block in enumerate(sequence.blocks)})
        self.prefilling[sequence] = None
        self._count(sequence, 1)
        self._forks.seated(sequence, prefix.length)

    def grow(self, sequence: Sequence) -> bool:
        """Add a block, if there is one."""
        if not self._cache.available:
            return False
        (block,) = self._cache.allocate(1)
        self._kv_edits[sequence.slot, len(sequence.blocks)] = block
        sequence.blocks.append(block)
        return True

    def unseat(self, sequence: Sequence) -> None:
        """Free its seat and blocks, and leave in the cache whatever a later prompt could start from."""
        config, cache = self._config, self._cache
        if config.state_blocks:
            if self._snapshots.leave(sequence, prefilling=sequence in self.prefilling):
                sequence.state = []
        elif not config.deterministic and sequence.finish != "error":
            self._publish(sequence, min(sequence.computed, len(sequence.tokens) - 1))
        cache.release(sequence.blocks + sequence.state)
        self._forks.unseated(sequence)
        self.prefilling.pop(sequence, None)
        self.decoding.pop(sequence, None)
        self._count(sequence, -1)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks, sequence.state, sequence.tip = -1, [], [], None

    def cut(self, sequence: Sequence, end: int) -> int:
        """Where a prefill row ends. A state can be copied only between rows, so a fork or a snapshot cuts it short."""
        point = self._forks.point(sequence)
        return self._snapshots.cut(sequence, point if sequence.computed < point < end else end)

    def finish_plan(self, plan: Plan) -> None:
        """Add the edits and saves. Steps run in order, so the next plan can already use what the prefill rows make."""
        plan.kv_edits = [(slot, index, block) for (slot, index), block in self._kv_edits.items()]
        self._kv_edits.clear()
        snapshots = self._snapshots.allocate(plan)
        for row in plan.prefill:
            sequence = row.sequence
            self._publish(sequence, sequence.computed)
            if sequence in snapshots:
                assert sequence.tip
                blocks, wanted = snapshots[sequence]
                plan.saves += zip(sequence.state, blocks)
                self._cache.save(sequence.tip, blocks, wanted)
            if sequence.computed == self._forks.point(sequence):
                self._forks.take_copy(sequence, plan)
            if sequence.computed == sequence.prompt_end:
                self.decoding[sequence] = self.prefilling.pop(sequence)

    def _count(self, sequence: Sequence, change: int) -> None:
        for slots, key in ((self.by_group, sequence.group), (self.by_priority, sequence.priority)):
            slots[key] += change
            if not slots[key]:
                del slots[key]

    def _publish(self, sequence: Sequence, length: int) -> None:
        """Index its full blocks. One that the cache has already is swapped for that one, from the next plan on."""
        tip = sequence.tip
        if not self._config.prefix_caching or tip is None or tip.dropped:
            return
        keys = sequence.block_keys(length // BLOCK_TOKENS)
        for index in range(tip.depth, length // BLOCK_TOKENS):
            tip = self._cache.extend(tip, keys[index], sequence.blocks[index])
            if tip.block != sequence.blocks[index]:
                sequence.blocks[index] = self._kv_edits[sequence.slot, index] = tip.block
                sequence.inherited = index + 1
        sequence.tip = tip
