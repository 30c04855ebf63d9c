"""Decodes image files with Pillow: it lists their pages, and turns each upright and into RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import PIL.Image
from PIL.Image import Transpose
from PIL.ImageSequence import Iterator as Frames

from pagemill.server.attachments.limits import DAMAGED, MAX_PIXELS, TOO_MANY_PIXELS, Unusable, check_pages
from pagemill.server.attachments.pages import Page, Pixels

# These are the EXIF and TIFF tags for the orientation, and for the kind of a frame, which is odd for a thumbnail.
ORIENTATION, SUBFILE_TYPE = 0x0112, 0x00FE
UPRIGHT = {
    **{2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM, 5: Transpose.TRANSPOSE},
    **{6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90},
}
SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)
# A TIFF's two resolutions are believed if they differ by no more than this factor.
MAX_STRETCH = 4


def list_pages(content: bytes | PIL.Image.Image, formats: tuple[str, ...]) -> list[Page]:
    """Reads only headers. Every page of a TIFF counts, and only the first frame of an animation."""
    with _opened(content, formats) as image:
        if image.format != "TIFF":
            return [_page(image)]
        pages: list[Page] = []
        for frame in Frames(image):
            check_pages(frame.tell() + 1)
            if not (pages and frame.getexif().get(SUBFILE_TYPE, 0) & 1):
                pages.append(_page(frame))
        return pages


def render(content: bytes | PIL.Image.Image, formats: tuple[str, ...], pages: list[Page]) -> Iterator[Pixels]:
    """Yields each page at the size that it states. The sides are swapped if turning the image upright swaps them."""
    with _opened(content, formats) as image:
        for page in pages:
            image.seek(page.index)
            image.load()
            rgb, size = _rgb(image), (page.width, page.height)
            if (turn := _turn(image)) is not None:
                rgb = rgb.transpose(turn)
            if turn in SIDEWAYS:
                size = page.height, page.width
            yield Pixels(*size, rgb.resize(size, PIL.Image.Resampling.BICUBIC).tobytes())


@contextmanager
def _opened(content: bytes | PIL.Image.Image, formats: tuple[str, ...]) -> Iterator[PIL.Image.Image]:
    """Opens a file, reading only its header. Any decoding error becomes `Unusable`."""
    try:
        if isinstance(content, bytes):
            yield PIL.Image.open(io.BytesIO(content), formats=formats)
        else:
            frame = content.tell()
            yield content
            content.seek(frame)
    except Unusable:
        raise
    except PIL.Image.DecompressionBombError:
        raise Unusable(TOO_MANY_PIXELS) from None
    # Pillow's decoders have no common exception class.
    except Exception:
        raise Unusable(DAMAGED) from None


def _page(image: PIL.Image.Image) -> Page:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise Unusable(TOO_MANY_PIXELS)
    if image.format == "TIFF":
        # A fax's pixels are about twice as tall as they are wide.
        across, down = map(float, image.info.get("dpi", (1, 1)))
        if 0 < max(across, down) <= MAX_STRETCH * min(across, down):
            height = round(height * across / down)
    return Page(image.tell(), width, height)


def _rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Converts an image to RGB. Transparent pixels become white."""
    # A plain `convert` would clip values of more than 8 bits at 255.
    if image.mode.startswith("I;16"):
        transparent = image.info.get("transparency")
        greys = [255 if value == transparent else round(value / 257) for value in range(2**16)]
        return image.convert("I").point(greys, "L").convert("RGB")
    # Floats and 32-bit integers have no fixed range, so the image's own is used.
    if image.mode in ("I", "F"):
        floats = image.convert("F")
        low, high = floats.getextrema()
        assert isinstance(low, float) and isinstance(high, float)
        scale = 255 / (high - low or 1)
        return floats.point(lambda value: (value - low) * scale + 0.5).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _turn(image: PIL.Image.Image) -> Transpose | None:
    # Cameras and editors often write broken EXIF data beside valid pixels.
    with suppress(Exception):
        return UPRIGHT.get(image.getexif().get(ORIENTATION, 1))
    return None
