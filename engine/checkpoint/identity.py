"""Identifies a set of weights, so that changed files are never mistaken for those that were loaded."""

import hashlib
import re
from pathlib import Path

from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SINGLE_FILE, indexed_files

COMMIT = re.compile(r"[0-9a-f]{40}")


def adapter_digest(folder: str | Path) -> str:
    """Hashes an adapter's config and weights. Raises OSError."""
    digest = hashlib.sha256()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        with Path(folder, name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def checkpoint_identity(folder: str | Path) -> str:
    """Returns the hub commit, or else a hash of the files' sizes and times. A checkpoint is too large to read twice."""
    folder = Path(folder)
    if folder.parent.name == "snapshots" and COMMIT.fullmatch(folder.name):
        return folder.name
    digest = hashlib.sha256()
    for name in sorted({"config.json", SINGLE_FILE, *map(str, indexed_files(folder))}):
        try:
            stat = (folder / name).stat()
        except (OSError, ValueError):
            # The loader reports a file that it needs and cannot read.
            continue
        digest.update(repr((name, stat.st_size, stat.st_mtime_ns)).encode())
    return digest.hexdigest()
