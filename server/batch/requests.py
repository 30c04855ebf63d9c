"""Reads the input file a line at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from pagemill.engine.errors import StartupError
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import read_json

EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
# Lines run concurrently, and a resumed run skips some, so routes that change the server are left out.
ROUTES = sorted(BODY_PATHS - {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"})
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Line:
    # A line's index counts from 0, and skips blank lines.
    index: int
    # A line's number counts from 1, as in an editor.
    number: int
    text: str
    # A resumed run recognises the line by this hash of its text and the model.
    digest: int
    # If this is true, the line was too long and `text` is only its start.
    cut: bool

    def parsed(self) -> dict[str, Any]:
        if self.cut:
            raise ApiError(413, "It is longer than --max-body-bytes.", code="body_too_large")
        if _UNDECODED.search(self.text):
            raise ApiError(400, "It is not UTF-8. Save the file as UTF-8.", code="invalid_json_line")
        try:
            request = read_json(self.text)
        except ValueError as error:
            raise ApiError(400, f"It is not valid JSON: {error}.", code="invalid_json_line") from None
        if not isinstance(request, dict):
            raise ApiError(400, "It is not a JSON object.", code="invalid_json_line")
        return request


def route_and_body(request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a line's route and body. A record holds a whole reply, so `stream` is dropped."""
    if not isinstance(request.get("custom_id"), str | int):
        raise ApiError(400, "It needs a custom_id, as a string.", "custom_id", "invalid_request")
    if str(request.get("method") or "POST").upper() != "POST":
        raise ApiError(400, "Its method must be POST.", "method", "invalid_method")
    if (url := request.get("url", "")) not in ROUTES:
        raise ApiError(400, f"Its url must be one of: {', '.join(ROUTES)}.", "url", "invalid_url")
    if not isinstance(body := request.get("body"), dict):
        raise ApiError(400, "It needs a body, as an object.", "body", "invalid_request")
    return url, {name: value for name, value in body.items() if name != "stream"}


class RequestFile:
    """The lines of the input file. Each iteration reads the file from its start."""

    def __init__(self, path: Path, model: str, longest: int) -> None:
        if not path.is_file():
            raise StartupError(f"{path} is not a file. Give -i a file on this machine.")
        self.path, self._longest = path, longest
        self._hash = blake2b(model.encode(errors="surrogatepass") + b"\n", digest_size=8)

    def __iter__(self) -> Iterator[Line]:
        indexes = itertools.count()
        try:
            for number, (text, cut) in enumerate(self._texts(), 1):
                # Concatenated files may have a byte-order mark at the start of any line.
                if text := text.lstrip("\ufeff").strip():
                    digest = self._hash.copy()
                    digest.update(text.encode(errors="surrogatepass"))
                    yield Line(next(indexes), number, text, int.from_bytes(digest.digest()), cut)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"{self.path} cannot be read: {error}.") from None

    def check(self) -> None:
        """Refuses a file that has no valid line, before a model is loaded for it."""
        first = None
        for line in self:
            try:
                route_and_body(line.parsed())
                return
            except ApiError as error:
                first = first or f" Line {line.number}: {error.message}"
        raise StartupError(f"{self.path} holds no request.{first or ''} Write one to a line, as in {EXAMPLE}")

    def _texts(self) -> Iterator[tuple[str, bool]]:
        with self.path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with self.path.open(encoding=encoding, errors="surrogateescape") as file:
            while text := file.readline(self._longest + 1):
                cut = len(text.removesuffix("\n")) > self._longest
                rest = text if cut else ""
                while rest and not rest.endswith("\n"):
                    rest = file.readline(self._longest)
                yield text, cut
