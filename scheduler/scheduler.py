"""Plans each step, and takes in what it sampled."""

from typing import Protocol

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.admission import Admission
from pagemill.scheduler.cost import CostModel, Load, load_of
from pagemill.scheduler.drafts import Drafts
from pagemill.scheduler.fairness import Fairness
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.images import Images
from pagemill.scheduler.ordering import Ordering
from pagemill.scheduler.plan import Plan, Row, SchedulerConfig
from pagemill.scheduler.prefill import Prefill
from pagemill.scheduler.prefix_cache import PrefixCache
from pagemill.scheduler.rows import Rows
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Finish, Sequence
from pagemill.scheduler.snapshots import Snapshots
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
    prefilled_tokens: int
    recomputed_tokens: int
    preemptions: int
    prefix_queries: int
    prefix_hits: int
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    encoded_images: int
    encoded_pieces: int


class Scheduler:
    """Every plan that is not empty is run and committed, in order. The next may be made before that commit."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cost = CostModel(sparsity=config.sparsity)
        self._cache = PrefixCache(config.blocks)
        self._waiting = waiting = Waiting()
        self._forks = Forks(config, self._cache, waiting)
        snapshots = Snapshots(config, self._cache, waiting)
        self._seating = seating = Seating(config, self._cache, self._forks, snapshots)
        self._ordering = Ordering(waiting, seating, snapshots)
        self._admission = Admission(config, waiting, self._forks, seating, snapshots)
        self._fairness = Fairness(waiting, seating, self._ordering, self._admission)
        self._rows = Rows(seating, Drafts(config, self.cost))
        self._images = Images(config, seating)
        self._prefill = Prefill(
            config, self.cost, waiting, seating, self._ordering, self._admission, self._rows, self._images
        )
        self._live = self._planned_steps = self._committed_steps = 0
        self._longest = 0  # prompt or preempted sequence, since the scheduler was last idle
        self._preemptions = 0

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
        self._admission.pause = self._fairness.pause = 0

    def abort(self, sequence: Sequence) -> None:
        if not sequence.finish:
            self._finish(sequence, "abort")

    def reset_prefix_cache(self) -> None:
        """Running sequences keep the blocks that they hold, but nobody else finds those any more."""
        for key in list(self._cache.root.children):
            self._cache.purge(key)
        self._images.drop_idle()

    def plan(self) -> Plan:
        seating = self._seating
        all_grew = self._grow()
        full = len(seating.free_slots) <= 1 or self._admission.refused or not all_grew
        if full and self._waiting and seating and (victim := self._fairness.settle()):
            self._preempt(victim)
            self._admission.pause = 0
        plan = Plan(self._rows.decode())
        self._rows.add_drafts(plan, self._room_for_drafts(plan))
        self._prefill.fill(plan, self._committed_steps, admits=all_grew)
        if not plan:
            self._break_stall(plan, tried_to_admit=all_grew)
        if plan:
            seating.finish_plan(plan)
            self._images.finish_plan(plan)
            self._planned_steps += 1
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
            self._rows.score_drafts(plan, sampled)
        return changed

    def commit_late(self, sequence: Sequence, tokens: list[int]) -> bool:
        """The token that an earlier row went without. False if it is dropped, since the sequence has lost its seat."""
        if not sequence.awaits_mask:
            return False
        sequence.awaits_mask = False
        self._commit_row(Row(sequence, sequence.slot, len(sequence.tokens) - 1, 1, samples=True), tokens)
        return True

    def report(self, stats: Stats) -> None:
        config, cache, rows, running = self.config, self._cache, self._rows, len(self._seating)
        stats.running, stats.waiting = running, self._live - running
        stats.state_blocks = config.state_blocks * (running + len(self._forks.holding))
        stats.cached_blocks = cache.idle_blocks
        stats.kv_blocks = config.blocks - 1 - cache.available - stats.state_blocks
        chunk = min(config.max_step_tokens, config.max_length)
        decode = Load(decode_rows=running, context=(config.blocks - cache.available) * BLOCK_TOKENS)
        stats.longest_step_seconds = self.cost.seconds(decode) + self.cost.chunk_seconds(self._longest, chunk)
        if config.image_tokens:
            stats.longest_step_seconds += self.cost.chunk_seconds(0, config.max_step_tokens)
        stats.computed_tokens, stats.recomputed_tokens = rows.computed_tokens, rows.recomputed_tokens
        stats.prefilled_tokens, stats.preemptions = rows.prefilled_tokens, self._preemptions
        stats.prefix_queries, stats.prefix_hits = self._admission.queried_tokens, self._admission.hit_tokens
        stats.drafts, stats.draft_tokens = rows.draft_rows, rows.draft_tokens
        stats.accepted_tokens = rows.accepted_tokens
        stats.encoded_images, stats.encoded_pieces = self._images.encoded, self._images.encoded_pieces

    def _grow(self) -> bool:
        """Find a block for each sequence that has filled its last. False if the pool ran out."""
        seating, all_grew, freed_soon = self._seating, True, False
        for sequence in [s for s in seating.decoding if len(s.blocks) * BLOCK_TOKENS <= s.computed < s.last]:
            while sequence.slot >= 0 and not seating.grow(sequence):
                all_grew = False
                freed_soon = freed_soon or any(map(_ends_soon, seating.decoding))
                if freed_soon:
                    break
                if len(seating) > 1 or not self._forks.give_up_one():
                    victim = max(seating.running(), key=lambda s: (s.priority, -s.computed))
                    if len(victim.tokens) > victim.prompt_length:
                        self._admission.lengths.observe(victim)  # replies run longer than was thought
                    self._preempt(victim)
        return all_grew

    def _break_stall(self, plan: Plan, tried_to_admit: bool) -> None:
        """With nothing in flight, no block will come free by itself. Forks give theirs up until somebody can start."""
        if self._planned_steps > self._committed_steps or any(s.awaits_mask for s in self._seating.decoding):
            return
        while not plan and self._live and (not tried_to_admit or self._forks.give_up_one()):
            tried_to_admit = True
            self._prefill.fill(plan, self._committed_steps, admits=True)

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        sequence.shelve()
        sequence.reached = max(sequence.reached, min(sequence.computed, len(sequence.tokens)))
        sequence.resumes_after = self._planned_steps
        self._ordering.forget(sequence)
        self._waiting.push(sequence)
        self._longest = max(self._longest, len(sequence.tokens))
        self._preemptions += 1

    def _unseat(self, sequence: Sequence) -> None:
        self._seating.unseat(sequence)
        sequence.awaits_mask = False  # if it is seated again, its last token is computed again

    def _room_for_drafts(self, plan: Plan) -> int:
        """Drafts leave room for a prefill chunk."""
        room = self.config.max_step_tokens - len(plan.decode)
        if self._seating.prefilling or (self._waiting and self._seating.free_slots):
            room -= max(BLOCK_TOKENS, room // 2)
        return room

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
        if sequence.slot >= 0:
            self._unseat(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        self._forks.leave(sequence)
        self._ordering.forget(sequence)
        self._live -= 1
        self._admission.pause = self._fairness.pause = 0

    def _purge(self, sequence: Sequence) -> None:
        """Nobody knows at which token the fault began, so all that shares the sequence's first block goes."""
        self._cache.purge(sequence.block_key(0))


def _ends_soon(sequence: Sequence) -> bool:
    return sequence.last <= min(sequence.computed + STALL_STEPS, len(sequence.blocks) * BLOCK_TOKENS)
