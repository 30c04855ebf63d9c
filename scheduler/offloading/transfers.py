"""The interface between the scheduler and the tiers. The messages are plain data, since every rank gets them.

A tier maps a key to some blocks, and evicts as it likes. There are three kinds of entry:

- One block of KV. Its key is a hash of its key in the prefix cache and of the key of the block before it.
- The recurrent state after such a block.
- A preempted sequence's live state and its last blocks of KV, under a key that no other sequence can have.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple, Protocol

from pagemill.scheduler.prefix_cache import Node

Tier = Literal["host", "disk"]
# Copies are assumed to move this many bytes per second, until loads have been timed.
EXPECTED_RATES: dict[Tier, float] = {"host": 8e9, "disk": 2e9}


class Entry(NamedTuple):
    key: bytes
    blocks: list[int]  # These are blocks of the pool.


@dataclass(frozen=True)
class Store:
    """Writes those entries of a prefix that the tier lacks. With `from_host`, they are read from the host tier."""

    tier: Tier
    entries: list[Entry]
    from_host: bool = False


@dataclass(frozen=True)
class Load:
    """Fills each entry's blocks from the quickest tier that has it. An entry without blocks is only marked as used."""

    tier: Tier  # This is the slowest tier that the load is expected to need. Its threads do the load.
    entries: list[Entry]


@dataclass(frozen=True)
class Discard:
    """Removes these keys from every tier, or all keys if `keys` is None. It runs after all earlier stores."""

    keys: list[bytes] | None


@dataclass(frozen=True)
class Cancel:
    """Asks a transfer to end early. It is still reported, and uses its blocks until then."""

    id: int


@dataclass(frozen=True)
class SaveSlot:
    """Keeps the part of a live state that is in the slot's tables and not in the pool, until `key` is discarded."""

    key: bytes
    slot: int


@dataclass(frozen=True)
class RestoreSlot:
    key: bytes
    slot: int


@dataclass(frozen=True)
class Transfer:
    """Runs in the background, after every step that was launched before it was sent."""

    id: int
    work: Store | Load | Discard


Message = Transfer | Cancel | SaveSlot | RestoreSlot


class Done(NamedTuple):
    id: int
    ok: bool  # After a failed load, the blocks hold garbage.
    seconds: float = 0.0


class Connector(Protocol):
    """Makes the copies on every rank. No method waits for the device or the disk."""

    block_bytes: int
    capacity: dict[Tier, int]  # This has the size in blocks of each tier that is on, quickest first.
    root_key: bytes  # Every chain of keys starts here. It identifies the weights and the layout.

    def holds(self, tier: Tier, key: bytes) -> bool:
        """Returns whether a load is likely to find the key. It may be evicted first, or its file may be damaged."""

    def send(self, message: Message) -> None: ...

    def finished(self) -> list[Done]:
        """Returns the transfers that have ended on every rank since the last call."""


class Transfers:
    """The transfers that are under way, each with the function to call when it ends."""

    def __init__(self, connector: Connector) -> None:
        self._connector, self._ids = connector, count()
        self._callbacks: dict[int, Callable[[Done], None]] = {}

    def __len__(self) -> int:
        return len(self._callbacks)

    def start(self, work: Store | Load | Discard, on_done: Callable[[Done], None] = lambda done: None) -> int:
        id = next(self._ids)
        self._callbacks[id] = on_done
        self._connector.send(Transfer(id, work))
        return id

    def poll(self) -> bool:
        """Handles the transfers that have ended, and returns whether there were any."""
        finished = self._connector.finished() if self._callbacks else []
        for done in finished:
            self._callbacks.pop(done.id)(done)
        return bool(finished)


def next_key(previous: bytes, block_key: bytes) -> bytes:
    return hashlib.sha256(previous + block_key).digest()


def state_key(kv_key: bytes) -> bytes:
    return kv_key + b"\x01"


def keyed_path(node: Node, root_key: bytes) -> list[Node]:
    """Returns the nodes from the first block to this one, having given each its `tier_key`."""
    path = []
    while node.parent:
        path.append(node)
        node = node.parent
    path.reverse()
    previous = root_key
    for node in path:
        previous = node.tier_key = node.tier_key or next_key(previous, node.key)
    return path
