"""The block pool, and a tree of computed prefixes over its KV blocks and state snapshots.

Blocks are reference counted. A block that only the cache refers to is evictable, and counts as available.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pagemill.kernels.layout import BLOCK_TOKENS


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def round_down_to_block(position: int) -> int:
    return position - position % BLOCK_TOKENS


def block_key(tokens: Sequence[int], index: int, salt: str) -> bytes:
    """Returns a block's key in the prefix cache.

    A key is the block's own tokens and not a hash, so keys cannot collide. The first key carries the salt.
    """
    key = array("i", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]).tobytes()
    return key if index else key + salt.encode(errors="surrogatepass")


@dataclass(eq=False, slots=True)
class Node:
    """A full block of KV. A sequence that holds this block also holds the blocks of all its ancestors."""

    parent: "Node | None"
    key: bytes
    block: int
    depth: int  # This counts the blocks up to and including this one.
    children: dict[bytes, "Node"] = field(default_factory=dict)
    snapshot: "Snapshot | None" = None  # A snapshot holds the recurrent state after this block's last token.
    dropped: bool = False
    tier_key: bytes = b""  # The block's key in host memory and on disk is memoised here.


@dataclass(eq=False, slots=True)
class Snapshot:
    node: Node
    blocks: list[int]
    shared: bool  # True if a prompt other than the one that computed the snapshot is known to start from it.
    holders: int = 0  # This many offloading copies keep the snapshot from being evicted or taken over.


@dataclass(frozen=True, slots=True)
class Prefix:
    """Computed tokens that a sequence can start from."""

    length: int
    shared: list[int]  # These are the full KV blocks, which are only read.
    last_node: Node  # This is the node of the last full block that is in the cache.
    private: list[int]  # The state blocks and any partial KV block are written to, so they are copied or taken over.
    live: bool = False  # True if this is a preempted sequence's own state, brought back from host memory.
    decoding: bool = False  # True if that sequence was decoding. Only a decode row can continue from its state.


class PrefixCache:
    def __init__(self, blocks: int) -> None:
        self.ref_counts = [0] * blocks
        # Block 0 is never allocated. The block freed last is reused first, so a light load touches little memory.
        self.free_blocks = list(range(blocks - 1, 0, -1))
        self.root = Node(None, b"", 0, 0)
        self.num_evictable_blocks = 0
        self._nodes: dict[int, Node] = {}  # The cache holds one reference to each block in this dict.
        self._evictable: OrderedDict[Node | Snapshot, int] = OrderedDict()  # This LRU list maps entries to sizes.

    @property
    def available(self) -> int:
        return len(self.free_blocks) + self.num_evictable_blocks

    def allocate(self, count: int) -> list[int]:
        """Evicts as much as it needs to. The caller must not ask for more than `available` blocks."""
        while len(self.free_blocks) < count:
            oldest = next(iter(self._evictable))
            if isinstance(oldest, Node):
                self._drop_subtree(oldest)
            else:
                self._unref(self.take(oldest))
        blocks = [self.free_blocks.pop() for _ in range(count)]
        for block in blocks:
            self.ref_counts[block] = 1
        return blocks

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self.ref_counts[block] += 1
            if block in self._nodes:
                self.pin(self._nodes[block])

    def release(self, blocks: list[int]) -> None:
        """Drops one reference to each block.

        The last block is released first, so that a prefix is evicted from its end.
        """
        self._unref(reversed(blocks))
        for block in reversed(blocks):
            if self.ref_counts[block] == 1 and block in self._nodes:
                self.touch(self._nodes[block])

    def count_evictable(self, blocks: list[int]) -> int:
        return sum(self._nodes.get(block) in self._evictable for block in blocks)

    def match(self, keys: list[bytes]) -> list[Node]:
        path, node = [], self.root
        for key in keys:
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
        return path

    def extend(self, parent: Node, key: bytes, block: int) -> Node:
        """Caches a block. If its tokens are cached already, the caller's reference moves to the existing block."""
        if node := parent.children.get(key):
            self.hold([node.block])
            self.release([block])
            return node
        node = parent.children[key] = self._nodes[block] = Node(parent, key, block, parent.depth + 1)
        self.ref_counts[block] += 1
        return node

    def save(self, node: Node, blocks: list[int], shared: bool = False) -> None:
        """Stores a state as the node's snapshot, taking over the caller's references to its blocks."""
        if node.dropped or node.snapshot:
            self.release(blocks)
        else:
            node.snapshot = Snapshot(node, blocks, shared)
            self.touch(node.snapshot)

    def take(self, snapshot: Snapshot) -> list[int]:
        """Removes a snapshot from the cache, and hands its blocks over to the caller."""
        self.pin(snapshot)
        snapshot.node.snapshot = None
        return snapshot.blocks

    def pin(self, entry: Node | Snapshot) -> None:
        """Protects an entry from eviction until it is next touched."""
        self.num_evictable_blocks -= self._evictable.pop(entry, 0)

    def touch(self, entry: Node | Snapshot, keep: bool = True) -> None:
        """Makes an entry the last to be evicted, or the first if `keep` is False."""
        if isinstance(entry, Snapshot) and entry.holders:
            return
        if entry not in self._evictable:
            self._evictable[entry] = 1 if isinstance(entry, Node) else len(entry.blocks)
            self.num_evictable_blocks += self._evictable[entry]
        self._evictable.move_to_end(entry, last=keep)

    def purge(self, first_key: bytes) -> None:
        """Drops every prefix that starts with the block of this key."""
        if node := self.root.children.get(first_key):
            self._drop_subtree(node)

    def _unref(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self.free_blocks.append(block)

    def _drop_subtree(self, top: Node) -> None:
        assert top.parent is not None
        del top.parent.children[top.key]
        stack = [top]
        while stack:
            node = stack.pop()
            stack += node.children.values()
            node.children.clear()
            node.dropped = True
            self.pin(node)
            self._unref([self._nodes.pop(node.block).block])
            if node.snapshot:
                self._unref(self.take(node.snapshot))
