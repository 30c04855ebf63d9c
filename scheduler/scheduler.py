"""Schedules each step, and updates the sequences from what it sampled.

There are no prefill and decode phases. Every decoding sequence gets a row first, and prefill chunks fill what is left.
"""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.admission import RETRY_STEPS, Admission
from pagemill.scheduler.cost import CostModel, Load, PrefillBudget, load_of
from pagemill.scheduler.encoder_cache import EncoderCacheManager
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.offloading import Connector, Hit, OffloadingManager
from pagemill.scheduler.plan import EngineStats, Plan, Row, SchedulerConfig
from pagemill.scheduler.policy import SKIPS_BEFORE_BLOCKING, Policy
from pagemill.scheduler.prefix_cache import Prefix
from pagemill.scheduler.request_queue import RunningSet, WaitingQueue
from pagemill.scheduler.sequence import Sequence, SharedPrompt, Status
from pagemill.scheduler.spec_decode import DraftPlanner

STALL_STEPS = 16  # To avoid a preemption, a sequence waits up to this many steps for another to end and free a block.


class Scheduler:
    """The caller runs and commits every non-empty plan, in order. It may ask for the next plan before that commit."""

    def __init__(self, config: SchedulerConfig, connector: Connector | None = None) -> None:
        self.config = config
        self.stats = EngineStats(accepted_by_position=[0] * config.max_drafts)
        self.cost = CostModel(sparsity=config.sparsity)
        self.waiting, self.running = WaitingQueue(), RunningSet(config.slots)
        self._kv_cache = KVCacheManager(config, self.waiting)
        self._encoder_cache = EncoderCacheManager(config, self.stats)
        self._admission = Admission(self.running, self._kv_cache)
        self._offloading: OffloadingManager | None = None
        if connector:
            self._offloading = OffloadingManager(config, self._kv_cache, self.cost, self.stats, connector)
        self._policy = Policy(self.waiting, self.running, self._kv_cache, self._admission, self._offloading)
        self._drafts = DraftPlanner(config, self.cost)
        self._num_unfinished = self._scheduled_steps = self._committed_steps = 0
        self._longest_prefill = 0  # This is the most tokens of any prefill since the scheduler was last idle.

    @property
    def busy(self) -> bool:
        return self._num_unfinished > 0

    @property
    def pending_transfers(self) -> int:
        """The copies to and from the tiers that are under way or queued. They advance only through `schedule`."""
        return self._offloading.pending if self._offloading else 0

    def add(self, choices: list[Sequence]) -> None:
        """Adds the choices of one prompt. Each must fit `max_length`, and only the first may skip the prefix cache."""
        self._longest_prefill = max(self._longest_prefill if self.busy else 0, choices[0].prompt_length)
        self._num_unfinished += len(choices)
        self.waiting.add(choices)
        if len(choices) > 1:
            self._kv_cache.forks.add(choices)
            shared = SharedPrompt(choices[0].tokens[:])
            for sequence in choices:
                sequence.shared_prompt = shared
                sequence.share_prompt()
        self._admission.retry_in = self._policy.retry_in = 0

    def abort(self, sequence: Sequence) -> None:
        if not sequence.finished:
            self._finish(sequence, Status.FINISHED_ABORTED)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, and every tier.

        Running sequences keep their blocks, but no other sequence can reuse those any more.
        """
        for key in list(self._kv_cache.cache.root.children):
            self._kv_cache.cache.purge(key)
        self._encoder_cache.drop_unused()
        if self._offloading:
            self._offloading.reset()

    def schedule(self) -> Plan:
        if self._offloading and self._offloading.poll():
            self._admission.retry_in = self._policy.retry_in = 0
        pool_has_room = self._extend_block_tables()
        if self._offloading and pool_has_room:
            self._offloading.start_stores(len(self.running.decoding))
        full = len(self.running.free_slots) <= 1 or self._admission.last_pass_rejected or not pool_has_room
        if full and self.waiting and self.running and (victim := self._policy.make_room()):
            self._preempt(victim)
            self._admission.retry_in = 0
        plan = Plan(self._schedule_decodes())
        if self.config.draft_sources:
            self._schedule_drafts(plan)
        self._schedule_prefills(plan, may_admit=pool_has_room)
        if not plan:
            self._break_deadlock(plan, tried_to_admit=pool_has_room)
        if plan:
            self._kv_cache.finish_plan(plan)
            self._encoder_cache.finish_plan(plan)
            for row in plan.prefill:
                if row.start + row.count == self._kv_cache.prefill_end(row.sequence):
                    self.running.start_decoding(row.sequence)
            self._scheduled_steps += 1
        return plan

    def commit(self, plan: Plan, sampled: list[list[int]], seconds: float) -> list[tuple[Sequence, list[int]]]:
        """Returns each sequence that got tokens or finished, with its new tokens.

        `sampled` has a list for each row, decode rows first. A list is empty, or has one token plus one for each
        accepted draft. A negative token means that the logits were not finite.
        """
        self._committed_steps += 1
        self.waiting.clock += seconds
        self.cost.observe(load_of(plan), seconds)
        changed, decoding = [], Status.DECODING
        for row, tokens in zip(plan.decode + plan.prefill, sampled, strict=True):
            sequence = row.sequence
            # Nearly every row adds one token that ends nothing, so that case avoids a function call.
            if row.count == 1 and len(tokens) == 1 and sequence.status is decoding:
                token = tokens[0]
                if token >= 0 and token not in sequence.stop_tokens and row.start + 1 < sequence.last_position:
                    sequence.tokens.append(token)
                    changed.append((sequence, tokens))
                    continue
            if (kept := self._commit_row(row, tokens)) is not None:
                changed.append((sequence, kept))
        if self.config.draft_sources:
            self._roll_back_rejected_drafts(plan, sampled)
        return changed

    def wait_for_bitmask(self, sequence: Sequence) -> None:
        """Pauses a sequence whose row in the latest plan could not be sampled, until `commit_late`."""
        sequence.status = Status.WAITING_FOR_BITMASK

    def commit_late(self, sequence: Sequence, tokens: list[int]) -> bool:
        """Commits a token that was sampled after its step. Returns False if the sequence has stopped running since."""
        if sequence.status is not Status.WAITING_FOR_BITMASK:
            return False
        sequence.status = Status.DECODING
        self._commit_row(Row(sequence, sequence.slot, len(sequence.tokens) - 1, 1, samples=True), tokens)
        return True

    def update_gauges(self) -> None:
        """Brings the gauges up to date.

        The counters in `stats` are always current, but its gauges are computed only on request.
        """
        config, cache, stats, running = self.config, self._kv_cache.cache, self.stats, len(self.running)
        stats.running, stats.waiting = running, self._num_unfinished - running
        stats.state_blocks = config.state_blocks * (running + len(self._kv_cache.forks.with_blocks))
        stats.pending_transfers = self.pending_transfers
        stats.cached_blocks = cache.num_evictable_blocks
        stats.kv_blocks = config.blocks - 1 - cache.available - stats.state_blocks
        chunk = min(config.max_step_tokens, config.max_length)
        decode = Load(decode_rows=running, context=(config.blocks - cache.available) * BLOCK_TOKENS)
        stats.longest_step_seconds = self.cost.seconds(decode) + self.cost.chunk_seconds(self._longest_prefill, chunk)
        if config.image_tokens:
            stats.longest_step_seconds += self.cost.chunk_seconds(0, config.max_step_tokens)

    def _extend_block_tables(self) -> bool:
        """Gives a block to each sequence that has filled its last, preempting if needed. False if the pool ran out."""
        decoding, pool_has_room, freed_soon = self.running.decoding, True, False
        filled = [s for s in decoding if len(s.block_table) * BLOCK_TOKENS <= s.num_computed_tokens < s.last_position]
        for sequence in filled:
            while sequence.slot >= 0 and not self._kv_cache.append_block(sequence):
                pool_has_room = False
                freed_soon = freed_soon or any(map(_ends_soon, decoding))
                if freed_soon or (self._offloading and self._offloading.cancel_disk_stores()):
                    break
                if self._offloading and self._offloading.drop_newest_load():
                    continue
                if len(self.running) > 1 or not self._kv_cache.forks.dissolve_newest():
                    victim = max(self.running, key=lambda s: (s.priority, -s.num_computed_tokens))
                    if len(victim.tokens) > victim.prompt_length:
                        # The admission forecast underestimated the output lengths.
                        self._admission.lengths.observe(victim)
                    self._preempt(victim)
        return pool_has_room

    def _schedule_decodes(self) -> list[Row]:
        rows, decoding = [], Status.DECODING
        for sequence in self.running.decoding:
            start, known = sequence.num_computed_tokens, len(sequence.tokens)
            has_block = start < len(sequence.block_table) * BLOCK_TOKENS
            if start < sequence.last_position and has_block and sequence.status is decoding:
                samples = start + 1 >= known
                rows.append(Row(sequence, sequence.slot, start, 1, samples, start < known))
                sequence.num_computed_tokens = start + 1
                if not samples:
                    self.stats.recomputed_tokens += 1
        self.stats.computed_tokens += len(rows)
        return rows

    def _schedule_drafts(self, plan: Plan) -> None:
        """Adds draft tokens to the plan's decode rows.

        Drafts leave room for a prefill chunk, and never cause a preemption.
        """
        room = self.config.max_step_tokens - len(plan.decode)
        if self.running.prefilling or (self.waiting and self.running.free_slots):
            room -= max(BLOCK_TOKENS, room // 2)
        for row in self._drafts.propose(plan, room):
            fitting = len(row.sequence.block_table) * BLOCK_TOKENS - row.start
            if row.count > fitting and not self._kv_cache.append_block(row.sequence):
                row.count, row.ngram_drafts = fitting, row.ngram_drafts[: fitting - 1]
            row.sequence.num_computed_tokens = row.start + row.count

    def _schedule_prefills(self, plan: Plan, may_admit: bool) -> None:
        admission = self._admission
        # With nothing to decode, there is no reason to delay the next admission pass.
        admission.retry_in = max(0, admission.retry_in - 1) if plan else 0
        may_admit = may_admit and bool(self.running.free_slots) and not admission.retry_in
        prefilling = list(self.running.prefilling)
        queued = self._policy.front_of_queue() if may_admit else []
        if not prefilling and not queued:
            return
        budget = PrefillBudget(self.config, self.cost, plan, len(self.waiting))
        admission.begin_pass()
        first_served = None
        for sequence in self._policy.prefill_order(prefilling, queued):
            if budget.exhausted:
                break
            if sequence.slot >= 0:
                self._schedule_chunk(sequence, plan, budget)
            elif admission.considers(sequence):
                start = len(sequence.tokens) - sequence.queue.num_uncached_tokens
                end = self._kv_cache.prefill_end(sequence)
                if budget.used and start < end and not budget.chunk_tokens(start, end):
                    break  # The prompts after this one are at least as long.
                self._try_to_admit(sequence, plan, budget, queued)
            if first_served is None and budget.used:
                first_served = sequence
        if queued:
            admission.last_pass_rejected = admission.rejections > 0
        if admission.rejections and not plan.admitted:
            admission.retry_in = RETRY_STEPS
        if prefilling and first_served:
            _count_skip(prefilling[0], skipped=first_served is not prefilling[0])
        if plan.admitted:
            _count_skip(queued[0], skipped=queued[0].slot < 0)

    def _try_to_admit(self, sequence: Sequence, plan: Plan, budget: PrefillBudget, queued: list[Sequence]) -> None:
        offloading, end = self._offloading, self._kv_cache.prefill_end(sequence)
        if offloading and offloading.is_loaded(sequence):
            prefix = offloading.loads.loaded_prefix(sequence)
            if not prefix.decoding and not budget.chunk_tokens(prefix.length, end):
                return self._reject(sequence)
            offloading.loads.hand_over(sequence)
            fits = self._kv_cache.spare_blocks(sequence, prefix) >= 0
        else:
            prefix = self._kv_cache.find_prefix(sequence)
            hit = offloading.find(sequence, prefix) if offloading else None
            if self._policy.wait_for_leader(sequence, hit.prefix if hit else prefix):
                return
            if self._committed_steps < sequence.queue.resume_step:
                return self._reject(sequence)
            if hit:
                return self._try_to_load(sequence, hit)
            fits = budget.chunk_tokens(prefix.length, end) > 0 and self._admission.fits(sequence, prefix)
        if not fits:
            return self._reject(sequence)
        self._admit(sequence, prefix, plan, queued)
        if prefix.decoding:
            self.running.start_decoding(sequence)
        else:
            self._schedule_chunk(sequence, plan, budget)

    def _try_to_load(self, sequence: Sequence, hit: Hit) -> None:
        """Starts loading a sequence's prefix if there will be room for the sequence, and a slot."""
        assert self._offloading
        loads = self._offloading.loads
        if loads.wait_for_same_load(sequence, hit):
            return
        if len(loads.reservations) < len(self.running.free_slots) and self._admission.fits(sequence, hit.prefix):
            loads.start(sequence, hit)
        else:
            self._reject(sequence)

    def _reject(self, sequence: Sequence) -> None:
        self._admission.reject(sequence)
        if sequence.queue.skipped_steps >= SKIPS_BEFORE_BLOCKING or sequence.was_preempted:
            self._admission.block_others()

    def _admit(self, sequence: Sequence, prefix: Prefix, plan: Plan, queued: list[Sequence]) -> None:
        kv_cache, admission = self._kv_cache, self._admission
        if not sequence.was_preempted:
            sequence.num_cached_tokens = prefix.length
            if self.config.prefix_caching and not kv_cache.forks.prefix(sequence):
                self.stats.prefix_queries += sequence.prompt_length
                self.stats.prefix_hits += prefix.length
        self.waiting.admit(sequence)
        self.running.add(sequence)
        plan.admitted.append(sequence)
        sequence.copy_prompt()
        sequence.num_computed_tokens = prefix.length
        kv_cache.allocate(sequence, prefix, plan)
        if self._offloading:
            self._offloading.on_admitted(sequence, prefix)
        if admission.forecast:
            admission.forecast.add(sequence)
        if sequence.state_blocks:
            # Even the first chunk must stop for a snapshot wherever a queued prompt diverges from this one.
            for other in queued:
                if other.slot < 0 and (common := kv_cache.common_prefix_length(other, sequence, prefix.length)):
                    kv_cache.snapshots.request(sequence, common)

    def _schedule_chunk(self, sequence: Sequence, plan: Plan, budget: PrefillBudget) -> None:
        start, count = sequence.num_computed_tokens, 0
        if not sequence.images or self._encoder_cache.schedule(sequence, plan, budget):
            count = budget.chunk_tokens(start, self._kv_cache.prefill_end(sequence))
        if not count:
            if sequence.queue.skipped_steps >= SKIPS_BEFORE_BLOCKING:
                self._admission.block_others()
            return
        end = sequence.num_computed_tokens = self._kv_cache.chunk_end(sequence, start + count)
        samples = end == len(sequence.tokens) and sequence.max_tokens > 0
        plan.prefill.append(Row(sequence, sequence.slot, start, end - start, samples))
        budget.spend(start, end)
        self.stats.computed_tokens += end - start
        self.stats.prefilled_tokens += end - start
        self.stats.recomputed_tokens += max(0, min(end, sequence.queue.recompute_until) - start)

    def _break_deadlock(self, plan: Plan, tried_to_admit: bool) -> None:
        """Frees the blocks that forks and loads hold, if nothing else can run.

        With no step in flight, no block is freed by waiting, so these give up theirs until a sequence can start.
        """
        in_flight = self._scheduled_steps > self._committed_steps or self._copies_hold_blocks
        if in_flight or any(s.status is Status.WAITING_FOR_BITMASK for s in self.running.decoding):
            return
        if not tried_to_admit:
            self._schedule_prefills(plan, may_admit=True)
        while not plan and not self._copies_hold_blocks:
            dropped_load = self._offloading and self._offloading.drop_newest_load()
            if not dropped_load and not self._kv_cache.forks.dissolve_newest():
                return
            self._schedule_prefills(plan, may_admit=True)

    @property
    def _copies_hold_blocks(self) -> bool:
        return self._offloading is not None and self._offloading.copies_hold_blocks

    def _commit_row(self, row: Row, tokens: list[int]) -> list[int] | None:
        """Returns the tokens that the sequence keeps, or None if the row has nothing to report to the client."""
        sequence = row.sequence
        if sequence.finished:
            if sequence.status is Status.FINISHED_ABORTED and tokens and min(tokens) < 0:
                self._purge(sequence)
            return None
        if not tokens:
            if sequence.max_tokens or row.start + row.count < sequence.prompt_length:
                return None
            self._finish(sequence, Status.FINISHED_LENGTH)
        for index, token in enumerate(tokens):
            if token < 0:
                self._finish(sequence, Status.FINISHED_ERROR)
                self._purge(sequence)
                return tokens[:index]
            sequence.tokens.append(token)
            stopped = token in sequence.stop_tokens
            if stopped or len(sequence.tokens) > sequence.last_position:
                self._finish(sequence, Status.FINISHED_STOPPED if stopped else Status.FINISHED_LENGTH)
                self._admission.lengths.observe(sequence)
                return tokens[: index + 1]
        return tokens

    def _roll_back_rejected_drafts(self, plan: Plan, sampled: list[list[int]]) -> None:
        for row, tokens in zip(plan.decode, sampled):
            if row.count > 1:
                accepted = max(len(tokens) - 1, 0)
                row.sequence.num_computed_tokens -= row.count - 1 - accepted
                self._drafts.observe(plan, row, accepted)
                self.stats.drafts += 1
                self.stats.draft_tokens += row.count - 1
                self.stats.accepted_tokens += accepted
                for position in range(accepted):
                    self.stats.accepted_by_position[position] += 1

    def _preempt(self, sequence: Sequence) -> None:
        offloaded = self._offloading is not None and self._offloading.on_preempted(sequence)
        sequence.status = Status.PREEMPTED
        self._free(sequence, offloaded)
        sequence.share_prompt()
        queue = sequence.queue
        queue.recompute_until = max(queue.recompute_until, min(sequence.num_computed_tokens, len(sequence.tokens)))
        queue.resume_step = self._scheduled_steps
        queue.leader, queue.num_uncached_tokens, queue.skipped_steps = None, 0, 0
        self.waiting.push(sequence)
        self._longest_prefill = max(self._longest_prefill, len(sequence.tokens))
        self.stats.preemptions += 1

    def _finish(self, sequence: Sequence, status: Status) -> None:
        sequence.status = status
        if sequence.slot >= 0:
            self._free(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._kv_cache.forks.remove(sequence)
        if self._offloading:
            self._offloading.forget(sequence)
        sequence.queue.leader = None
        self._num_unfinished -= 1
        self._admission.retry_in = self._policy.retry_in = 0

    def _free(self, sequence: Sequence, offloaded: bool = False) -> None:
        # A state that is being copied to the host cannot also become a snapshot, which could be evicted at once.
        self._kv_cache.free(sequence, was_prefilling=sequence in self.running.prefilling and not offloaded)
        self._encoder_cache.free(sequence)
        self._drafts.free(sequence)
        self.running.remove(sequence)

    def _purge(self, sequence: Sequence) -> None:
        """Removes from the prefix cache what a sequence with NaN logits computed.

        It is unknown at which token the NaNs began, so every prefix with the sequence's first block is dropped.
        """
        self._kv_cache.cache.purge(sequence.block_key(0))
        if self._offloading:
            self._offloading.purge(sequence)


def _count_skip(sequence: Sequence, skipped: bool) -> None:
    sequence.queue.skipped_steps = sequence.queue.skipped_steps + 1 if skipped else 0


def _ends_soon(sequence: Sequence) -> bool:
    capacity = len(sequence.block_table) * BLOCK_TOKENS
    return sequence.last_position <= min(sequence.num_computed_tokens + STALL_STEPS, capacity)
