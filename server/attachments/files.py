"""Fetches an attachment, tells from its content what kind of file it is, and lists its pages."""

import hashlib
import re
import threading
from dataclasses import dataclass, replace
from typing import Literal

import PIL.Image

from pagemill.engine.checkpoint.encoding import decoded
from pagemill.engine.ipc.pixels import LruCache
from pagemill.server.attachments import raster
from pagemill.server.attachments.limits import Unusable, check_characters
from pagemill.server.attachments.pages import Job, Page
from pagemill.server.attachments.sources import Sources, scheme_of
from pagemill.server.attachments.worker_client import WorkerClient

# The server decodes these formats itself. The second pattern matches TIFF, AVIF and HEIC, which go to the worker.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
OWN_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM", re.DOTALL)
WORKER_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]|....ftyp(avi[fs]|he[iv].|m[is]f1)", re.DOTALL)
# A PDF's signature may be anywhere in its first PDF_HEAD bytes.
PDF_SIGNATURE, PDF_HEAD = "%PDF-", 1024
IMAGE_FORMATS = "a PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or HEIC image"
# The cache of page lists may hold this many bytes. A page takes about PAGE_BYTES beside its text.
CACHE_BYTES, PAGE_BYTES = 2**26, 128


@dataclass(frozen=True)
class File:
    kind: Literal["image", "pdf", "text"]
    # Only the `LLM` class can pass a Pillow image.
    content: bytes | PIL.Image.Image
    # This is a hash of the request's cache salt. Caches are keyed by it, so timing reveals nothing across salts.
    salt: bytes
    # This is the salt and a hash of the content. It is empty for a Pillow image, which is never cached.
    key: bytes
    pages: list[Page]
    in_worker: bool = False

    @property
    def nbytes(self) -> int:
        return (len(self.content) if isinstance(self.content, bytes) else 0) + _nbytes(self.pages)


class FileReader:
    """It is thread-safe. It caches the worker's lists of pages, since every turn brings its files again."""

    def __init__(self, sources: Sources | None = None) -> None:
        self._sources = sources or Sources()
        self._listed, self._lock = LruCache(CACHE_BYTES, _nbytes), threading.Lock()

    def read(self, source: object, may_be_text: bool, cache_salt: str, deadline: float, worker: WorkerClient) -> File:
        """Decodes no pixels. A download stops at `deadline`, which is a `time.monotonic` value."""
        salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        if isinstance(source, PIL.Image.Image):
            return File("image", source, salt, b"", raster.list_pages(source, FORMATS))
        if not isinstance(source, str) or not source:
            field = "file_data" if may_be_text else "image_url"
            raise Unusable(f"it has no URL in this route's field for one, such as {field}. Send a data URL there")
        content = self._sources.read(source, deadline)
        file = File("image", content, salt, salt + hashlib.sha256(content).digest(), [])
        # Text comes first, since it may begin with "BM" or mention a PDF's signature.
        if may_be_text and (text := _text(content)) is not None:
            # An operator who allows a folder or a host for its images does not mean to publish the keys beside them.
            if scheme_of(source) != "data":
                raise Unusable("the server fetches only images and PDFs. Send a text file as a data URL")
            return replace(file, kind="text", pages=[Page(text=text)])
        if OWN_SIGNATURE.match(content):
            return replace(file, pages=raster.list_pages(content, FORMATS))
        if WORKER_SIGNATURE.match(content):
            return replace(file, pages=self._list_pages(file.key, Job(content, False, []), worker), in_worker=True)
        if PDF_SIGNATURE.encode() in content[:PDF_HEAD]:
            pages = self._list_pages(file.key, Job(content, True, []), worker)
            return replace(file, kind="pdf", pages=pages, in_worker=True)
        if may_be_text:
            raise Unusable(f"it is not {IMAGE_FORMATS}, a PDF or Unicode text. Save it as a PDF, or as text in UTF-8")
        raise Unusable(f"it is not {IMAGE_FORMATS}, or a PDF")

    def _list_pages(self, key: bytes, job: Job, worker: WorkerClient) -> list[Page]:
        with self._lock:
            pages = self._listed.get(key)
        pages = pages or worker.run(job)
        with self._lock:
            self._listed.use(key, pages)
        return pages


def _text(content: bytes) -> str | None:
    """Returns None for a file that is not text. A PDF is not, even if all its bytes are ASCII."""
    try:
        text = decoded(content)
    except UnicodeDecodeError:
        return None
    if "\0" in text or text[:PDF_HEAD].lstrip().startswith(PDF_SIGNATURE):
        return None
    check_characters(len(text))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _nbytes(pages: list[Page]) -> int:
    return sum(PAGE_BYTES + len(page.text.encode()) for page in pages)
