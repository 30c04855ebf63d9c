"""Makes the folder that stands for a set of GGUF files, and caches it, so that a later start reads no header."""

import atexit
import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import GGUF_INDEX
from pagemill.engine.checkpoint.gguf import tower
from pagemill.engine.checkpoint.gguf.choice import GgufFiles
from pagemill.engine.checkpoint.gguf.config import ROPE_DIVISORS, model_config, sampling_defaults
from pagemill.engine.checkpoint.gguf.drafter import drafter_checkpoint
from pagemill.engine.checkpoint.gguf.header import Header, read_header
from pagemill.engine.checkpoint.gguf.tensors import GgufTensor, TensorTable
from pagemill.engine.checkpoint.gguf.text_model import TextModel, has_mtp
from pagemill.engine.checkpoint.gguf.tokenizer import token_ids, tokenizer_files
from pagemill.engine.checkpoint.identity import file_stamp
from pagemill.engine.checkpoint.vision import PROCESSOR_FILES, UnusableTower, vision_spec
from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions

log = logging.getLogger("pagemill")

ReadHeader = Callable[[Path], Header]
# These tensors are left out of the index by design: the tower's, and the MTP head's copies of the embedding and head.
NOT_NEEDED = re.compile(rf"(v|mm)\..*|.*\.nextn\.(embed_tokens|shared_head_head)\.weight|{ROPE_DIVISORS}")


def gguf_folder(files: GgufFiles, tokenizer: bool, images: bool, read: ReadHeader = read_header) -> Path:
    """Returns the folder for these files, and logs its notices. It has only the optional parts that are asked for."""
    paths = [path for path in (*files.model, files.mmproj, files.mtp) if path]
    # The key includes this package's source, so a folder that another version wrote is never used.
    key = hashlib.sha256(repr((files, [file_stamp(path) for path in paths], tokenizer, images)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    folder = cache_folder() / f"{files.model[0].stem[:100]}-{key.hexdigest()[:16]}"
    if not os.path.exists(folder / GGUF_INDEX):
        folder = _store(translate(files, tokenizer, images, read), folder)
    index = read_object(folder / GGUF_INDEX)
    log.info("Using the GGUF %s.", " and ".join(path for path in index["files"] if path not in index["model"][1:]))
    for notice in index["notices"]:
        log.warning("%s", notice)
    return folder


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pagemill", "gguf").absolute()


def translate(files: GgufFiles, tokenizer: bool, images: bool, read: ReadHeader) -> dict[str, Any]:
    """Checks the files, and returns the contents of each JSON file in their folder.

    A side file that cannot be used only causes a notice, since the model can be served without it.
    """
    header = _whole_header([read(path) for path in files.model])
    if files.is_drafter:
        with _explained(header.path):
            return _config_and_index(files, *drafter_checkpoint(header), {}, [])
    table, notices = TensorTable(header), []
    with _explained(header.path):
        config = model_config(header) | token_ids(header)
        parsed = parse_config(config)
        tensors = dict(TextModel(table, parsed).decoder())
        if parsed.mtp_blocks and has_mtp(header):
            tensors |= TextModel(table, parsed).mtp()
        contents: dict[str, Any] = {"generation_config.json": sampling_defaults(header) | files.sampling}
        if tokenizer:
            contents |= tokenizer_files(header)
    if unused := sorted(name for name in table.unused if not NOT_NEEDED.fullmatch(name)):
        notices.append(f"{header.path} has tensors that are not used, so answers may be wrong: {unused[:4]}.")

    if parsed.mtp_blocks and files.mtp and not has_mtp(header):
        try:
            tensors |= _separate_mtp(read(files.mtp), parsed)
        except StartupError as error:
            notices.append(f"The model is served without an MTP head. {error}")
    tower_tensors: dict[str, GgufTensor] = {}
    if images and parsed.recurrent_layers and (files.mmproj or tower.has_tower(header)):
        try:
            source = read(files.mmproj) if files.mmproj else header
            config["vision_config"], contents[PROCESSOR_FILES[0]], tower_tensors = _tower(source, config)
        except (StartupError, UnusableTower) as error:
            notices.append(f"The model is served as text only, since {str(error).rstrip('.')}.")

    config["has_mtp_head"] = "mtp.fc.weight" in tensors
    return contents | _config_and_index(files, config, tensors, tower_tensors, notices)


def _config_and_index(
    files: GgufFiles,
    config: dict[str, Any],
    tensors: dict[str, GgufTensor],
    tower_tensors: dict[str, GgufTensor],
    notices: list[str],
) -> dict[str, Any]:
    config["quantization_config"] = {"quant_method": "gguf", "bytes_per_weight": _bytes_per_weight(tensors)}
    used = {part.path for tensor in (*tensors.values(), *tower_tensors.values()) for part in tensor.parts}
    model = [str(path) for path in files.model]
    index = {
        "model": model,
        "files": {path: file_stamp(Path(path)) for path in (*model, *sorted(used))},
        "notices": notices,
        "tensors": {name: vars(tensor) for name, tensor in tensors.items()},
        "tower": {name: vars(tensor) for name, tensor in tower_tensors.items()},
    }
    return {"config.json": config, GGUF_INDEX: index}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Convert or download it again.") from None
    except (TypeError, AttributeError, ValueError, ArithmeticError, IndexError) as error:
        raise StartupError(f"{path} is damaged: its metadata is impossible ({error}). Download it again.") from None


def _whole_header(parts: list[Header]) -> Header:
    """Joins the parts of a split model. The first one has the metadata."""
    for number, part in enumerate(parts):
        stated = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if stated != (number, len(parts)):
            raise StartupError(
                f"{part.path} is incomplete or misnamed: it is one of {stated[1]} parts of a split model. "
                "Keep all the parts in one folder, under their names that end in -0000N-of-0000M.gguf."
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != parts[0].metadata.get("split.tensors.count", len(tensors)):
        raise StartupError(f"The parts of {parts[0].path} do not belong together. Download them again.")
    return replace(parts[0], tensors=tensors)


def _separate_mtp(header: Header, config: ModelConfig) -> dict[str, GgufTensor]:
    with _explained(header.path):
        return dict(TextModel(TensorTable(header), config).mtp())


def _tower(header: Header, config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, GgufTensor]]:
    """Returns the `vision_config`, the image processor's settings and the tensors."""
    table = TensorTable(header)
    with _explained(header.path):
        settings, processor = tower.tower_settings(table)
        if settings["out_hidden_size"] != config["hidden_size"]:
            raise UnusableTower(f"{header.path} belongs to a model of another size")
        if "image_token_id" not in config:
            raise UnusableTower("its vocabulary lacks the tokens that stand for an image")
        spec = vision_spec(config | {"vision_config": settings}, processor, EngineOptions(""))
        return settings, processor, tower.tower_tensors(table, spec)


def _bytes_per_weight(tensors: dict[str, GgufTensor]) -> dict[str, float]:
    """Returns the mean size of a loaded weight in each part of the model that is quantised, for `pagemill plan`."""
    parts: dict[str, list[GgufTensor]] = {}
    for name, tensor in tensors.items():
        part = name.partition(".")[0]
        if len(tensor.shape) == 2:
            parts.setdefault("experts" if part == "layers" and ".experts." in name else part, []).append(tensor)
    return {
        part: sum(tensor.loaded_bytes for tensor in matrices) / sum(math.prod(tensor.shape) for tensor in matrices)
        for part, matrices in parts.items()
        if any(tensor.quantised for tensor in matrices)
    }


def _store(contents: dict[str, Any], folder: Path) -> Path:
    """Writes the folder. If the cache is full or read-only, the files go to one that lasts as long as this process."""
    texts = {name: json.dumps(content, ensure_ascii=name != "tokenizer.json") for name, content in contents.items()}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            _write(texts, Path(draft, folder.name)).rename(folder)
        return folder
    except OSError:
        # The rename also fails if another process has just stored the same folder.
        if os.path.exists(folder / GGUF_INDEX):
            return folder
    try:
        temporary = tempfile.mkdtemp(prefix="pagemill-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return _write(texts, Path(temporary, folder.name))
    except OSError as error:
        raise StartupError(f"{folder.parent} cannot be written ({error}). Set XDG_CACHE_HOME or TMPDIR.") from None


def _write(texts: dict[str, str], folder: Path) -> Path:
    folder.mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    return folder
