"""Decodes an image, turns it upright and resizes it to whole tokens."""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import PIL.Image
from PIL.Image import Transpose

from pagemill.engine.ipc.messages import EngineInfo, Image
from pagemill.engine.ipc.pixels import RecentImages
from pagemill.engine.models.vision_spec import MOST_ASPECT, VisionSpec
from pagemill.server.images.limits import MAX_PIXELS, Unusable
from pagemill.server.images.sources import Sources

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
ORIENTATION = 0x0112
UPRIGHT = {
    **{2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM, 5: Transpose.TRANSPOSE},
    **{6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90},
}
# Only a few large images are decoded at once, since decoding takes up to 12 bytes per pixel.
LARGE_PIXELS, LARGE_AT_ONCE = 2**22, 2
TOO_MANY_PIXELS = f"it has more than {MAX_PIXELS:,} pixels"


@dataclass(frozen=True)
class Measured:
    """An image whose header has passed the limits."""

    # Only the `LLM` class can pass a Pillow image.
    content: bytes | PIL.Image.Image
    # This spec has the request's own min_pixels and max_pixels.
    spec: VisionSpec
    width: int
    height: int
    tokens: int

    @property
    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 0


class ImageReader:
    """Measures and decodes images. It is thread-safe, and Pillow and hashlib release the GIL."""

    def __init__(self, spec: VisionSpec, sources: Sources, most_images: int) -> None:
        self.spec, self.most_images, self._sources = spec, most_images, sources
        self._recent, self._lock = RecentImages(), threading.Lock()
        self._large = threading.Semaphore(LARGE_AT_ONCE)

    def limit_to(self, info: EngineInfo) -> None:
        """Lowers the largest image size to what the engine has memory for."""
        if 0 < info.max_pixels < self.spec.most_pixels:
            self.spec = self.spec.within(info.max_pixels)

    def measure(self, source: object, deadline: float, min_pixels: int = 0, max_pixels: int = 0) -> Measured:
        """Fetches an image and checks its header. A request may lower the operator's max_pixels, but not raise it."""
        if not isinstance(source, str | PIL.Image.Image) or source == "":
            raise Unusable("it has no URL in this route's field for one, such as image_url. Send a data URL there")
        content = self._sources.read(source, deadline) if isinstance(source, str) else source
        with _opened(content) as image:
            width, height = image.size
        if width * height > MAX_PIXELS:
            raise Unusable(TOO_MANY_PIXELS)
        if not 0 < max(width, height) <= MOST_ASPECT * min(width, height):
            raise Unusable(f"one of its sides is more than {MOST_ASPECT} times as long as the other")
        most = min(max_pixels or self.spec.most_pixels, self.spec.most_pixels)
        spec = replace(self.spec, least_pixels=min(min_pixels or self.spec.least_pixels, most), most_pixels=most)
        rows, columns = spec.grid(height, width)
        if rows * columns > self.spec.most_tokens:
            raise Unusable(f"min_pixels would give it more than {self.spec.most_tokens:,} tokens")
        return Measured(content, spec, width, height, rows * columns)

    def decode(self, measured: Measured, salt: str) -> Image:
        """Returns the image, placed at position 0. The cache is salted, so timing reveals nothing across salts."""
        salted = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        if not isinstance(measured.content, bytes):
            return self._decode(measured, salted)
        areas = f"{measured.spec.least_pixels} {measured.spec.most_pixels}".encode()
        name = salted + hashlib.sha256(measured.content).digest() + areas
        with self._lock:
            image = self._recent.get(name)
        image = image or self._decode(measured, salted)
        with self._lock:
            self._recent.use(name, image)
        return image

    def _decode(self, measured: Measured, salted: bytes) -> Image:
        large = measured.width * measured.height > LARGE_PIXELS
        with self._large if large else nullcontext(), _opened(measured.content) as image:
            image.load()
            image = _upright(_rgb(image), image)
            rows, columns = measured.spec.grid(image.height, image.width)
            size = columns * self.spec.side, rows * self.spec.side
            pixels = image.resize(size, PIL.Image.Resampling.BICUBIC).tobytes()
        key = hashlib.sha256(salted + rows.to_bytes(4))
        key.update(pixels)
        return Image(0, rows, columns, key.digest(), pixels)


@contextmanager
def _opened(content: bytes | PIL.Image.Image) -> Iterator[PIL.Image.Image]:
    """Opens an image at its first frame, reading only the header. Any decoding error becomes `Unusable`."""
    try:
        yield PIL.Image.open(io.BytesIO(content), formats=FORMATS) if isinstance(content, bytes) else content
    except PIL.UnidentifiedImageError:
        raise Unusable("it is not a PNG, JPEG, WebP or GIF file") from None
    except PIL.Image.DecompressionBombError:
        raise Unusable(TOO_MANY_PIXELS) from None
    # Pillow's decoders have no common exception class.
    except Exception:
        raise Unusable("its file is damaged or cut short") from None


def _rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Converts an image to RGB. Transparent pixels become white."""
    # A plain `convert` would clip 16-bit values at 255.
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda value: value / 257 + 0.5).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _upright(image: PIL.Image.Image, original: PIL.Image.Image) -> PIL.Image.Image:
    turn = None
    # Cameras and editors often write broken EXIF data beside valid pixels.
    with suppress(Exception):
        turn = UPRIGHT.get(original.getexif().get(ORIENTATION, 1))
    return image if turn is None else image.transpose(turn)
