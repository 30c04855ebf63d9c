"""The output file, which also holds all that a later run needs in order to resume.

A record is appended as soon as it is ready, so a long reply delays no other and an interruption loses none. Its id has
the input line's index and digest, and it names the weights that answered. At the end, the file is sorted into the order
of the input.
"""

import fcntl
import os
import re
import shutil
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from pagemill.engine.errors import StartupError
from pagemill.engine.options import EngineOptions
from pagemill.server.batch.requests import Line
from pagemill.server.names import ServedNames

OPENING = b'{"id":"batch_req_'
ABSENT = -1
ADVICE = "It is left as it is: remove it, or give -o another name."


class Weights(msgspec.Struct, frozen=True):
    """Identifies the weights that answered a line. A resumed run must use the same weights."""

    # This is the model's name in the reply.
    model: str
    # This is the hub commit, or a hash of the files' sizes and modification times.
    checkpoint: str
    # This is the digest of the LoRA adapter, if one was used.
    adapter: str | None
    quantization: str | None
    # The dtype is "auto" only in a check before the engine has chosen one.
    dtype: str

    def difference(self, now: "Weights") -> str | None:
        if self.checkpoint != now.checkpoint:
            return "other weights: the model's commit, or the sizes or times of its files, have changed"
        if self.adapter != now.adapter:
            return f"other weights: {self.model!r} is not the adapter that it was"
        if self.quantization != now.quantization:
            return f"--quantization {self.quantization or 'none'}, and this run has {now.quantization or 'none'}"
        if now.dtype not in ("auto", self.dtype):
            return f"--dtype {self.dtype}, and this run has {now.dtype}"
        return None


def weights_of(options: EngineOptions, names: ServedNames, checkpoint: str, dtype: str, model: str) -> Weights:
    served = names.adapters.get(model)
    adapter = served.weights.digest if served else None
    if options.load_format == "dummy":
        checkpoint = "dummy"
    return Weights(model, checkpoint, adapter, options.quantization, dtype)


class _Ending(msgspec.Struct):
    """The fields in which the three APIs say why a reply or one of its choices ended."""

    choices: list["_Ending"] = []
    finish_reason: str | None = None
    stop_reason: Any = None
    status: str | None = None

    @property
    def cut(self) -> bool:
        if self.choices:
            return any(choice.finish_reason == "length" for choice in self.choices)
        return self.status == "incomplete" or self.stop_reason in ("max_tokens", "model_context_window_exceeded")


class _Response(msgspec.Struct):
    body: _Ending | None = None


class _Record(msgspec.Struct):
    id: str
    error: dict[str, Any] | None
    response: _Response | None = None
    weights: Weights | None = None  # Records of earlier releases do not name their weights.

    @property
    def cut(self) -> bool:
        return bool(self.response and self.response.body and self.response.body.cut)


class RecordFile:
    """Indexes the output file with 16 bytes of memory per line. Lines that failed in earlier runs are retried."""

    def __init__(self, path: Path, lines: Iterable[Line]) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a file. Give -o a file, which a later run can go on with.")
        self.path = path.resolve()
        self._digests = array("Q", (line.digest for line in lines))
        self._offsets = array("q", [ABSENT]) * len(self._digests)
        # This counts the replies that reached a token limit.
        self.cut = 0
        # This maps the weights that earlier runs used to the first line of the output that names them.
        self.earlier_weights: dict[Weights, int] = {}
        self._file = _locked(self.path)
        try:
            self._read()
        except BaseException:
            self.close()
            raise
        self.total = len(self._offsets)
        self.done, self.failed = self.total - self._offsets.count(ABSENT), 0

    def is_pending(self, line: Line) -> bool:
        if line.index >= self.total or line.digest != self._digests[line.index]:
            raise StartupError(f"The input changed while it was being read, at line {line.number}.")
        return self._offsets[line.index] == ABSENT

    def check_weights(self, identify: Callable[[str], Weights]) -> None:
        """Refuses to resume with other weights. `identify` returns this run's weights for a model name."""
        for earlier, number in self.earlier_weights.items():
            if difference := earlier.difference(identify(earlier.model)):
                raise StartupError(f"Line {number} of {self.path} was answered with {difference}. {ADVICE}")

    def add(
        self, line: Line, custom_id: Any, response: dict[str, Any], error: dict[str, Any] | None, weights: Weights
    ) -> None:
        record = {"id": f"batch_req_{line.index}_{line.digest:016x}", "custom_id": custom_id}
        text = msgspec.json.encode(record | {"response": response, "error": error, "weights": weights})
        offset = self._file.tell()
        self._file.write(text + b"\n")
        self._file.flush()
        self._offsets[line.index] = offset
        self.done += 1
        self.failed += error is not None
        self.cut += msgspec.json.decode(text, type=_Record).cut

    def compact(self) -> None:
        """Atomically rewrites the file with one record per answered line, in the order of the input."""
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
        try:
            record = msgspec.json.decode(text, type=_Record)
        except ValueError:
            record = _Record("", None)
        if not (found := re.fullmatch(r"batch_req_(\d{1,18})_([0-9a-f]{16})", record.id)):
            raise StartupError(f"Line {number} of {self.path} was not written by run-batch. Give -o another name.")
        if record.error is None:
            index = int(found[1])
            if index >= len(self._digests) or self._digests[index] != int(found[2], 16):
                raise StartupError(f"Line {number} of {self.path} answers another input, or another model. {ADVICE}")
            self._offsets[index] = offset
            self.cut += record.cut
            if record.weights:
                self.earlier_weights.setdefault(record.weights, number)


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"Another run is writing {path}. Wait for it, or give -o another name.") from None
    return file
