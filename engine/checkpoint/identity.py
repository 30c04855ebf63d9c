"""Identifies a set of weights, so that changed files are never mistaken for those that were loaded."""

import hashlib
import re
from pathlib import Path

from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GGUF_INDEX, SINGLE_FILE, indexed_files
from pagemill.engine.options import EngineOptions

COMMIT = re.compile(r"[0-9a-f]{40}")


def adapter_digest(folder: str | Path) -> str:
    """Hashes an adapter's config and weights. Raises OSError."""
    digest = hashlib.sha256()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        with Path(folder, name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def weights_identity(options: EngineOptions) -> str:
    """Identifies the weights that an engine loads: its checkpoint's, and those of an adapter that is merged in."""
    checkpoint, adapter = checkpoint_identity(options.folder), options.merged_adapter
    return f"{checkpoint}+{adapter.digest or adapter_digest(adapter.folder)}" if adapter else checkpoint


def checkpoint_identity(folder: str | Path) -> str:
    """Returns the hub commit, or else a hash of the files' sizes and times. A checkpoint is too large to read twice.

    One commit holds many GGUF models, so the identity of one has its file's name too.
    """
    folder = Path(folder)
    if parts := gguf_parts(folder):
        if commit := hub_commit(parts[0]):
            return f"{commit}/{parts[0].name}"
        files = {part.name: part for part in parts}
    elif hub_commit(folder) == folder.name:
        return folder.name
    else:
        files = {name: folder / name for name in ("config.json", SINGLE_FILE, *map(str, indexed_files(folder)))}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        # The loader reports a file that it needs and cannot read.
        if stamp := file_stamp(path):
            digest.update(repr((name, *stamp)).encode())
    return digest.hexdigest()


def gguf_parts(folder: Path) -> list[Path]:
    """Returns the files of the GGUF model that a folder stands for. Any other folder has none."""
    return [Path(part) for part in read_object(folder / GGUF_INDEX).get("model", [])]


def hub_commit(path: Path) -> str | None:
    """Returns the commit that a file or folder in the hub's cache belongs to."""
    commits = (each.name for each in (path, *path.parents) if each.parent.name == "snapshots")
    return next(filter(COMMIT.fullmatch, commits), None)


def file_stamp(path: Path) -> list[int] | None:
    """Returns a file's size and modification time, or None if it cannot be read."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return [stat.st_size, stat.st_mtime_ns]
