"""The tier on disk. An entry is a file with its blocks, and then a CRC-32 of its own name and those blocks.

Other ranks and servers may use the same folder at the same time. A file appears whole or not at all, its name decides
its content, and its modification time is that of its last use. So they need no lock, and share one LRU order.
"""

import logging
import os
import re
import shutil
import stat
import tempfile
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pagemill.engine.offloading.host import Miss

CHECKSUM_BYTES = 4
OUR_FILES = re.compile(r"[0-9a-f]+\.\d+\.kv|partial-\w+\.kv")
# To find the files of others, the folder is listed again after this long, or after writing this share of the limit.
RESCAN_SECONDS, RESCAN_SHARE = 10, 1 / 64
LEFT_FREE_BYTES = 2**29  # The tier never takes the last of a file system's space.


class File(NamedTuple):
    size: int
    used_at: int


def private_folder(parent: str | Path) -> Path:
    """Returns this user's folder within `parent`, which no other user can read or write. Raises OSError."""
    folder = Path(parent).expanduser().resolve() / f"pagemill-{os.geteuid()}"
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)
    return folder


class DiskTier:
    """It has the methods of `HostTier`. Any thread may read it, and only one may change it."""

    def __init__(self, parent: str | Path, limit: int, block_bytes: int, rank: int = 0, ranks: int = 1) -> None:
        self._folder, self._limit, self._block_bytes = private_folder(parent), limit, block_bytes
        self._rank, self._ranks = rank, ranks
        self.capacity = limit // ranks // (block_bytes + CHECKSUM_BYTES)
        self.used_bytes = 0  # This counts the whole folder.
        self._files: OrderedDict[str, File] = OrderedDict()  # The least recently used file comes first.
        self._room = limit  # This is the limit, or less if the file system is nearly full.
        self._warned = False
        self._scan()
        self._evict(0)

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._files

    def read(self, key: bytes, count: int) -> Iterator[np.ndarray]:
        name, block = self._name(key), np.empty(self._block_bytes, np.uint8)
        checksum = zlib.crc32(name.encode())
        try:
            with open(self._folder / name, "rb") as file:
                for _ in range(count):
                    if file.readinto(block.data) != self._block_bytes:
                        break
                    checksum = zlib.crc32(block.data, checksum)
                    yield block
                else:
                    if file.read(CHECKSUM_BYTES + 1) == checksum.to_bytes(CHECKSUM_BYTES):
                        return
        except OSError:
            pass
        with suppress(OSError):
            os.unlink(self._folder / name)
        raise Miss

    def has_room_for(self, blocks: int) -> bool:
        try:
            # The folder is made again if it has been deleted.
            private_folder(self._folder.parent)
            if time.monotonic() - self._scanned_at > RESCAN_SECONDS:
                self._scan()
            free = shutil.disk_usage(self._folder).free
        except OSError as error:
            self._warn(str(error))
            return False
        self._room = min(self._limit, self.used_bytes + free - LEFT_FREE_BYTES)
        fits = blocks * self._ranks * (self._block_bytes + CHECKSUM_BYTES) <= self._room
        if not fits and blocks <= self.capacity:
            self._warn("its disk is nearly full")
        return fits

    def write(self, key: bytes, count: int, blocks: Iterable[np.ndarray]) -> None:
        """Raises `Miss` if the file cannot be written. There is no fsync, since the checksum reveals a torn file."""
        name, size = self._name(key), count * self._block_bytes + CHECKSUM_BYTES
        checksum = zlib.crc32(name.encode())
        try:
            if self._written + size > RESCAN_SHARE * self._limit:
                self._scan()
            self._evict(size)
            descriptor, partial = tempfile.mkstemp(".kv", "partial-", self._folder)
            try:
                with open(descriptor, "wb") as file:
                    for block in blocks:
                        checksum = zlib.crc32(block.data, checksum)
                        file.write(block.data)
                    file.write(checksum.to_bytes(CHECKSUM_BYTES))
                os.replace(partial, self._folder / name)
            except BaseException:
                Path(partial).unlink(missing_ok=True)
                raise
        except OSError as error:
            self._warn(str(error))
            raise Miss from None
        self._written += size
        self.touch(key)

    def touch(self, key: bytes) -> bool:
        name, now = self._name(key), time.time_ns()
        try:
            os.utime(self._folder / name, ns=(now, now))
        except OSError:
            self._forget(name)
            return False
        return self._record(name, self._stat(name))

    def discard(self, key: bytes) -> None:
        self._remove(self._name(key))

    def clear(self) -> None:
        with suppress(OSError):
            self._scan()
        for name in list(self._files):
            self._remove(name)

    def _name(self, key: bytes) -> str:
        return f"{key.hex()}.{self._rank}.kv"

    def _scan(self) -> None:
        names = set(os.listdir(self._folder))
        for name in self._files.keys() - names:
            self._forget(name)
        new = [(self._stat(name), name) for name in names - self._files.keys() if OUR_FILES.fullmatch(name)]
        for file, name in sorted(new, key=lambda pair: pair[0].used_at if pair[0] else 0):
            self._record(name, file)
        self._scanned_at, self._written = time.monotonic(), 0

    def _evict(self, size: int) -> None:
        """Makes room for `size` more bytes. A file that another process has used meanwhile gets a second chance."""
        while self._files and self.used_bytes + size > self._room:
            name, known = next(iter(self._files.items()))
            file = self._stat(name)
            if file and file.used_at > known.used_at:
                self._record(name, file)
            else:
                self._remove(name)

    def _stat(self, name: str) -> File | None:
        try:
            status = os.stat(self._folder / name)
        except OSError:
            return None
        return File(status.st_size, status.st_mtime_ns)

    def _record(self, name: str, file: File | None) -> bool:
        """Records a file as the most recently used, or as gone. Returns whether it exists."""
        if file is None:
            self._forget(name)
            return False
        self.used_bytes += file.size - self._files.get(name, File(0, 0)).size
        self._files[name] = file
        self._files.move_to_end(name)
        return True

    def _remove(self, name: str) -> None:
        self._forget(name)
        with suppress(OSError):
            os.unlink(self._folder / name)

    def _forget(self, name: str) -> None:
        self.used_bytes -= self._files.pop(name, File(0, 0)).size

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("pagemill").warning("A prefix was not saved in --prefix-cache-dir: %s.", cause)
