"""The choices of one prompt: the first computes it, and the others start from a copy taken just before its end."""

from dataclasses import dataclass, field

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import on_grid
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting


@dataclass(eq=False)
class Fork:
    length: int
    choices: list[Sequence]  # that have yet to use it. Until `prefix` is set, only the first is queued or running.
    reserved: list[int] = field(default_factory=list)  # for `Prefix.private`
    prefix: Prefix | None = None


class Forks:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, waiting: Waiting) -> None:
        self._config = config
        self._cache = cache
        self._waiting = waiting
        self._forks: dict[Sequence, Fork] = {}
        self.holding: dict[Fork, None] = {}  # those that have blocks, oldest first

    def add(self, choices: list[Sequence]) -> None:
        length = choices[0].prompt_length - 1  # each choice computes the last token, to have logits to sample from
        fork = Fork(on_grid(length) if self._config.deterministic else length, list(choices))
        self._forks.update(dict.fromkeys(choices, fork))

    def prefix(self, sequence: Sequence) -> Prefix | None:
        fork = self._forks.get(sequence)
        return fork.prefix if fork else None

    def is_last(self, sequence: Sequence) -> bool:
        return len(self._forks[sequence].choices) == 1

    def point(self, sequence: Sequence) -> int:
        """Where other choices wait to fork from this sequence; 0 if none do."""
        fork = self._forks.get(sequence)
        return fork.length if fork and not fork.prefix else 0

    def size(self, sequence: Sequence, start: int) -> int:
        """The blocks to reserve when this sequence takes a seat with `start` tokens computed."""
        point = self.point(sequence)
        return self._config.state_blocks + (point % BLOCK_TOKENS > 0) if point > start else 0

    def seated(self, sequence: Sequence, start: int) -> None:
        """The first choice reserves room for the copy. Another has used it, and the last has taken its blocks over."""
        fork = self._forks.get(sequence)
        if fork is None:
            return
        if fork.prefix:
            if self.is_last(sequence):
                fork.reserved = []
            self.leave(sequence)
        elif fork.length > start and (size := self.size(sequence, 0)) <= self._cache.available:
            fork.reserved = self._cache.allocate(size)
            self.holding[fork] = None
        else:
            self.dissolve(fork)

    def take_copy(self, sequence: Sequence, plan: Plan) -> None:
        """After the row that ends at the sequence's `point`."""
        fork = self._forks.pop(sequence)
        fork.choices.remove(sequence)
        full = fork.length // BLOCK_TOKENS
        plan.saves += zip(sequence.state + sequence.blocks[full : full + 1], fork.reserved)
        fork.prefix = Prefix(fork.length, sequence.blocks[:full], sequence.tip or self._cache.root, fork.reserved)
        self._cache.hold(fork.prefix.shared)
        for choice in fork.choices:
            self._waiting.push(choice)

    def unseated(self, sequence: Sequence) -> None:
        if fork := self._forks.get(sequence):
            self._free(fork)

    def leave(self, sequence: Sequence) -> None:
        """The sequence needs its fork no more. If it was to compute the prompt, the next choice will."""
        fork = self._forks.pop(sequence, None)
        if fork is None:
            return
        led = not fork.prefix and sequence is fork.choices[0]
        fork.choices.remove(sequence)
        if led:
            self._waiting.push(fork.choices[0])
        if len(fork.choices) == (0 if fork.prefix else 1):
            self.dissolve(fork)

    def dissolve(self, fork: Fork) -> None:
        """Give up the copy. The choices go on as separate requests would."""
        for index, choice in enumerate(fork.choices):
            del self._forks[choice]
            if index and not fork.prefix:
                self._waiting.push(choice)
        self._free(fork)

    def give_up_one(self) -> bool:
        """Free some blocks, as a last resort. False if no fork has any."""
        if not self.holding:
            return False
        self.dissolve(next(reversed(self.holding)))
        return True

    def _free(self, fork: Fork) -> None:
        self._cache.release((fork.prefix.shared if fork.prefix else []) + fork.reserved)
        fork.reserved = []
        self.holding.pop(fork, None)
