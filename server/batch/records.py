"""The output file, which is also all that a later run needs in order to go on.

A record is appended as soon as it is ready, so a long reply holds up no other and an interruption loses none. Its id
has its line's index and digest. At the end the file is put in the order of the input.
"""

import fcntl
import os
import re
import shutil
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from pagemill.engine.errors import StartupError
from pagemill.server.batch.requests import Line

OPENING = b'{"id":"batch_req_'
ABSENT = -1


class _Record(msgspec.Struct):
    id: str
    error: dict[str, Any] | None


class RecordFile:
    """Holds 16 bytes for each line. The failures of earlier runs count as absent, so they are tried again."""

    def __init__(self, path: Path, lines: Iterable[Line]) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a file. Give -o a file, which a later run can go on with.")
        self.path = path.resolve()
        self._digests = array("Q", (line.digest for line in lines))
        self._offsets = array("q", [ABSENT]) * len(self._digests)
        self._file = _locked(self.path)
        try:
            self._read()
        except BaseException:
            self.close()
            raise
        self.total = len(self._offsets)
        self.done, self.failed = self.total - self._offsets.count(ABSENT), 0

    def lacks(self, line: Line) -> bool:
        if line.index >= self.total or line.digest != self._digests[line.index]:
            raise StartupError(f"The input changed while it was being read, at line {line.number}.")
        return self._offsets[line.index] == ABSENT

    def add(self, line: Line, custom_id: Any, response: dict[str, Any], error: dict[str, Any] | None) -> None:
        record = {"id": f"batch_req_{line.index}_{line.digest:016x}", "custom_id": custom_id}
        offset = self._file.tell()
        self._file.write(msgspec.json.encode(record | {"response": response, "error": error}) + b"\n")
        self._file.flush()
        self._offsets[line.index] = offset
        self.done += 1
        self.failed += error is not None

    def tidy(self) -> None:
        """Leaves the records that count, in order. An interruption leaves the file as it was."""
        draft = self.path.with_name(f".{self.path.name}.tmp")
        ordered = _locked(draft)
        try:
            shutil.copymode(self.path, draft)
            ordered.truncate(0)
            ordered.seek(0)
            for index, offset in enumerate(self._offsets):
                if offset != ABSENT:
                    self._file.seek(offset)
                    self._offsets[index] = ordered.tell()
                    ordered.write(self._file.readline())
            ordered.flush()
            os.fsync(ordered.fileno())
            draft.replace(self.path)
            self._file, ordered = ordered, self._file
        finally:
            draft.unlink(missing_ok=True)
            ordered.close()

    def close(self) -> None:
        self._file.close()

    def _read(self) -> None:
        self._file.seek(0)
        offset = 0
        for number, text in enumerate(self._file, 1):
            torn = not text.endswith(b"\n") and OPENING.startswith(text.rstrip(b"\0")[: len(OPENING)])
            if text.strip() and not torn:
                self._take(text, offset, number)
            offset += len(text)

    def _take(self, text: bytes, offset: int, number: int) -> None:
        advice = "It is left as it is: remove it, or give -o another name."
        try:
            record = msgspec.json.decode(text, type=_Record)
        except ValueError:
            record = _Record("", None)
        if not (found := re.fullmatch(r"batch_req_(\d{1,18})_([0-9a-f]{16})", record.id)):
            raise StartupError(f"Line {number} of {self.path} was not written by run-batch. {advice}")
        if record.error is None:
            index = int(found[1])
            if index >= len(self._digests) or self._digests[index] != int(found[2], 16):
                raise StartupError(f"Line {number} of {self.path} answers another input, or another model. {advice}")
            self._offsets[index] = offset


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"Another run is writing {path}. Wait for it, or give -o another name.") from None
    return file
