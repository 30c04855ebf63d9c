"""Which adapters are in the model's slots. A request waits here, ahead of the scheduler, until its own is.

An adapter keeps its slot for as long as the scheduler has a sequence of it. One that needs a slot claims the least
used, whose later requests then wait too, so nobody starves. Files are read and slots are copied in threads.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count

import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Output
from pagemill.engine.models.lora import Bank, Factors
from pagemill.engine.options import Adapter
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.weights.adapters import read_adapter


@dataclass(eq=False)
class Known:
    read: Future[None] = field(init=False)
    digest: str = ""
    factors: Factors | None = None  # None while a slot has the only copy
    slot: "Slot | None" = None  # that it has, or has claimed
    held: dict[int, list[EngineSequence]] = field(default_factory=dict)  # the choices of each request that waits
    users: int = 0  # sequences that the scheduler has
    last_use: int = 0


@dataclass(eq=False)
class Slot:
    index: int
    owner: Known | None = None
    heir: Known | None = None
    copy: Future[None] | None = None  # of the owner into it, until the owner's requests have been let through


class Adapters:
    def __init__(self, bank: Bank, first: tuple[Adapter, ...]) -> None:
        self._bank = bank
        self._slots = [Slot(index) for index in range(bank.slots)]
        self._known: dict[int, Known] = {}
        self._unloaded: set[int] = set()
        self._waiting: dict[int, Known] = {}  # those with held requests, in the order of their oldest
        self._clock = count(1)
        self._reader, self._copier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream(bank.device) if bank.device.type == "cuda" else None
        for index, adapter in enumerate(first):
            self.load(adapter).result()
            if index < bank.slots:
                known = self._known[adapter.id]
                self._swap(index, None, known, len(first) > bank.slots, self._mark())
                known.slot, self._slots[index].owner = self._slots[index], known

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def held(self) -> int:
        return sum(len(known.held) for known in self._waiting.values())

    def load(self, adapter: Adapter) -> Future[None]:
        """Into host memory. The future raises a StartupError for an adapter that is refused."""

        def read() -> None:
            bank = self._bank
            known.factors, known.digest = read_adapter(adapter.folder, bank.targets, bank.rank, bank.dtype)

        if adapter.id not in self._known:
            known = self._known[adapter.id] = Known()
            known.read = self._reader.submit(read)
        return self._known[adapter.id].read

    def unload(self, id: int) -> None:
        """Its requests are still served, those on their way here included."""
        self._unloaded.add(id)
        self._tidy(id)

    def hold(self, sequences: list[EngineSequence]) -> None:
        request = sequences[0].request
        assert request.adapter is not None
        self.load(request.adapter)  # an engine that replaces a lost one meets most adapters here
        known = self._waiting[request.adapter.id] = self._known[request.adapter.id]
        known.held[request.id] = sequences

    def leave(self, sequence: EngineSequence) -> None:
        """It has ended, wherever it was."""
        request = sequence.request
        if request.adapter and (known := self._known.get(request.adapter.id)):
            if sequence.adapter_slot >= 0:
                known.users -= 1
            elif all(each.finish for each in known.held.get(request.id, ())):
                known.held.pop(request.id, None)
            self._tidy(request.adapter.id)

    def take(self) -> tuple[list[list[EngineSequence]], list[Output]]:
        """The choices of each request that can run now, and the errors of those that never will."""
        ready, outputs = [], []
        for id, known in list(self._waiting.items()):
            if known.held and not known.read.done():
                continue
            if known.held and isinstance(error := known.read.exception(), StartupError):
                ids = [each.id for choices in known.held.values() for each in choices if not each.finish]
                outputs += [Output(each, [], "error", error=str(error), fault="engine") for each in ids]
                del self._known[id]
            elif known.held:
                known.read.result()
                if not (slot := self._settled(known)):
                    continue
                ready += [self._admit(known, slot, choices) for choices in known.held.values()]
                known.held = {}
            elif slot := known.slot:  # all its callers have left
                if slot.heir is known:
                    slot.heir = known.slot = None
                elif not self._copied(slot):
                    continue
            del self._waiting[id]
            self._tidy(id)
        return ready, outputs

    def _settled(self, known: Known) -> Slot | None:
        """Takes the adapter as far towards a slot as it can go now, and gives the slot if requests may use it."""
        if known.slot is None:
            if not (open_slots := [slot for slot in self._slots if not slot.heir and not slot.copy]):
                return None
            known.slot = min(open_slots, key=_demand)
            known.slot.heir = known
        slot, owner = known.slot, known.slot.owner
        if slot.heir is known and not (owner and owner.users):
            crowded = len(self._known) > len(self._slots)
            slot.copy = self._copier.submit(self._swap, slot.index, owner, known, crowded, self._mark())
            slot.owner, slot.heir = known, None
            if owner:
                owner.slot = None
        return slot if not slot.heir and self._copied(slot) else None

    def _copied(self, slot: Slot) -> bool:
        if slot.copy and slot.copy.done():
            slot.copy.result()
            slot.copy = None
        return slot.copy is None

    def _admit(self, known: Known, slot: Slot, choices: list[EngineSequence]) -> list[EngineSequence]:
        live = [each for each in choices if not each.finish]
        for sequence in live:
            sequence.adapter_slot, sequence.salt = slot.index, known.digest + sequence.salt
        known.users, known.last_use = known.users + len(live), next(self._clock)
        return live

    def _mark(self) -> torch.cuda.Event | None:
        """A step in flight may still compute a sequence that has ended, into blocks that the cache keeps."""
        return torch.cuda.current_stream(self._bank.device).record_event() if self._stream else None

    def _swap(self, slot: int, old: Known | None, new: Known, crowded: bool, mark: torch.cuda.Event | None) -> None:
        """Swaps run in order, so one finds on the host what an earlier one has moved there."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if mark:
                mark.synchronize()
            if old and old.factors is None:
                old.factors = self._bank.get(slot)
            assert new.factors is not None
            self._bank.put(slot, new.factors)
            if self._stream:
                self._stream.synchronize()
        if not crowded:
            new.factors = None

    def _tidy(self, id: int) -> None:
        if id in self._unloaded and id not in self._waiting and (known := self._known.get(id)) and not known.users:
            del self._known[id]
            if known.slot:
                known.slot.owner = None


def _demand(slot: Slot) -> tuple[int, int]:
    return (slot.owner.users + len(slot.owner.held), slot.owner.last_use) if slot.owner else (0, -1)
