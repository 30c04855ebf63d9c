"""One index of computed prefixes, over KV blocks and snapshots. Whatever it alone holds is as good as free."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import Blocks


def block_key(tokens: Sequence[int], index: int, salt: str) -> bytes:
    """The block's own tokens and not a hash of them, so keys cannot collide. The first key carries the salt."""
    key = array("i", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]).tobytes()
    return key if index else key + salt.encode(errors="surrogatepass")


@dataclass(eq=False, slots=True)
class Node:
    """A full block of KV. Whoever holds its block holds those of all its ancestors."""

    parent: "Node | None"
    key: bytes
    block: int
    depth: int  # blocks up to and including this one
    children: dict[bytes, "Node"] = field(default_factory=dict)
    snapshot: "Snapshot | None" = None  # the recurrent state after this block's last token
    dropped: bool = False


@dataclass(eq=False, slots=True)
class Snapshot:
    node: Node
    blocks: list[int]
    wanted: bool  # by some prompt besides the one that made it


@dataclass(frozen=True, slots=True)
class Prefix:
    """Computed tokens that a sequence can start from."""

    length: int
    shared: list[int]  # its full KV blocks
    tip: Node  # the node of the last of those that is in the cache
    private: list[int]  # the state, then any partial KV block. Rows write to these, so they are copied or taken over.


class PrefixCache:
    def __init__(self, blocks: int) -> None:
        self.pool = Blocks(blocks)
        self.root = Node(None, b"", 0, 0)
        self.idle_blocks = 0
        self._nodes: dict[int, Node] = {}  # by block; the cache has one reference to each
        self._idle: OrderedDict[Node | Snapshot, int] = OrderedDict()  # with their sizes, the next to go first

    @property
    def available(self) -> int:
        return len(self.pool.free) + self.idle_blocks

    def allocate(self, count: int) -> list[int]:
        """At most `available` blocks."""
        while len(self.pool.free) < count:
            oldest = next(iter(self._idle))
            if isinstance(oldest, Node):
                self._drop(oldest)
            else:
                self.pool.drop(self.take(oldest))
        return self.pool.take(count)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self.pool.references[block] += 1
            if block in self._nodes:
                self.pin(self._nodes[block])

    def release(self, blocks: list[int]) -> None:
        """Last block first, so that a prefix is evicted from its end."""
        self.pool.drop(reversed(blocks))
        for block in reversed(blocks):
            if self.pool.references[block] == 1 and block in self._nodes:
                self.touch(self._nodes[block])

    def count_idle(self, blocks: list[int]) -> int:
        """How many of these would stop being available if they were held."""
        return sum(self._nodes.get(block) in self._idle for block in blocks)

    def match(self, keys: list[bytes]) -> list[Node]:
        path, node = [], self.root
        for key in keys:
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
        return path

    def extend(self, tip: Node, key: bytes, block: int) -> Node:
        """Index a held block. If its tokens are there already, the caller's hold moves to that node's block."""
        if node := tip.children.get(key):
            self.hold([node.block])
            self.release([block])
            return node
        node = tip.children[key] = self._nodes[block] = Node(tip, key, block, tip.depth + 1)
        self.pool.references[block] += 1
        return node

    def save(self, node: Node, blocks: list[int], wanted: bool = False) -> None:
        """Take over the caller's hold on a state."""
        if node.dropped or node.snapshot:
            self.release(blocks)
        else:
            node.snapshot = Snapshot(node, blocks, wanted)
            self.touch(node.snapshot)

    def take(self, snapshot: Snapshot) -> list[int]:
        """Hand a snapshot's blocks over to the caller."""
        self.pin(snapshot)
        snapshot.node.snapshot = None
        return snapshot.blocks

    def pin(self, entry: Node | Snapshot) -> None:
        """Keep it from eviction until it is next touched."""
        self.idle_blocks -= self._idle.pop(entry, 0)

    def touch(self, entry: Node | Snapshot, keep: bool = True) -> None:
        """Make it the last to be evicted, or without `keep` the first."""
        if entry not in self._idle:
            self._idle[entry] = 1 if isinstance(entry, Node) else len(entry.blocks)
            self.idle_blocks += self._idle[entry]
        self._idle.move_to_end(entry, last=keep)

    def purge(self, first_key: bytes) -> None:
        """Forget every prefix that starts with this block."""
        if node := self.root.children.get(first_key):
            self._drop(node)

    def _drop(self, top: Node) -> None:
        assert top.parent is not None
        del top.parent.children[top.key]
        stack = [top]
        while stack:
            node = stack.pop()
            stack += node.children.values()
            node.children.clear()
            node.dropped = True
            self.pin(node)
            self.pool.drop([self._nodes.pop(node.block).block])
            if node.snapshot:
                self.pool.drop(self.take(node.snapshot))
