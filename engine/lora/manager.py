"""Which adapters are in the model's slots. A request waits here, ahead of the scheduler, until its own is.

An adapter keeps its slot for as long as the scheduler has a sequence of it. Adapters that need a slot claim the least
used, in the order of their requests' priorities. Later requests for the slot's owner then wait too, unless their
priority is higher. An adapter that has waited too long goes first, so nobody starves.
Files are read and slots are copied in threads.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count

import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Output
from pagemill.engine.lora.loading import read_adapter
from pagemill.engine.lora.slots import Factors, SlotStore
from pagemill.engine.options import Adapter
from pagemill.engine.sequence import EngineSequence
from pagemill.scheduler.waiting import PATIENCE_SECONDS


@dataclass(eq=False)
class Known:
    read: Future[None] = field(init=False)
    digest: str = ""
    factors: Factors | None = None  # None while a slot has the only copy
    slot: "Slot | None" = None  # that it has, or has claimed
    held: dict[int, list[EngineSequence]] = field(default_factory=dict)  # the choices of each request that waits
    users: set[EngineSequence] = field(default_factory=set)  # sequences that the scheduler has
    live: set[EngineSequence] = field(default_factory=set)  # These keep it in memory: all that have not ended.
    last_use: int = 0

    @property
    def priority(self) -> float:
        """That of its most urgent request that waits. Lower runs first."""
        return min((choices[0].priority for choices in self.held.values()), default=math.inf)


@dataclass(eq=False)
class Slot:
    index: int
    owner: Known | None = None
    heir: Known | None = None
    copy: Future[None] | None = None  # of the owner into it, until the owner's requests have been let through


class LoraManager:
    def __init__(self, lora_slots: SlotStore, first: tuple[Adapter, ...]) -> None:
        self._lora_slots = lora_slots
        self._slots = [Slot(index) for index in range(lora_slots.slots)]
        self._known: dict[int, Known] = {}
        self._unloaded: set[int] = set()
        self._waiting: dict[int, Known] = {}  # those with held requests, in the order of their oldest
        self._oldest: Known | None = None  # the first in `_waiting`
        self._oldest_since = 0.0  # when it became the first
        self._overdue: Known | None = None  # the same adapter, once it has been the first for too long
        self._heartbeats: dict[str, float] = {}  # When the read and the copy that are running last made progress.
        self._clock = count(1)
        self._reader, self._copier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream(lora_slots.device) if lora_slots.device.type == "cuda" else None
        for index, adapter in enumerate(first):
            self.load(adapter).result()
            if index < lora_slots.slots:
                known = self._known[adapter.id]
                self._swap(index, None, known, len(first) > lora_slots.slots, self._mark())
                known.slot, self._slots[index].owner = self._slots[index], known

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def held(self) -> int:
        return sum(len(known.held) for known in self._waiting.values())

    @property
    def stalled_seconds(self) -> float:
        """How long a read or a copy has gone without progress. Steps go on meanwhile, so they do not show a hang."""
        now = time.monotonic()
        return now - min(self._heartbeats.copy().values(), default=now)

    def load(self, adapter: Adapter) -> Future[None]:
        """Into host memory. The future raises a StartupError for an adapter that is refused."""

        def read() -> None:
            lora_slots = self._lora_slots
            with self._watched("read") as beat:
                known.factors, known.digest = read_adapter(
                    adapter, lora_slots.targets, lora_slots.rank, lora_slots.dtype, beat
                )

        if adapter.id not in self._known:
            known = self._known[adapter.id] = Known()
            known.read = self._reader.submit(read)
        return self._known[adapter.id].read

    def unload(self, id: int) -> None:
        """Its requests are still served. For one that is yet to arrive, the files are read again."""
        self._unloaded.add(id)
        self._tidy(id)

    def enter(self, sequences: list[EngineSequence]) -> None:
        """A request has arrived. Its adapter stays in memory from now on, even while its grammar compiles."""
        adapter = sequences[0].request.adapter
        assert adapter is not None
        self.load(adapter)  # an engine that replaces a lost one meets its adapters here
        self._known[adapter.id].live.update(sequences)

    def hold(self, sequences: list[EngineSequence]) -> None:
        """A request that has entered now lacks only a slot."""
        request = sequences[0].request
        assert request.adapter is not None
        known = self._waiting[request.adapter.id] = self._known[request.adapter.id]
        known.held[request.id] = sequences

    def leave(self, sequence: EngineSequence) -> None:
        """It has ended, wherever it was."""
        request = sequence.request
        if request.adapter and (known := self._known.get(request.adapter.id)):
            known.live.discard(sequence)
            known.users.discard(sequence)
            if all(each.finish for each in known.held.get(request.id, ())):
                known.held.pop(request.id, None)
            self._tidy(request.adapter.id)

    def take(self) -> tuple[list[list[EngineSequence]], list[Output]]:
        """The choices of each request that can run now, and the errors of those that never will."""
        ready, outputs = [], []
        self._find_overdue()
        for id, known in sorted(self._waiting.items(), key=lambda item: self._urgency(item[1])):
            if known.held and not known.read.done():
                continue
            if known.held and isinstance(error := known.read.exception(), StartupError):
                failed = [each for choices in known.held.values() for each in choices if not each.finish]
                outputs += [Output(each.id, [], "error", error=str(error), fault="engine") for each in failed]
                known.held = {}
            elif known.held:
                known.read.result()
                if slot := self._settled(known):
                    limit = self._priority_limit(slot)
                    passing = [request for request, choices in known.held.items() if choices[0].priority < limit]
                    ready += [self._admit(known, slot, known.held.pop(request)) for request in passing]
                if known.held:
                    continue
            elif slot := known.slot:  # all its callers have left
                if slot.heir is known:
                    slot.heir = known.slot = None
                elif not self._copied(slot):
                    continue
            del self._waiting[id]
            if known is self._oldest:
                self._oldest = None
            self._tidy(id)
        return ready, outputs

    def _find_overdue(self) -> None:
        """Only the oldest can be overdue, so priorities still hold when every wait is long."""
        oldest, now = next(iter(self._waiting.values()), None), time.monotonic()
        if oldest is not self._oldest:
            self._oldest, self._oldest_since = oldest, now
        self._overdue = oldest if now - self._oldest_since >= PATIENCE_SECONDS else None

    def _urgency(self, known: Known) -> float:
        return -math.inf if known is self._overdue else known.priority

    def _settled(self, known: Known) -> Slot | None:
        """Takes the adapter as far towards a slot as it can go now, and gives the slot once the adapter is in it."""
        if known.slot is None and not self._claim(known):
            return None
        slot = known.slot
        assert slot is not None
        if slot.heir is known and not ((owner := slot.owner) and owner.users):
            crowded = len(self._known) > len(self._slots)
            slot.copy = self._copier.submit(self._swap, slot.index, owner, known, crowded, self._mark())
            slot.owner, slot.heir = known, None
            if owner:
                owner.slot = None
        return slot if slot.owner is known and self._copied(slot) else None

    def _claim(self, known: Known) -> bool:
        """An adapter may take over the claim of a less urgent one."""
        urgency = self._urgency(known)
        open_slots = [
            slot for slot in self._slots if not slot.copy and (not slot.heir or self._urgency(slot.heir) > urgency)
        ]
        if not open_slots:
            return False
        slot = min(open_slots, key=_demand)
        if slot.heir:
            slot.heir.slot = None
        known.slot, slot.heir = slot, known
        return True

    def _priority_limit(self, slot: Slot) -> float:
        """Requests for the slot's owner may start if their priority is below this number."""
        assert slot.owner is not None
        if not slot.heir or slot.owner is self._overdue:
            return math.inf
        limit = slot.heir.priority
        if slot.heir is self._overdue and all(user.priority < limit for user in slot.owner.users):
            return -math.inf  # only requests that have passed it keep it waiting, so no more may
        return limit

    def _copied(self, slot: Slot) -> bool:
        if slot.copy and slot.copy.done():
            slot.copy.result()
            slot.copy = None
        return slot.copy is None

    def _admit(self, known: Known, slot: Slot, choices: list[EngineSequence]) -> list[EngineSequence]:
        live = [each for each in choices if not each.finish]
        for sequence in live:
            sequence.adapter_slot, sequence.salt = slot.index, known.digest + sequence.salt
        known.users.update(live)
        known.last_use = next(self._clock)
        return live

    def _mark(self) -> torch.cuda.Event | None:
        """A step in flight may still compute a sequence that has ended, into blocks that the cache keeps."""
        return torch.cuda.current_stream(self._lora_slots.device).record_event() if self._stream else None

    def _swap(self, slot: int, old: Known | None, new: Known, crowded: bool, mark: torch.cuda.Event | None) -> None:
        """Swaps run in order, so one finds on the host what an earlier one has moved there."""
        with self._watched("copy"), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if mark:
                mark.synchronize()
            if old and old.factors is None:
                old.factors = self._lora_slots.get(slot)
            assert new.factors is not None
            self._lora_slots.put(slot, new.factors)
            if self._stream:
                self._stream.synchronize()
        if not crowded:
            new.factors = None

    @contextmanager
    def _watched(self, job: str) -> Iterator[Callable[[], None]]:
        """Gives a function for the job to call when it has made progress."""

        def beat() -> None:
            self._heartbeats[job] = time.monotonic()

        beat()
        try:
            yield beat
        finally:
            del self._heartbeats[job]

    def _tidy(self, id: int) -> None:
        """Forgets an adapter that no request needs, if it was unloaded, or could not be read and may be tried again."""
        known = self._known.get(id)
        if not known or known.live or id in self._waiting:
            return
        if id in self._unloaded or (known.read.done() and known.read.exception()):
            del self._known[id]
            if known.slot:
                known.slot.owner = None


def _demand(slot: Slot) -> tuple[int, int]:
    return (len(slot.owner.users) + len(slot.owner.held), slot.owner.last_use) if slot.owner else (0, -1)
