"""Messages between the engine, the host and the workers. They travel in the frames of `wire`."""

from msgspec import Struct

from pagemill.engine.ipc.messages import Fault


class Compile(Struct, tag=True):
    key: int
    source: str
    priority: int


class Promote(Struct, tag=True):
    """A request of a higher priority has come to share the grammar."""

    key: int
    priority: int


class Stop(Struct, tag=True):
    key: int


class Connect(Struct, tag=True):
    """Comes with the worker's socket, once there is something to read from it."""

    key: int


class Ended(Struct, tag=True):
    key: int
    fault: Fault
    message: str


class Heartbeat(Struct, tag=True):
    """The host is not hung."""


class Consume(Struct, tag=True):
    """Moves a sequence on, and asks for its next mask. A sequence that is new to the worker starts at the beginning."""

    sequence: int
    tokens: list[int]


class Peek(Struct, tag=True):
    """Asks for the mask after each draft, as far as the grammar allows them. The sequence stays where it is."""

    sequence: int
    tokens: list[int]


class Forget(Struct, tag=True):
    sequence: int


class Mask(Struct, array_like=True):
    bits: bytes  # bit t % 8 of byte t // 8 allows token t
    accepting: bool  # the text may end here


class Compiled(Struct, tag=True):
    first: Mask


class Consumed(Struct, tag=True):
    sequence: int
    mask: Mask


class Peeked(Struct, tag=True):
    sequence: int
    masks: list[Mask]


class Failed(Struct, tag=True):
    sequence: int | None  # None if the grammar does not compile
    message: str


ToHost = Compile | Promote | Stop
FromHost = Connect | Ended | Heartbeat
ToWorker = Consume | Peek | Forget
FromWorker = Compiled | Consumed | Peeked | Failed
