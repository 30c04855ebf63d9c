"""Decides which adapters are in the LoRA slots. A request waits here, before the scheduler, until its adapter is.

An adapter keeps its slot while the scheduler has any of its sequences. Waiting adapters claim the least used slots, in
the order of their requests' priorities. New requests for a claimed slot's owner then wait too, unless their priority is
higher. An adapter that has waited too long goes first, so none starves. Files are read, and slots are filled, in
background threads.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Output
from pagemill.engine.lora.loading import read_adapter
from pagemill.engine.lora.slots import Factors, SlotStore
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.engine.sequence import EngineSequence
from pagemill.scheduler.request_queue import MAX_WAIT_SECONDS


@dataclass(eq=False)
class AdapterState:
    """The state of one adapter that is loaded or loading."""

    read: Future[None] = field(init=False)
    digest: str = ""
    extra_targets: bool = False
    factors: Factors | None = None  # This is None while a slot has the only copy.
    slot: "Slot | None" = None  # This is the slot that the adapter owns or has claimed.
    # This maps the id of each request that waits for a slot to its sequences.
    held: dict[int, list[EngineSequence]] = field(default_factory=dict)
    users: set[EngineSequence] = field(default_factory=set)  # These sequences are in the scheduler.
    live: set[EngineSequence] = field(default_factory=set)  # These unfinished sequences keep the adapter in memory.
    last_use: float = 0.0

    @property
    def priority(self) -> float:
        """The priority of the adapter's most urgent waiting request. Lower runs first."""
        return min((choices[0].priority for choices in self.held.values()), default=math.inf)


@dataclass(eq=False)
class Slot:
    index: int
    owner: AdapterState | None = None
    # This adapter has claimed the slot, and gets it when the owner's running sequences have ended.
    claimant: AdapterState | None = None
    # This is the copy of the owner's weights into the slot. It is cleared when the owner's requests are released.
    copy: Future[None] | None = None


class LoraManager:
    def __init__(self, lora_slots: SlotStore, options: EngineOptions) -> None:
        self._lora_slots, self._options, first = lora_slots, options, options.adapters
        self._slots = [Slot(index) for index in range(lora_slots.slots)]
        self._adapters: dict[int, AdapterState] = {}
        self._unloaded: set[int] = set()
        # These adapters have waiting requests. They are ordered by their oldest request.
        self._waiting: dict[int, AdapterState] = {}
        # `_oldest` is the first adapter in `_waiting`, and has been since `_oldest_since`.
        self._oldest: AdapterState | None = None
        self._oldest_since = 0.0
        # This is `_oldest` once it has been the first for MAX_WAIT_SECONDS.
        self._overdue: AdapterState | None = None
        # This holds the time when the running read, and the running copy, last made progress.
        self._heartbeats: dict[str, float] = {}
        self._reader, self._copier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream(lora_slots.device) if lora_slots.device.type == "cuda" else None
        for index, adapter in enumerate(first):
            self.load(adapter).result()
            if index < lora_slots.slots:
                state = self._adapters[adapter.id]
                self._swap(index, None, state, len(first) > lora_slots.slots, self._record_event())
                state.slot, self._slots[index].owner = self._slots[index], state

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def held(self) -> int:
        return sum(len(state.held) for state in self._waiting.values())

    @property
    def stalled_seconds(self) -> float:
        """The seconds that a read or a copy has gone without progress. Steps go on, so only this shows a hang."""
        now = time.monotonic()
        return now - min(self._heartbeats.copy().values(), default=now)

    def load(self, adapter: Adapter) -> Future[None]:
        """Starts reading an adapter into host memory. The future raises a StartupError if the adapter is refused."""

        def read() -> None:
            store = self._lora_slots
            with self._watched("read") as beat:
                room = store.targets, store.rank, store.dtype
                state.factors, state.digest = read_adapter(adapter, self._options, *room, beat)
            state.extra_targets = any(target.extra and len(b) for target, (_, b) in zip(store.targets, state.factors))

        if adapter.id not in self._adapters:
            state = self._adapters[adapter.id] = AdapterState()
            state.read = self._reader.submit(read)
        return self._adapters[adapter.id].read

    def unload(self, id: int) -> None:
        """Forgets an adapter once its requests have ended. A request that arrives later reads the files again."""
        self._unloaded.add(id)
        self._forget_if_unused(id)

    def enter(self, sequences: list[EngineSequence]) -> None:
        """Registers a new request. Its adapter stays in memory from now on, even while its grammar compiles."""
        adapter = sequences[0].request.adapter
        assert adapter is not None
        # After an engine restart, this is where adapters that were loaded at run time are read again.
        self.load(adapter)
        self._adapters[adapter.id].live.update(sequences)

    def hold(self, sequences: list[EngineSequence]) -> None:
        """Queues a request that has been registered with `enter`, and now needs only a LoRA slot."""
        request = sequences[0].request
        assert request.adapter is not None
        state = self._waiting[request.adapter.id] = self._adapters[request.adapter.id]
        state.held[request.id] = sequences

    def leave(self, sequence: EngineSequence) -> None:
        """Removes a finished sequence, whether it was waiting or running."""
        request = sequence.request
        if request.adapter and (state := self._adapters.get(request.adapter.id)):
            state.live.discard(sequence)
            state.users.discard(sequence)
            if all(each.finish for each in state.held.get(request.id, ())):
                state.held.pop(request.id, None)
            self._forget_if_unused(request.adapter.id)

    def take(self) -> tuple[list[list[EngineSequence]], list[Output]]:
        """Returns the sequences of each request that can run now, and errors for those with an unreadable adapter."""
        ready, outputs = [], []
        self._find_overdue()
        for id, state in sorted(self._waiting.items(), key=lambda item: self._urgency(item[1])):
            if state.held and not state.read.done():
                continue
            if state.held and isinstance(error := state.read.exception(), StartupError):
                failed = [each for choices in state.held.values() for each in choices if not each.finish]
                outputs += [Output(each.id, [], "error", error=str(error), fault="engine") for each in failed]
                state.held = {}
            elif state.held:
                state.read.result()
                if slot := self._acquire_slot(state):
                    limit = self._priority_limit(slot)
                    passing = [request for request, choices in state.held.items() if choices[0].priority < limit]
                    ready += [self._admit(state, slot, state.held.pop(request)) for request in passing]
                if state.held:
                    continue
            # All of this adapter's waiting requests have been aborted.
            elif slot := state.slot:
                if slot.claimant is state:
                    slot.claimant = state.slot = None
                elif not self._copied(slot):
                    continue
            del self._waiting[id]
            if state is self._oldest:
                self._oldest = None
            self._forget_if_unused(id)
        return ready, outputs

    def _find_overdue(self) -> None:
        """Updates which waiting adapter, if any, has waited too long.

        Only the oldest waiting adapter can be overdue, so priorities still apply when every wait is long.
        """
        oldest, now = next(iter(self._waiting.values()), None), time.monotonic()
        if oldest is not self._oldest:
            self._oldest, self._oldest_since = oldest, now
        self._overdue = oldest if now - self._oldest_since >= MAX_WAIT_SECONDS else None

    def _urgency(self, state: AdapterState) -> float:
        return -math.inf if state is self._overdue else state.priority

    def _acquire_slot(self, state: AdapterState) -> Slot | None:
        """Claims a slot and starts the copy, as far as possible now. Returns the slot once the adapter is in it."""
        if state.slot is None and not self._claim(state):
            return None
        slot = state.slot
        assert slot is not None
        owner = slot.owner
        if slot.claimant is state and not (owner and owner.users):
            keep_on_host = len(self._adapters) > len(self._slots)
            slot.copy = self._copier.submit(self._swap, slot.index, owner, state, keep_on_host, self._record_event())
            slot.owner, slot.claimant = state, None
            if owner:
                owner.slot = None
        return slot if slot.owner is state and self._copied(slot) else None

    def _claim(self, state: AdapterState) -> bool:
        """Claims the least used slot, and returns whether it could. It may take a less urgent adapter's claim."""
        urgency = self._urgency(state)
        idle = [slot for slot in self._slots if not slot.copy]
        open_slots = [slot for slot in idle if not slot.claimant or self._urgency(slot.claimant) > urgency]
        if not open_slots:
            return False
        slot = min(open_slots, key=_demand)
        if slot.claimant:
            slot.claimant.slot = None
        state.slot, slot.claimant = slot, state
        return True

    def _priority_limit(self, slot: Slot) -> float:
        """Returns the priority that a request for the slot's current adapter must be below, in order to start."""
        assert slot.owner is not None
        if not slot.claimant or slot.owner is self._overdue:
            return math.inf
        limit = slot.claimant.priority
        if slot.claimant is self._overdue and all(user.priority < limit for user in slot.owner.users):
            # The only requests still running are those that overtook the adapter that has waited too long, so no more
            # may do so.
            return -math.inf
        return limit

    def _copied(self, slot: Slot) -> bool:
        """Returns whether the slot's copy has ended, and raises its error if it failed."""
        if slot.copy and slot.copy.done():
            slot.copy.result()
            slot.copy = None
        return slot.copy is None

    def _admit(self, state: AdapterState, slot: Slot, choices: list[EngineSequence]) -> list[EngineSequence]:
        live = [each for each in choices if not each.finish]
        for sequence in live:
            sequence.adapter_slot, sequence.salt = slot.index, state.digest + sequence.salt
            sequence.extra_targets = state.extra_targets
        state.users.update(live)
        state.last_use = time.monotonic()
        return live

    def _record_event(self) -> torch.cuda.Event | None:
        """Returns an event that an adapter swap must wait for.

        A step in flight may still write cached blocks with the old adapter, even for a sequence that has ended.
        """
        return torch.cuda.current_stream(self._lora_slots.device).record_event() if self._stream else None

    def _swap(
        self,
        slot: int,
        old: AdapterState | None,
        new: AdapterState,
        keep_on_host: bool,
        launched: torch.cuda.Event | None,
    ) -> None:
        """Puts `new` into a slot. Swaps run in order, so an adapter that an earlier one evicted is on the host."""
        with self._watched("copy"), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if launched:
                launched.synchronize()
            if old and old.factors is None:
                old.factors = self._lora_slots.get(slot)
            assert new.factors is not None
            self._lora_slots.put(slot, new.factors)
            if self._stream:
                self._stream.synchronize()
        if not keep_on_host:
            new.factors = None

    @contextmanager
    def _watched(self, job: str) -> Iterator[Callable[[], None]]:
        """Tracks a job for `stalled_seconds`. Yields a function for the job to call when it has made progress."""

        def beat() -> None:
            self._heartbeats[job] = time.monotonic()

        beat()
        try:
            yield beat
        finally:
            del self._heartbeats[job]

    def _forget_if_unused(self, id: int) -> None:
        """Forgets an adapter that no request needs, if it was unloaded, or could not be read and may be tried again."""
        state = self._adapters.get(id)
        if not state or state.live or id in self._waiting:
            return
        if id in self._unloaded or (state.read.done() and state.read.exception()):
            del self._adapters[id]
            if state.slot:
                state.slot.owner = None


def _demand(slot: Slot) -> tuple[int, float]:
    return (len(slot.owner.users) + len(slot.owner.held), slot.owner.last_use) if slot.owner else (0, -1)
