"""Plans each step, and takes in what it sampled."""

from typing import Protocol

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.admission import Admission
from pagemill.scheduler.cost import CostModel, Load, load_of
from pagemill.scheduler.drafts import Drafts
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, Row, SchedulerConfig
from pagemill.scheduler.prefix_cache import PrefixCache, block_key
from pagemill.scheduler.prompts import Prompts
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Finish, Sequence
from pagemill.scheduler.sharing import Sharing
from pagemill.scheduler.tokens import SharedPrompt
from pagemill.scheduler.waiting import Waiting

STALL_STEPS = 16  # a sequence waits this long for another to end and free a block, to spare a preemption


class Stats(Protocol):
    running: int
    waiting: int
    kv_blocks: int
    state_blocks: int
    cached_blocks: int
    longest_step_seconds: float
    computed_tokens: int
    recomputed_tokens: int
    preemptions: int
    prefix_queries: int
    prefix_hits: int
    drafts: int
    draft_tokens: int
    accepted_tokens: int


class Scheduler:
    """Every plan that is not empty is run and committed, in order. The next may be made before that commit."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cost = CostModel()
        self._cache = PrefixCache(config.blocks)
        self._waiting = Waiting()
        self._forks = Forks(config, self._cache, self._waiting)
        self._seating = Seating(config, self._cache, self._forks)
        self._admission = Admission(config, self._cache, self._waiting, self._forks, self._seating)
        self._prompts = Prompts(config, self.cost, self._waiting, self._forks, self._seating, self._admission)
        self._sharing = Sharing(self._waiting, self._seating, self._admission)
        self._drafts = Drafts(config, self.cost)
        self._live = self._planned_steps = self._committed_steps = 0
        self._longest = 0  # prompt or preempted sequence, since the scheduler was last idle
        self._computed = self._recomputed = self._preemptions = 0
        self._draft_rows = self._draft_tokens = self._accepted = 0

    @property
    def busy(self) -> bool:
        """Some sequence has yet to finish."""
        return self._live > 0

    def add(self, sequences: list[Sequence]) -> None:
        """The choices of one prompt. Each fits `max_length`, and only the first may refuse to read the cache."""
        self._longest = max(self._longest if self._live else 0, sequences[0].prompt_length)
        self._live += len(sequences)
        self._waiting.arrive(sequences)
        if len(sequences) > 1:
            self._forks.add(sequences)
            shared = SharedPrompt(sequences[0].tokens[:])
            for sequence in sequences:
                sequence.shared = shared
                sequence.shelve()
        self._prompts.pause = self._sharing.pause = 0

    def abort(self, sequence: Sequence) -> None:
        if not sequence.finish:
            self._finish(sequence, "abort")

    def plan(self) -> Plan:
        seating = self._seating
        roomy = self._grow()
        full = len(seating.free_seats) <= 1 or self._prompts.refused or not roomy
        if full and self._waiting and seating and (victim := self._sharing.settle()):
            self._preempt(victim)
            self._prompts.pause = 0
        plan = Plan(self._decode_rows())
        self._add_drafts(plan)
        self._prompts.fill(plan, self._committed_steps, admits=roomy)
        idle = not plan and self._planned_steps == self._committed_steps
        idle = idle and not any(sequence.awaits_mask for sequence in seating.generating)
        while not plan and idle and self._live and (not roomy or self._forks.give_up_one()):
            roomy = True
            self._prompts.fill(plan, self._committed_steps, admits=True)
        if plan:
            seating.finish_plan(plan, crowded=bool(self._waiting))
            self._planned_steps += 1
            self._computed += len(plan.decode)
            for row in plan.prefill:
                self._computed += row.count
                self._recomputed += max(0, min(row.count, row.sequence.reached - row.start))
        return plan

    def commit(self, plan: Plan, sampled: list[list[int]], seconds: float) -> list[tuple[Sequence, list[int]]]:
        """Returns each sequence that got tokens or finished, with its new tokens.

        `sampled` has a list for each row, decode rows first: nothing, or a token and one for each accepted draft.
        A negative token stands for logits that were not finite.
        """
        self._committed_steps += 1
        self._waiting.clock += seconds
        self.cost.observe(load_of(plan), seconds)
        changed = []
        for row, tokens in zip(plan.decode + plan.prefill, sampled, strict=True):
            sequence = row.sequence
            if row.count == 1 and len(tokens) == 1 and not sequence.finish:
                token = tokens[0]  # the usual case, kept short
                if token >= 0 and token not in sequence.stop_tokens and row.start + 1 < sequence.last:
                    sequence.tokens.append(token)
                    changed.append((sequence, tokens))
                    continue
            if (kept := self._commit_row(row, tokens)) is not None:
                changed.append((sequence, kept))
        if self.config.drafts != "off":
            self._score_drafts(plan, sampled)
        return changed

    def commit_late(self, sequence: Sequence, tokens: list[int]) -> bool:
        """The token that an earlier row went without. False if it is dropped, since the sequence has lost its seat."""
        if not sequence.awaits_mask:
            return False
        sequence.awaits_mask = False
        self._commit_row(Row(sequence, sequence.seat, len(sequence.tokens) - 1, 1, samples=True), tokens)
        return True

    def report(self, stats: Stats) -> None:
        config, cache, running = self.config, self._cache, len(self._seating)
        stats.running, stats.waiting = running, self._live - running
        stats.state_blocks = config.state_blocks * (running + len(self._forks.holding))
        stats.cached_blocks = cache.idle_blocks
        stats.kv_blocks = config.blocks - 1 - cache.available - stats.state_blocks
        chunk = min(config.max_step_tokens, config.max_length)
        decode = Load(decode_rows=running, context=(config.blocks - cache.available) * BLOCK_TOKENS)
        stats.longest_step_seconds = self.cost.seconds(decode) + self.cost.chunk_seconds(self._longest, chunk)
        stats.computed_tokens, stats.recomputed_tokens = self._computed, self._recomputed
        stats.preemptions = self._preemptions
        stats.prefix_queries, stats.prefix_hits = self._admission.queried_tokens, self._admission.hit_tokens
        stats.drafts, stats.draft_tokens, stats.accepted_tokens = self._draft_rows, self._draft_tokens, self._accepted

    def _grow(self) -> bool:
        """Find a block for each sequence that has filled its last. False if the pool ran out."""
        seating, roomy, relief = self._seating, True, False
        for sequence in [s for s in seating.generating if len(s.blocks) * BLOCK_TOKENS <= s.computed < s.last]:
            while sequence.seat >= 0 and not seating.grow(sequence):
                roomy = False
                relief = relief or any(map(_ends_soon, seating.generating))
                if relief:
                    break
                if len(seating) > 1 or not self._forks.give_up_one():
                    victim = max(seating.running(), key=lambda s: (s.priority, -s.computed))
                    if len(victim.tokens) > victim.prompt_length:
                        self._admission.lengths.observe(victim)  # replies run longer than was thought
                    self._preempt(victim)
        return roomy

    def _preempt(self, sequence: Sequence) -> None:
        self._seating.unseat(sequence)
        sequence.shelve()
        sequence.reached = max(sequence.reached, min(sequence.computed, len(sequence.tokens)))
        sequence.resumes_after, sequence.work, sequence.passed = self._planned_steps, 0, 0
        self._waiting.push(sequence)
        self._longest = max(self._longest, len(sequence.tokens))
        self._preemptions += 1

    def _decode_rows(self) -> list[Row]:
        rows = []
        for sequence in self._seating.generating:
            start, known = sequence.computed, len(sequence.tokens)
            if start < sequence.last and start < len(sequence.blocks) * BLOCK_TOKENS and not sequence.awaits_mask:
                samples = start + 1 >= known
                rows.append(Row(sequence, sequence.seat, start, 1, samples, start < known))
                sequence.computed = start + 1
                if not samples:
                    self._recomputed += 1
        return rows

    def _add_drafts(self, plan: Plan) -> None:
        """Drafts leave room for a prompt chunk, and never cause a preemption."""
        room = self.config.max_step_tokens - len(plan.decode)
        if self._seating.prompting or (self._waiting and self._seating.free_seats):
            room -= max(BLOCK_TOKENS, room // 2)
        for row in self._drafts.propose(plan, room):
            sequence = row.sequence
            fitting = len(sequence.blocks) * BLOCK_TOKENS - row.start
            if row.count > fitting and not self._seating.grow(sequence):
                row.count, row.guesses = fitting, row.guesses[: fitting - 1]
            sequence.computed = row.start + row.count

    def _score_drafts(self, plan: Plan, sampled: list[list[int]]) -> None:
        for row, tokens in zip(plan.decode, sampled):
            if row.count > 1:
                accepted = max(len(tokens) - 1, 0)
                row.sequence.computed -= row.count - 1 - accepted
                self._drafts.observe(row, accepted)
                self._draft_rows += 1
                self._draft_tokens += row.count - 1
                self._accepted += accepted

    def _commit_row(self, row: Row, tokens: list[int]) -> list[int] | None:
        """The tokens that the sequence keeps, or None if the row changes nothing for its caller."""
        sequence = row.sequence
        if sequence.finish:
            if sequence.finish == "abort" and tokens and min(tokens) < 0:
                self._purge(sequence)
            return None
        if not tokens:
            if sequence.max_tokens or row.start + row.count < sequence.prompt_length:
                return None
            self._finish(sequence, "length")
        for index, token in enumerate(tokens):
            if token < 0:
                self._finish(sequence, "error")
                self._purge(sequence)
                return tokens[:index]
            sequence.tokens.append(token)
            if token in sequence.stop_tokens or len(sequence.tokens) > sequence.last:
                self._finish(sequence, "stop" if token in sequence.stop_tokens else "length")
                self._admission.lengths.observe(sequence)
                return tokens[: index + 1]
        return tokens

    def _finish(self, sequence: Sequence, reason: Finish) -> None:
        sequence.finish = reason
        if sequence.seat >= 0:
            self._seating.unseat(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        self._forks.leave(sequence)
        sequence.awaits = None
        self._live -= 1
        self._prompts.pause = self._sharing.pause = 0

    def _purge(self, sequence: Sequence) -> None:
        """Nobody knows at which token the fault began, so all that shares the sequence's first block goes."""
        self._cache.purge(block_key(sequence.tokens, 0, sequence.salt))


def _ends_soon(sequence: Sequence) -> bool:
    return sequence.last <= min(sequence.computed + STALL_STEPS, len(sequence.blocks) * BLOCK_TOKENS)
