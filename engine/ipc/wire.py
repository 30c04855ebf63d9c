"""The protocol between the server and the engine's process. A frame is a length followed by a msgpack message."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from pagemill.engine.ipc.messages import EngineInfo, Output, Request, Sampling
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.scheduler.plan import EngineStats

HEADER_BYTES = 4
_SHARED: dict[str, Any] = {
    "sampling": Sampling(),
    "stop_tokens": [],
    "grammar": None,
    "allowed_mask": None,
    "bad_words": [],
}


class Start(msgspec.Struct, tag=True):
    options: EngineOptions


class Add(msgspec.Struct, tag=True):
    """The prompts of one API request. Only the first carries the fields that they all share."""

    requests: list[Request]

    @classmethod
    def of(cls, requests: list[Request]) -> "Add":
        first, *rest = requests
        return cls([first, *(replace(each, **_SHARED) for each in rest)])

    def whole(self) -> list[Request]:
        shared = {name: getattr(self.requests[0], name) for name in _SHARED}
        return [replace(each, **shared) for each in self.requests]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class ResetPrefixCache(msgspec.Struct, tag=True):
    pass


class LoadAdapter(msgspec.Struct, tag=True):
    adapter: Adapter


class UnloadAdapter(msgspec.Struct, tag=True):
    id: int


class Profile(msgspec.Struct, tag=True):
    folder: str | None  # None starts a trace. A folder stops the trace, which is then written there.


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo
    stats: EngineStats


class Failed(msgspec.Struct, tag=True):
    message: str


class StepReport(msgspec.Struct, tag=True):
    outputs: list[Output]
    stats: EngineStats


class AdapterLoaded(msgspec.Struct, tag=True):
    id: int
    error: str | None = None


class Profiled(msgspec.Struct, tag=True):
    trace: str | None = None
    error: str | None = None


Command = Start | Add | Abort | ResetPrefixCache | LoadAdapter | UnloadAdapter | Profile
Report = Ready | Failed | StepReport | AdapterLoaded | Profiled


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


class Frames:
    """Decodes messages from a stream of bytes that may be split anywhere."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])):
            message = self._decoder.decode(buffer[HEADER_BYTES:end])
            del buffer[:end]
            yield message
