"""Chooses the size at which the model sees an image or a page, and gets its pixels at that size."""

import hashlib
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace

from pagemill.engine.ipc.messages import EngineInfo, Image
from pagemill.engine.ipc.pixels import RecentImages
from pagemill.engine.models.vision_spec import MOST_ASPECT, VisionSpec
from pagemill.server.attachments import raster
from pagemill.server.attachments.files import FORMATS, File
from pagemill.server.attachments.limits import Unusable
from pagemill.server.attachments.pages import Job, Page, Pixels
from pagemill.server.attachments.worker_client import WorkerClient

# The vision tower's time is quadratic in an image's area, so a CPU gets no more pixels than this by default.
CPU_PIXELS = 2**20
# Only a few large images are decoded at once, since decoding takes up to 12 bytes per pixel.
LARGE_PIXELS, LARGE_AT_ONCE = 2**22, 2


@dataclass(frozen=True)
class Measured:
    """A page that has passed the limits, with the rows and columns of tokens that it is resized to."""

    page: Page
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageReader:
    """Measures and decodes images. It is thread-safe, and Pillow and hashlib release the GIL."""

    def __init__(self, spec: VisionSpec, most_images: int, max_pixels_given: bool = False) -> None:
        self.spec, self.most_images, self._max_pixels_given = spec, most_images, max_pixels_given
        # A request that sets no max_pixels gets this. One that does may go as high as `spec.most_pixels`.
        self.default_pixels = spec.most_pixels
        self._recent, self._lock = RecentImages(), threading.Lock()
        self._large = threading.Semaphore(LARGE_AT_ONCE)

    def limit_to(self, info: EngineInfo) -> None:
        """Lowers the largest size to what the engine has memory for, and the default one to half its context."""
        if 0 < info.max_pixels < self.spec.most_pixels:
            self.spec = self.spec.within(info.max_pixels)
        pixels = self.spec.most_pixels
        if not self._max_pixels_given:
            pixels = min(pixels, info.max_model_len // 2 * self.spec.side**2)
            if info.device == "cpu":
                pixels = min(pixels, CPU_PIXELS)
        self.default_pixels = max(pixels, self.spec.least_pixels)

    def measure(self, page: Page, min_pixels: int = 0, max_pixels: int = 0) -> Measured:
        if not 0 < max(page.width, page.height) <= MOST_ASPECT * min(page.width, page.height):
            raise Unusable(f"one of its sides is more than {MOST_ASPECT} times as long as the other")
        most = min(max_pixels or max(self.default_pixels, min_pixels), self.spec.most_pixels)
        spec = replace(self.spec, least_pixels=min(min_pixels or self.spec.least_pixels, most), most_pixels=most)
        rows, columns = spec.grid(page.height, page.width)
        if rows * columns > self.spec.most_tokens:
            raise Unusable(f"min_pixels would give it more than {self.spec.most_tokens:,} tokens")
        return Measured(page, rows, columns)

    def decode(self, file: File, pages: list[Measured], worker: WorkerClient) -> list[Image]:
        """Returns the pages' images, each placed at position 0. Only those that are not cached are decoded."""
        if not file.key:
            return self._decode(file, pages, worker)
        named = {file.key + f"{each.page.index} {each.rows} {each.columns}".encode(): each for each in pages}
        with self._lock:
            images = {name: image for name in named if (image := self._recent.get(name))}
        if missing := [name for name in named if name not in images]:
            images.update(zip(missing, self._decode(file, [named[name] for name in missing], worker)))
        with self._lock:
            for name in named:
                self._recent.use(name, images[name])
        return [images[name] for name in named]

    def _decode(self, file: File, pages: list[Measured], worker: WorkerClient) -> list[Image]:
        side = self.spec.side
        wanted = [Page(each.page.index, each.columns * side, each.rows * side) for each in pages]
        if file.in_worker:
            assert isinstance(file.content, bytes)
            decoded = worker.run(Job(file.content, file.kind == "pdf", wanted))
        else:
            large = pages[0].page.width * pages[0].page.height > LARGE_PIXELS
            with self._large if large else nullcontext():
                decoded = list(raster.render(file.content, FORMATS, wanted))
        return [self._image(pixels, file.salt) for pixels in decoded]

    def _image(self, pixels: Pixels, salt: bytes) -> Image:
        rows, columns = pixels.height // self.spec.side, pixels.width // self.spec.side
        key = hashlib.sha256(salt + rows.to_bytes(4))
        key.update(pixels.rgb)
        return Image(0, rows, columns, key.digest(), pixels.rgb)
