"""A device that computes nothing, but knows what each block holds and refuses a plan that would read the wrong thing.

A token's KV, a state and a sample are all stood for by a digest of every token up to that point.
"""

import random
from collections import deque
from dataclasses import dataclass
from itertools import count

from pagemill.scheduler.cost import Load, load_of
from pagemill.scheduler.plan import DraftSource, SchedulerConfig
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence

GPU_COSTS = Load(0.019, 3e-4, 1e-4, 3e-3, 3e-4, 1.4e-4, 7e-8, 3e-9, 0, 1e-5, 1e-5, 4e-3, 3e-5)
CPU_COSTS = Load(0.045, 4e-3, 3e-3, 0.012, 3e-3, 4.5e-3, 1e-6, 3e-7, 0, 4e-3, 3e-4, 0.012, 6e-4)
POISON = 999_999  # After this token, all logits are NaN.


def drafting(names, most):
    """Returns the fields of a config that has these sources of drafts. "block" is a block drafter."""
    sources = tuple(DraftSource(name, most, whole_block=name == "block") for name in names.split() if name != "off")
    return {"draft_sources": sources, "max_drafts": most if sources else 0}


def config(**changes):
    usual = {"blocks": 2000, "state_blocks": 4, "slots": 16, "max_length": 16384, "max_step_tokens": 2048}
    return SchedulerConfig(**usual | changes)


def text(length, seed=0):
    return random.Random(seed).choices(range(1000, 50000), k=length)


def advance(digest, token):
    return None if digest is None or token == POISON else hash((digest, token))


def digest_of(sequence, length):
    digest = int.from_bytes(sequence.salt.encode())
    for token in sequence.tokens[:length]:
        digest = advance(digest, token)
    return digest


@dataclass
class Slot:
    sequence: Sequence
    length: int = -1
    digest: int | None = 0
    token: int = 0
    generating: bool = False


class Device:
    def __init__(self, config, vocabulary=1000, acceptance=0.7):
        self.config, self.vocabulary, self.acceptance = config, vocabulary, acceptance
        self.random = random.Random(0)
        # A block holds ("state", index, digest, has buffered updates), or (digest, by a prefill row) for each token.
        self.memory = {}
        self.kv, self.states, self.slots = {}, {}, {}
        self.expected = {}  # For each slot, this lists what its KV entries must hold.
        self.restored = {}  # The next plan resumes a preempted sequence in these slots. Each has a `Slot` and its KV.

    def sample(self, sequence, digest):
        return -1 if digest is None else hash((digest, sequence.id)) % self.vocabulary

    def reply(self, sequence):
        """What the sequence must produce, however it is scheduled."""
        digest, tokens = digest_of(sequence, sequence.prompt_length), []
        while len(tokens) < sequence.max_tokens and not sequence.stop_tokens.intersection(tokens[-1:]):
            tokens.append(self.sample(sequence, digest))
            digest = advance(digest, tokens[-1])
        return [] if digest is None else tokens

    def run(self, plan):
        config, rows = self.config, plan.decode + plan.prefill
        assert sum(row.count for row in rows) <= config.max_step_tokens
        assert len(plan.prefill) <= config.max_prefill_rows
        on_device = max((row.count - 1 for row in plan.decode if not row.ngram_drafts), default=0)
        assert on_device <= (plan.drafter.max_drafts if plan.drafter else 0)
        assert len({row.slot for row in rows}) == len(rows)
        starting = {each for each in plan.admitted if not each.images and each.slot not in self.restored}
        assert starting <= {row.sequence for row in plan.prefill}
        for sequence in plan.admitted:
            assert 0 <= sequence.slot < config.slots
            self.slots[sequence.slot] = Slot(sequence)
            if sequence.slot in self.restored:
                self.slots[sequence.slot], self.expected[sequence.slot] = self.restored.pop(sequence.slot)
        for table, edits in ((self.states, plan.state_edits), (self.kv, plan.kv_edits)):
            assert len({edit[:2] for edit in edits}) == len(edits)
            assert all(0 < block < config.blocks for _, _, block in edits)
            table.update({(slot, index): block for slot, index, block in edits})
        self.copy(plan.copies)
        self.writers, reads = {}, []
        sampled = [self.generate(row, reads) for row in plan.decode] + [self.prompt(r, reads) for r in plan.prefill]
        assert all(self.writers.get(block, slot) == slot for slot, block in reads), "a block is shared while written"
        self.copy(plan.saves)
        return sampled

    def copy(self, pairs):
        destinations = {destination for _, destination in pairs}
        assert len(destinations) == len(pairs) and not destinations & {source for source, _ in pairs}
        assert 0 not in destinations
        self.memory.update({destination: self.memory[source] for source, destination in pairs})

    def prompt(self, row, reads):
        sequence, slot, end = row.sequence, self.slots[row.slot], row.start + row.count
        assert row.count > 0 and end <= len(sequence.tokens) and not slot.generating
        if self.config.deterministic:
            assert row.start % 64 == 0 and end <= sequence.prompt_length
            assert end % 64 == 0 or end == sequence.prompt_length
        if slot.length < 0:
            assert sequence.reads_cache or row.start == 0 or len(sequence.tokens) > sequence.prompt_length
            slot.length, slot.digest = 0, digest_of(sequence, 0)
            self.expected[row.slot] = []
            for token in sequence.tokens[: row.start]:
                self.keep(row.slot, token, True)
        assert row.start == slot.length
        self.read(row, reads)
        for token in sequence.tokens[row.start : end]:
            self.write(row.slot, slot.length, self.keep(row.slot, token, True))
        self.write_state(row.slot)
        assert row.samples == (end == len(sequence.tokens) and sequence.max_tokens > 0)
        slot.token = self.sample(sequence, slot.digest) if row.samples else None
        return [slot.token] if row.samples else []

    def generate(self, row, reads):
        sequence, slot = row.sequence, self.slots[row.slot]
        assert sequence.prompt_length <= slot.length <= row.start and row.start + row.count <= self.config.max_length
        assert 1 <= row.count <= 1 + self.config.max_drafts * row.samples
        assert len(row.ngram_drafts) in (0, row.count - 1)
        assert row.samples or self.config.deterministic
        assert not row.known or row.start == slot.length
        self.read(row, reads)
        slot.generating = True
        for position in range(slot.length, slot.length + row.count):
            self.write(row.slot, position, "a rejected draft")
        token, tokens = sequence.tokens[row.start] if row.known else slot.token, []
        for position in range(row.count):
            self.write(row.slot, slot.length, self.keep(row.slot, token, False))
            tokens.append(token := self.sample(sequence, slot.digest))
            right = (
                row.ngram_drafts[position : position + 1] == (token,)
                if row.ngram_drafts
                else self.random.random() < self.acceptance
            )
            if token < 0 or not right:
                break
        self.write_state(row.slot)
        slot.token = token if row.samples else None
        return tokens if row.samples else []

    def keep(self, index, token, by_prompt):
        slot = self.slots[index]
        slot.digest, slot.length = advance(slot.digest, token), slot.length + 1
        self.expected[index].append(entry := (slot.digest, by_prompt and self.config.deterministic))
        return entry

    def read(self, row, reads):
        slot, expected = self.slots[row.slot], self.expected[row.slot]
        assert slot.sequence is row.sequence
        for at in range(0, slot.length, 64):
            block, wanted = self.kv[row.slot, at // 64], expected[at : at + 64]
            assert list(self.memory[block][: len(wanted)]) == wanted, "stale KV"
            reads.append((row.slot, block))
        for index in range(self.config.state_blocks if slot.length else 0):
            assert self.memory[self.states[row.slot, index]] == ("state", index, slot.digest, slot.generating)

    def write(self, slot, position, entry):
        block, at = self.kv[slot, position // 64], position % 64
        assert self.writers.setdefault(block, slot) == slot
        self.memory[block] = (*self.memory.get(block, ())[:at], entry)

    def write_state(self, index):
        slot = self.slots[index]
        for piece in range(self.config.state_blocks):
            block = self.states[index, piece]
            assert self.writers.setdefault(block, index) == index
            self.memory[block] = ("state", piece, slot.digest, slot.generating)


class BlindDevice:
    """Checks nothing and accepts no draft, for long runs."""

    def __init__(self, config):
        self.tokens = count(1000)

    def run(self, plan):
        return [[next(self.tokens)] if row.samples else [] for row in plan.decode + plan.prefill]


class Rig:
    """The engine's loop around a scheduler, with a clock that runs by `coefficients`."""

    def __init__(self, config, overlap=False, coefficients=GPU_COSTS, device=None, tiers=None):
        self.scheduler, self.device, self.tiers = Scheduler(config, tiers), device or Device(config), tiers
        self.overlap, self.coefficients = overlap, coefficients
        self.in_flight = deque()
        self.ids = count()
        self.clock = 0.0
        self.plans = []
        self.outputs, self.times = {}, {}  # For each sequence, these hold its tokens and when they arrived.

    def add(self, prompt, max_tokens=1, n=1, **fields):
        first = next(self.ids) * 1000
        fields.setdefault("group", first)
        prompt = list(prompt)
        choices = [Sequence(first + choice, prompt, max_tokens, **fields) for choice in range(n)]
        for choice in choices[1:]:
            choice.reads_cache = True
        self.scheduler.add(choices)
        return choices if n > 1 else choices[0]

    def launch(self):
        plan = self.scheduler.schedule()
        if plan:
            self.plans.append(plan)
            self.in_flight.append((plan, self.device.run(plan)))
        else:
            assert not (plan.admitted or plan.kv_edits or plan.state_edits or plan.copies or plan.saves)
            assert self.in_flight or self.scheduler.pending_transfers or not self.scheduler.busy, "deadlock"
        return plan

    def collect(self, launched):
        if len(self.in_flight) > (self.overlap and bool(launched)):
            plan, sampled = self.in_flight.popleft()
            seconds = sum(coefficient * amount for coefficient, amount in zip(self.coefficients, load_of(plan)))
            self.clock += seconds
            for sequence, tokens in self.scheduler.commit(plan, sampled, seconds):
                self.outputs.setdefault(sequence, []).extend(tokens)
                self.times.setdefault(sequence, []).append(self.clock)

    def step(self, steps=1):
        for _ in range(steps):
            self.collect(self.launch())

    def drain(self):
        for _ in range(200_000):
            if not self.scheduler.busy and not self.in_flight and not self.scheduler.pending_transfers:
                return
            self.step()
        raise AssertionError("the scheduler never ends")

    def ask(self, prompt, max_tokens=1, **fields):
        """Run one request to its end, and return how many of its prompt's tokens were computed."""
        sequence = self.add(prompt, max_tokens, **fields)
        self.drain()
        return len(prompt) - sequence.num_cached_tokens

    @property
    def stats(self):
        self.scheduler.update_gauges()
        return self.scheduler.stats
