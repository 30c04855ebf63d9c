"""Messages between the engine, the host and the workers. They travel in the frames of `wire`."""

from msgspec import Struct

from pagemill.engine.ipc.messages import Fault


class Compile(Struct, tag=True):
    key: int
    source: str
    priority: int


class Promote(Struct, tag=True):
    """Tells the host that a request of a higher priority now shares the grammar."""

    key: int
    priority: int


class Stop(Struct, tag=True):
    key: int


class Connect(Struct, tag=True):
    """Passes a worker's socket to the engine, once the worker has written its first message to it."""

    key: int


class Ended(Struct, tag=True):
    key: int
    fault: Fault
    message: str


class Heartbeat(Struct, tag=True):
    """Tells the engine that the host is not hung."""


class Consume(Struct, tag=True):
    """Advances a sequence, and asks for its next mask. A sequence that is new to the worker starts at the beginning."""

    sequence: int
    tokens: list[int]


class Peek(Struct, tag=True):
    """Asks for the mask after each draft, as far as the grammar allows them. The sequence does not advance."""

    sequence: int
    tokens: list[int]


class Forget(Struct, tag=True):
    sequence: int


class Mask(Struct, array_like=True):
    bits: bytes  # Bit t % 8 of byte t // 8 allows token t.
    accepting: bool  # True if the output may end here.


class Compiled(Struct, tag=True):
    first: Mask


class Consumed(Struct, tag=True):
    sequence: int
    mask: Mask


class Peeked(Struct, tag=True):
    sequence: int
    masks: list[Mask]


class Failed(Struct, tag=True):
    sequence: int | None  # This is None if the grammar does not compile.
    message: str


ToHost = Compile | Promote | Stop
FromHost = Connect | Ended | Heartbeat
ToWorker = Consume | Peek | Forget
FromWorker = Compiled | Consumed | Peeked | Failed
