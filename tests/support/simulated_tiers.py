"""Tiers for `simulated_device`. Copies take a random number of steps, and check that nothing else used their blocks."""

from collections import OrderedDict
from dataclasses import replace

from pagemill.scheduler.offloading.transfers import Cancel, Discard, Done, Load, RestoreSlot, SaveSlot, Store, Transfer


class Tiers:
    root_key, block_bytes = b"model", 2**16

    def __init__(self, device, capacity, rng, speed=1.0, failures=0.0):
        """In each step, a copy ends with the probability `speed`, and a load then fails with that of `failures`."""
        self.device, self.capacity, self.rng, self.speed, self.failures = device, capacity, rng, speed, failures
        self.entries = {tier: OrderedDict() for tier in capacity}
        self.under_way = {}  # This maps a transfer's id to its work, and to what its blocks must hold until it ends.
        self.cancelled, self.saved_slots, self.sent = set(), {}, []
        self.load_seconds = 0.0

    def holds(self, tier, key):
        return key in self.entries[tier]

    def send(self, message):
        device = self.device
        self.sent.append(message)
        match message:
            case Transfer(id, Load() as load):
                poisoned = {block: ("being loaded", id) for entry in load.entries for block in entry.blocks}
                device.memory.update(poisoned)
                self.under_way[id] = load, poisoned
            case Transfer(id, Store(from_host=False) as store):
                self.under_way[id] = store, {b: device.memory.get(b, ()) for e in store.entries for b in e.blocks}
            case Transfer(id, work):
                self.under_way[id] = work, {}
                if isinstance(work, Discard):
                    for key in list(self.saved_slots) if work.keys is None else work.keys:
                        self.saved_slots.pop(key, None)
            case Cancel(id):
                self.cancelled.add(id)
            case SaveSlot(key, slot):
                self.saved_slots[key] = replace(device.slots[slot]), device.expected[slot][:]
            case RestoreSlot(key, slot):
                device.restored[slot] = self.saved_slots[key]

    def finished(self):
        """Loads end in any order. Stores and discards keep theirs."""
        done, writer_is_busy = [], False
        for id, (work, blocks) in list(self.under_way.items()):
            assert all(self.device.memory.get(block, ()) == held for block, held in blocks.items()), "used in a copy"
            writes = not isinstance(work, Load)
            if (writes and writer_is_busy) or self.rng.random() >= self.speed:
                writer_is_busy |= writes
                continue
            del self.under_way[id]
            stopped = id in self.cancelled and self.rng.random() < 0.5
            run = {Load: self.load, Store: self.store, Discard: self.discard}[type(work)]
            done.append(Done(id, not stopped and run(work), self.load_seconds))
        return done

    def load(self, load):
        for key, blocks in load.entries:
            found = [entries[key] for entries in self.entries.values() if key in entries]
            if blocks and not found:
                return False
            if blocks:
                self.device.memory.update(zip(blocks, found[0][: len(blocks)], strict=True))
        return self.rng.random() >= self.failures

    def store(self, store):
        entries = self.entries[store.tier]
        if store.from_host and not all(self.holds("host", key) for key, _ in store.entries):
            return False
        for key, blocks in reversed(store.entries):
            held = self.entries["host"][key] if store.from_host else [self.device.memory.get(b, ()) for b in blocks]
            entries.setdefault(key, held)
            entries.move_to_end(key)
        while sum(map(len, entries.values())) > self.capacity[store.tier]:
            entries.popitem(last=False)
        return True

    def discard(self, discard):
        for entries in self.entries.values():
            for key in list(entries) if discard.keys is None else discard.keys:
                entries.pop(key, None)
        return True

    def pool_references(self):
        """Lists the blocks that the stores under way read."""
        return [block for work, blocks in self.under_way.values() if isinstance(work, Store) for block in blocks]
