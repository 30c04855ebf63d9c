"""Every turn of a conversation brings its images again. Their pixels are decoded, and sent to the engine, only once."""

from collections import OrderedDict
from dataclasses import replace

from pagemill.engine.ipc.messages import Image, Request

RECENT_BYTES = 2**29
ENTRY_BYTES = 512  # An entry takes about this much memory beside its pixels.


class RecentImages:
    """An LRU cache of decoded images. It is not thread-safe."""

    def __init__(self, most_bytes: int = RECENT_BYTES) -> None:
        self._images: OrderedDict[bytes, Image] = OrderedDict()
        self._most_bytes, self.nbytes = most_bytes, 0

    def get(self, name: bytes) -> Image | None:
        return self._images.get(name)

    def use(self, name: bytes, image: Image) -> None:
        if name not in self._images:
            self._images[name] = image
            self.nbytes += ENTRY_BYTES + len(image.pixels)
        self._images.move_to_end(name)
        while self.nbytes > self._most_bytes:
            self.nbytes -= ENTRY_BYTES + len(self._images.popitem(last=False)[1].pixels)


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
