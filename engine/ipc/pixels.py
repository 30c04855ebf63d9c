"""Every turn of a conversation brings its images again. Their pixels are decoded, and sent to the engine, only once."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

from pagemill.engine.ipc.messages import Image, Request

RECENT_BYTES = 2**29
ENTRY_BYTES = 512  # An entry takes about this much memory beside its value.

T = TypeVar("T")


class LruCache(Generic[T]):
    """An LRU cache that is bounded by the bytes of its values. It is not thread-safe."""

    def __init__(self, most_bytes: int, size_of: Callable[[T], int]) -> None:
        self._values: OrderedDict[bytes, T] = OrderedDict()
        self._most_bytes, self._size_of, self.nbytes = most_bytes, size_of, 0

    def get(self, name: bytes) -> T | None:
        return self._values.get(name)

    def use(self, name: bytes, value: T) -> None:
        if name not in self._values:
            self._values[name] = value
            self.nbytes += ENTRY_BYTES + self._size_of(value)
        self._values.move_to_end(name)
        while self.nbytes > self._most_bytes:
            self.nbytes -= ENTRY_BYTES + self._size_of(self._values.popitem(last=False)[1])


class RecentImages(LruCache[Image]):
    def __init__(self, most_bytes: int = RECENT_BYTES) -> None:
        super().__init__(most_bytes, lambda image: len(image.pixels))


class SentImages(RecentImages):
    """Mirrors which images the engine already has.

    The server and the engine each have an instance. Both `note` the same requests in order, so they hold the same
    images.
    """

    def without_sent_pixels(self, request: Request) -> Request:
        if not request.images:
            return request
        images = [replace(image, pixels=b"") if self.get(image.key) else image for image in request.images]
        return replace(request, images=images)

    def with_pixels(self, request: Request) -> Request:
        if not request.images:
            return request
        images = [replace(image, pixels=(self.get(image.key) or image).pixels) for image in request.images]
        return replace(request, images=images)

    def note(self, requests: list[Request]) -> None:
        for request in requests:
            for image in request.images:
                self.use(image.key, image)
