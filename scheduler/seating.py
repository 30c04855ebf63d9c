"""The running sequences' seats and blocks: what they take from the cache, and what they leave in it."""

from collections import Counter

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import blocks_for, on_grid
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache, SavedState
from pagemill.scheduler.sequence import Sequence


class Seating:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, forks: Forks) -> None:
        self._config = config
        self._cache = cache
        self._forks = forks
        self.free_seats = list(range(config.seats - 1, -1, -1))
        # Sets, in the order of joining.
        self.prompting: dict[Sequence, None] = {}
        self.generating: dict[Sequence, None] = {}
        # How many seats each has.
        self.by_call: Counter[int] = Counter()
        self.by_priority: Counter[int] = Counter()
        self._kv_edits: dict[tuple[int, int], int] = {}  # for the next plan that runs
        self._sources: dict[SavedState, bool] = {}  # that this plan copies, and whether each is worth keeping

    def __len__(self) -> int:
        return len(self.prompting) + len(self.generating)

    def running(self) -> list[Sequence]:
        return [*self.generating, *self.prompting]

    def prompt_end(self, sequence: Sequence) -> int:
        """A deterministic run computes each token again by the kind of row that computed it first."""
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
        while self._config.state_blocks and path and not path[-1].state:
            path.pop()
        tip = path[-1] if path else self._cache.root
        return Prefix(len(path) * BLOCK_TOKENS, [n.block for n in path], tip, tip.state.blocks if tip.state else [])

    def demand(self, sequence: Sequence, prefix: Prefix) -> int:
        """By how much `seat` would lower the cache's `available`."""
        own = self._config.state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if self._forks.prefix(sequence) and self._forks.is_last(sequence):
            own -= len(prefix.private)
        return own + self._cache.count_idle(prefix.shared)

    def source_cost(self, prefix: Prefix) -> int:
        """The blocks that stop being available when this plan keeps the prefix's saved state to copy from."""
        saved = prefix.tip.state
        return len(saved.blocks) if saved and saved.blocks is prefix.private and saved not in self._sources else 0

    def seat(self, sequence: Sequence, prefix: Prefix, plan: Plan) -> None:
        """Give it a seat, and blocks for all the tokens that it has."""
        cache, state_blocks = self._cache, self._config.state_blocks
        sequence.unshelve()
        sequence.computed, sequence.prompt_end = prefix.length, self.prompt_end(sequence)
        sequence.tip, sequence.inherited = prefix.tip, len(prefix.shared)
        cache.hold(prefix.shared)
        count = state_blocks + blocks_for(len(sequence.tokens)) - len(prefix.shared)
        if self._forks.prefix(sequence):
            takes_over = self._forks.is_last(sequence)
        else:
            self._choose_saves(sequence)
            takes_over = self._claim_state(sequence, prefix, count)
        if takes_over:
            own = prefix.private + cache.allocate(count - len(prefix.private))
        else:
            own = cache.allocate(count)
            plan.copies += zip(prefix.private, own)
        sequence.state, sequence.blocks = own[:state_blocks], prefix.shared + own[state_blocks:]
        seat = sequence.seat = self.free_seats.pop()
        plan.seated.append(sequence)
        plan.state_edits += [(seat, index, block) for index, block in enumerate(sequence.state)]
        self._kv_edits.update({(seat, index): block for index, block in enumerate(sequence.blocks)})
        self.prompting[sequence] = None
        self._count(sequence, 1)
        self._forks.seated(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Add a block, if there is one."""
        if not self._cache.available:
            return False
        (block,) = self._cache.allocate(1)
        self._kv_edits[sequence.seat, len(sequence.blocks)] = block
        sequence.blocks.append(block)
        return True

    def unseat(self, sequence: Sequence) -> None:
        """Free its seat and blocks, and leave in the cache whatever a later prompt could start from."""
        config, cache, tip = self._config, self._cache, sequence.tip
        if config.state_blocks:
            self._touch_hinted(sequence)
            # Between two prefill rows, on a block's edge, its own state is as good as a saved one.
            if sequence in self.prompting and tip and 0 < tip.depth * BLOCK_TOKENS == sequence.computed:
                cache.save(tip, sequence.state)
                sequence.state = []
        elif not config.deterministic and sequence.finish != "error":
            self._publish(sequence, min(sequence.computed, len(sequence.tokens) - 1))
        cache.release(sequence.blocks + sequence.state)
        self._forks.unseated(sequence)
        self.prompting.pop(sequence, None)
        self.generating.pop(sequence, None)
        self._count(sequence, -1)
        sequence.awaits_mask = False  # if it is seated again, its last token is computed again
        self.free_seats.append(sequence.seat)
        sequence.seat, sequence.blocks, sequence.state, sequence.tip, sequence.saves = -1, [], [], None, {}

    def can_save(self, uses: int, crowded: bool) -> bool:
        """With a queue, a state that nobody is known to want may not push out the last one that somebody did."""
        states = 2 if crowded and not uses else 1
        pinned = len(self._sources) * self._config.state_blocks
        return self._cache.available + pinned >= states * self._config.state_blocks

    def finish_plan(self, plan: Plan, crowded: bool) -> None:
        """Add the edits and saves. Steps run in order, so the next plan can already use what the prefill rows make."""
        cache = self._cache
        plan.kv_edits = [(seat, index, block) for (seat, index), block in self._kv_edits.items()]
        self._kv_edits.clear()
        for source, keep in self._sources.items():
            cache.touch(source, keep)
        self._sources.clear()
        # All destinations are taken before any is indexed, so that one save cannot evict another.
        saves = {}
        for row in plan.prefill:
            uses = row.sequence.saves.pop(row.sequence.computed, None)
            if uses is not None and self.can_save(uses, crowded):
                saves[row.sequence] = cache.allocate(self._config.state_blocks), uses
        for row in plan.prefill:
            sequence = row.sequence
            self._publish(sequence, sequence.computed)
            if sequence in saves:
                assert sequence.tip
                plan.saves += zip(sequence.state, saves[sequence][0])
                cache.save(sequence.tip, *saves[sequence])
            if sequence.computed == self._forks.point(sequence):
                self._forks.take_copy(sequence, plan)
            if sequence.computed == sequence.prompt_end:
                self.generating[sequence] = self.prompting.pop(sequence)

    def _count(self, sequence: Sequence, change: int) -> None:
        for seats, key in ((self.by_call, sequence.group), (self.by_priority, sequence.priority)):
            seats[key] += change
            if not seats[key]:
                del seats[key]

    def _hinted(self, sequence: Sequence) -> set[int]:
        return {on_grid(min(hint, sequence.prompt_length - 1)) for hint in sequence.hints}

    def _choose_saves(self, sequence: Sequence) -> None:
        """At its hints, and where it parts from a prompt that was seen before."""
        if not (self._config.state_blocks and self._config.prefix_caching):
            return
        saves = dict.fromkeys(self._hinted(sequence), 0)
        seen = len(self._cache.match(self.reusable_keys(sequence))) * BLOCK_TOKENS
        # One block past a saved state is where an earlier turn ended, and too little to be worth another.
        if not sequence.preempted and not 0 < sequence.computed == seen - BLOCK_TOKENS:
            saves[seen] = 1
        sequence.saves = {position: uses for position, uses in saves.items() if position > sequence.computed}
        self._touch_hinted(sequence)

    def _claim_state(self, sequence: Sequence, prefix: Prefix, count: int) -> bool:
        """Keep the prefix's saved state for this plan to copy, or take it over (True) if there is no room for two."""
        saved = prefix.tip.state
        if saved is None:
            return False
        if self._cache.available < count + self.source_cost(prefix):
            self._cache.take(saved)
            return True
        # A conversation has moved on from a state that it neither hints at nor shares, once it saves a later one.
        superseded = not saved.uses and sequence.saves and prefix.length not in self._hinted(sequence)
        self._sources[saved] = not superseded
        self._cache.pin(saved)
        saved.uses += 1
        return False

    def _touch_hinted(self, sequence: Sequence) -> None:
        """The latest state comes last, so a tight pool keeps the one that saves the most."""
        hinted, states, node = self._hinted(sequence), [], sequence.tip
        while hinted and node:
            if node.state and node.depth * BLOCK_TOKENS in hinted and node.state not in self._sources:
                states.append(node.state)
            node = node.parent
        for state in reversed(states):
            self._cache.touch(state)

    def _publish(self, sequence: Sequence, length: int) -> None:
        """Index its full blocks. One that the cache has already is swapped for that one, from the next plan on."""
        tip = sequence.tip
        if not self._config.prefix_caching or tip is None or tip.dropped:
            return
        keys = sequence.block_keys(length // BLOCK_TOKENS)
        for index in range(tip.depth, length // BLOCK_TOKENS):
            tip = self._cache.extend(tip, keys[index], sequence.blocks[index])
            if tip.block != sequence.blocks[index]:
                sequence.blocks[index] = self._kv_edits[sequence.seat, index] = tip.block
                sequence.inherited = index + 1
        sequence.tip = tip
