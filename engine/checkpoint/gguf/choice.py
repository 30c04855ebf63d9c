"""Chooses a model's GGUF files from a repository or a folder. A tag such as Q4_K_M means what it does in llama.cpp."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pagemill.engine.checkpoint.files import only_gguf
from pagemill.engine.errors import StartupError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
NOT_A_MODEL = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# This matches the last word of a file's name if that gives its type, such as UD-Q4_K_XL or BF16.
TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:I?Q|B?F|[A-Z]{2}FP)(\d+)\w*)$", re.IGNORECASE)
# The tower is held in 16 bits, so a narrower file would lose precision and save no memory.
TOWER_TAGS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class GgufFiles:
    # These are the parts of a split model, or else its one file.
    model: list[Path]
    mmproj: Path | None = None
    # This is read only if the model has no MTP head of its own.
    mtp: Path | None = None
    # These sampling defaults override the file's.
    sampling: dict[str, Any] = field(default_factory=dict)
    is_drafter: bool = False  # If this is true, the model must be a block drafter.


def local_files(model: str) -> GgufFiles | None:
    """Returns the files that FILE, FOLDER or FOLDER:TAG names, or None if `model` names no GGUF on this machine."""
    # Links are not resolved, since a file in the hub's cache is a link to a blob with no neighbours.
    path = Path(os.path.abspath(os.path.expanduser(model)))
    # Ollama's blobs have no suffix.
    if os.path.isfile(path) and (path.suffix.lower() == ".gguf" or path.name.startswith("sha256-")):
        # A repository keeps the parts of a split model in a folder that is named after its tag.
        root = path.parent.parent if path.parent.name.upper() == _tag(path.name) else path.parent
        return _with_side_files(root, path.relative_to(root).as_posix(), _listing(root))
    folder, tag = str(path), ""
    if not os.path.isdir(folder):
        folder, _, tag = folder.rpartition(":")
    if os.path.isdir(folder) and (tag or only_gguf(glob.glob("*", root_dir=folder))):
        return choose_files(model, Path(folder), _listing(Path(folder)), tag)
    return None


def choose_files(model: str, root: Path, names: Iterable[str], tag: str) -> GgufFiles:
    """`names` lists the files under `root`, which need not be there yet. `model` is the name for messages."""
    names = sorted(name for name in names if name.lower().endswith(".gguf"))
    models = [name for name in names if _is_model(name) and _parts(name)[0] == name]
    for wanted in [tag] if tag else DEFAULT_TAGS:
        pattern = re.compile(rf"(^|[-./]){re.escape(wanted)}([-.]|$)", re.IGNORECASE)
        if name := next(filter(pattern.search, models), None):
            return _with_side_files(root, name, names)
    if not models:
        raise StartupError(f"{model} has no GGUF file of a model. Check the name, or leave out the tag.")
    if tag:
        offered = dict.fromkeys(_tag(name) or PurePosixPath(name).name for name in models)
        raise StartupError(f"{model} matches no GGUF file. These tags do: {', '.join(offered)}.")
    return _with_side_files(root, models[0], names)


def _with_side_files(root: Path, model: str, names: list[str]) -> GgufFiles:
    others = {_title(name) for name in names if _is_model(name)} - {_title(model)}
    # A folder may hold several models, so a side file that has another one's name is left alone.
    sides = [name for name in names if not _is_model(name) and _title(name) not in others - {""}]

    def nearness(name: str) -> tuple[bool, bool]:
        return _title(name) != _title(model), PurePosixPath(name).parent != PurePosixPath(model).parent

    def tower_rank(name: str) -> tuple[Any, ...]:
        return *nearness(name), *(_tag(name) != tag for tag in TOWER_TAGS)

    def mtp_rank(name: str) -> tuple[Any, ...]:
        return *nearness(name), _tag(name) != _tag(model), abs(_bits(name) - _bits(model))

    mmproj = min((name for name in sides if "mmproj" in PurePosixPath(name).name), key=tower_rank, default=None)
    mtp = min((name for name in sides if "mtp-" in PurePosixPath(name).name), key=mtp_rank, default=None)
    return GgufFiles(
        [root / part for part in _parts(model)], root / mmproj if mmproj else None, root / mtp if mtp else None
    )


def _listing(root: Path) -> list[str]:
    """Lists the GGUF files in a folder, and in the folders that a repository has for a tag or for MTP heads."""
    nested = [name for name in glob.glob("*/*.gguf", root_dir=root) if _is_variant(PurePosixPath(name).parent.name)]
    return sorted(glob.glob("*.gguf", root_dir=root) + nested)


def _is_variant(folder: str) -> bool:
    return folder.upper() in ("MTP", _tag(f"{folder}.gguf"))


def _is_model(name: str) -> bool:
    return not NOT_A_MODEL.search(PurePosixPath(name).name)


def _parts(name: str) -> list[str]:
    """Returns all the parts of a split model, given any one of them."""
    if not (split := SPLIT.search(name)) or not int(split[2]):
        return [name]
    return [SPLIT.sub(f"-{number + 1:05}-of-{split[2]}", name) for number in range(int(split[2]))]


def _stem(name: str) -> str:
    return PurePosixPath(SPLIT.sub("", name)).stem


def _tag(name: str) -> str | None:
    match = TAG.search(_stem(name))
    return match[1].upper() if match else None


def _bits(name: str) -> int:
    match = TAG.search(_stem(name))
    return int(match[2]) if match else 0


def _title(name: str) -> str:
    """Returns the model's name within a file's name. It is empty for a name such as mmproj-F16.gguf."""
    return re.sub(r"mmproj|mtp-|\bmodel\b", "", TAG.sub("", _stem(name))).strip("-._").lower()
