"""Reads the bytes behind an attachment's URL. Only the hosts and the folder that the operator has allowed are read."""

import asyncio
import base64
import os
import re
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from yarl import URL

from pagemill.server.attachments import limits
from pagemill.server.attachments.hosts import check_thread
from pagemill.server.attachments.limits import Unusable, check_bytes

BASE64_HEADER = re.compile(r";\s*base64\s*\Z", re.IGNORECASE)
BASE64_DIGIT = re.compile(r"[\w+/-]")
REDIRECTS = (301, 302, 303, 307, 308)
# Many hosts refuse a client without a User-Agent. Compression is refused because it would hide a file's size.
HEADERS = {
    "User-Agent": "pagemill",
    "Accept": "image/png,image/jpeg,image/webp,image/gif,*/*;q=0.5",
    "Accept-Encoding": "identity",
}


@dataclass(frozen=True)
class Sources:
    # Each allowed domain is `host` or `host:port`, in lower case.
    domains: frozenset[str] = frozenset()
    # The allowed folder is an absolute path with its links resolved.
    folder: Path | None = None

    def read(self, url: str, deadline: float) -> bytes:
        """Returns the file's bytes. A download stops at `deadline`, which is a `time.monotonic` value."""
        url, scheme = url.strip(), scheme_of(url)
        try:
            if scheme == "data":
                return _inline(url)
            if scheme == "file":
                return self._file(URL(url))
            if scheme in ("http", "https"):
                check_thread(self._listed_host(URL(url), "its host"))
                return self._download(URL(url), deadline)
        except ValueError:
            raise Unusable("its base64 is broken" if scheme == "data" else "its URL is malformed") from None
        raise Unusable("it is not given as a URL. Send a data URL, such as data:image/png;base64,iVBOR")

    def _file(self, url: URL) -> bytes:
        if self.folder is None:
            raise Unusable("the server reads no files. Send a data URL, or set --allowed-local-media-path")
        path = Path(os.path.realpath(url.path))
        if url.host not in (None, "localhost") or not url.path.startswith("/") or not path.is_relative_to(self.folder):
            raise Unusable("its file is outside --allowed-local-media-path. Send a data URL")
        try:
            with open(path, "rb", opener=lambda *how: os.open(how[0], how[1] | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                if not stat.S_ISREG((about := os.fstat(file.fileno())).st_mode):
                    raise Unusable("it is not a regular file")
                check_bytes(about.st_size)
                return file.read(about.st_size)
        except OSError as error:
            raise Unusable(f"its file cannot be read ({error.strerror})") from None

    def _listed_host(self, url: URL, subject: str) -> str:
        """Returns the entry of `domains` that allows the URL. `subject` names the host in the error if none does."""
        if not self.domains:
            raise Unusable("the server fetches no URLs. Send a data URL, or set --allowed-media-domains")
        names = {name for host in (url.host, url.raw_host) if host for name in (host, f"{host}:{url.port}")}
        if url.scheme not in ("http", "https") or self.domains.isdisjoint(names):
            raise Unusable(f"{subject} is not in --allowed-media-domains. Send a data URL, or add the host")
        return min(self.domains & names)

    def _download(self, url: URL, deadline: float) -> bytes:
        # aiohttp is slow to import, and most servers never download a file.
        import aiohttp

        async def follow(url: URL) -> bytes:
            async with asyncio.timeout(seconds), aiohttp.ClientSession(headers=HEADERS, auto_decompress=False) as http:
                for _ in range(1 + limits.MAX_REDIRECTS):
                    async with http.get(url, allow_redirects=False) as reply:
                        if reply.status in REDIRECTS and "Location" in reply.headers:
                            url = url.join(URL(reply.headers["Location"]))
                            self._listed_host(url, "a host that it redirects to")
                            continue
                        if reply.status != 200:
                            raise Unusable(f"its host answered with HTTP {reply.status}")
                        check_bytes(reply.content_length or 0)
                        data = bytearray()
                        async for piece in reply.content.iter_any():
                            data += piece
                            check_bytes(len(data))
                        return bytes(data)
            raise Unusable(f"it redirects more than {limits.MAX_REDIRECTS} times")

        if (seconds := min(limits.FETCH_SECONDS, deadline - time.monotonic())) <= 0:
            raise Unusable("the request's other downloads took too long")
        try:
            # The calling thread may already run an event loop, as a notebook's does.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, follow(url)).result()
        except TimeoutError:
            raise Unusable("its download took too long") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unusable(f"its download failed ({type(error).__name__})") from None


def scheme_of(url: str) -> str:
    return url.lstrip()[:8].partition(":")[0].lower()


def _inline(url: str) -> bytes:
    """Decodes a data URL as the Fetch standard does, and ignores its media type.

    Unlike the standard, this takes URL-safe base64, and keeps a "#" in a payload that is not base64.
    """
    header, comma, payload = url.partition(",")
    if not comma:
        raise Unusable("its data URL has no comma before the data")
    check_bytes(len(payload) * 2 // 3)
    if BASE64_HEADER.search(header[-256:]):
        digits, _, rest = unquote(payload.partition("#")[0]).partition("=")
        # Python would ignore whatever follows the padding, and so lose part of the file.
        if BASE64_DIGIT.search(rest):
            raise ValueError
        data = base64.urlsafe_b64decode(digits + "==")
    else:
        data = unquote_to_bytes(payload)
    check_bytes(len(data))
    return data
