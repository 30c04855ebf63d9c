"""Reads a PDF's text and renders its pages with PDFium. Only the worker process imports this."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pypdfium2
from pypdfium2 import raw

from pagemill.server.attachments.limits import DAMAGED, Unusable, check_characters, check_pages
from pagemill.server.attachments.pages import Page, Pixels

# A page is rendered at this resolution, unless it would then have more than PAGE_PIXELS.
DOTS_PER_INCH, POINTS_PER_INCH, PAGE_PIXELS = 120, 72, 2**21
# PDFium puts this character where a hyphen ended a line.
HYPHEN = "\x02"


def list_pages(content: bytes) -> Iterator[Page]:
    with _opened(content) as document:
        check_pages(len(document))
        characters = 0
        for index in range(len(document)):
            with closing(document[index]) as page:
                width, height = page.get_size()
                # This moves what is typed into a form's fields into the page's text, once the page is loaded again.
                raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
            with closing(document[index]) as page:
                text = page.get_textpage().get_text_bounded()
            characters += len(text)
            check_characters(characters)
            scale = min(DOTS_PER_INCH / POINTS_PER_INCH, math.sqrt(PAGE_PIXELS / (width * height)))
            text = text.replace("\r\n", "\n").replace(HYPHEN, "-\n").strip()
            yield Page(index, math.ceil(width * scale), math.ceil(height * scale), text)


def render(content: bytes, pages: list[Page]) -> Iterator[Pixels]:
    with _opened(content) as document:
        for wanted in pages:
            with closing(document[wanted.index]) as page:
                image = page.render(max(wanted.width / page.get_width(), wanted.height / page.get_height())).to_pil()
            yield Pixels(wanted.width, wanted.height, image.resize((wanted.width, wanted.height)).tobytes())


@contextmanager
def _opened(content: bytes) -> Iterator[pypdfium2.PdfDocument]:
    try:
        with pypdfium2.PdfDocument(content) as document:
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unusable("it is locked with a password. Send an unlocked copy") from None
        raise Unusable(DAMAGED) from None
