"""Turns the name of a model, a tokenizer, a drafter or an adapter into a local folder with the files that it needs."""

import glob
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pagemill.engine.checkpoint.adapter import refuse_adapter, refuse_training_folder
from pagemill.engine.checkpoint.config import raw_config, read_config
from pagemill.engine.checkpoint.downloads import (
    HUB_NAME,
    USUAL,
    Access,
    OnlyGguf,
    cached_folder,
    cached_listing,
    download,
)
from pagemill.engine.checkpoint.drafter import read_drafter
from pagemill.engine.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    MODELOPT_FILE,
    SINGLE_FILE,
    check_quantization,
    only_gguf,
    shard_files,
    tower_files,
)
from pagemill.engine.checkpoint.gguf.choice import GgufFiles, local_files
from pagemill.engine.checkpoint.gguf.folder import gguf_folder
from pagemill.engine.checkpoint.gguf.ollama import pulled_files
from pagemill.engine.checkpoint.gguf.remote import choose_gguf, fetch_gguf, gguf_name
from pagemill.engine.checkpoint.identity import COMMIT, gguf_parts, hub_commit
from pagemill.engine.checkpoint.vision import PROCESSOR_FILES, has_tower
from pagemill.engine.errors import StartupError

log = logging.getLogger("pagemill")

REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def fetch(
    model: str,
    revision: str | None = None,
    weights: bool = True,
    tokenizer: bool = True,
    access: Access = USUAL,
    images: bool = False,
    mtp: bool = True,
) -> Path:
    """Returns the folder of one revision of a model, with all files for serving. A cached model makes no request.

    `images` adds the vision tower's files, and `mtp` a GGUF model's separate MTP head.
    """

    def wanted(files: GgufFiles) -> GgufFiles:
        return replace(files, mmproj=files.mmproj if images else None, mtp=files.mtp if mtp else None)

    if files := local_files(model) or pulled_files(model):
        return gguf_folder(wanted(files), tokenizer, images)
    repository, tag = model, ""
    if tagged := gguf_name(model):
        repository, tag = tagged
    elif folder := _local(model):
        refuse_adapter(model, glob.glob("*", root_dir=folder))
        refuse_training_folder(folder)
        return folder
    elif not only_gguf(listing := cached_listing(model, revision, access)):
        refuse_adapter(model, listing)
        with suppress(OnlyGguf):
            folder = _fetch_safetensors(model, revision, weights, tokenizer, access)
            if images:
                _fetch_vision(model, folder, weights, access)
            return folder
    snapshot, files = choose_gguf(repository, tag, revision, access)
    return fetch_gguf(repository, snapshot, wanted(files), weights, tokenizer, images, access)


def pinned(model: str, folder: Path) -> tuple[str, str | None]:
    """Returns a name and a revision that give any process the same weights as the `folder` that `fetch` returned."""
    source = next(iter(gguf_parts(folder)), folder)
    if local_files(model) or os.path.isdir(os.path.expanduser(model)):
        return str(source), None
    return model, hub_commit(source)


def _fetch_safetensors(model: str, revision: str | None, weights: bool, tokenizer: bool, access: Access) -> Path:
    folder = download(model, revision, access, ["config.json", MODELOPT_FILE], one_of=["config.json"])
    check_quantization(read_config(folder).quantization)
    # Later downloads name the commit, since a branch may move between two of them.
    commit = folder.name
    if tokenizer:
        fetch_tokenizer(model, commit, access)
    if weights:
        download(model, commit, access, [SINGLE_FILE, INDEX_FILE], one_of=[SINGLE_FILE, INDEX_FILE])
        download(model, commit, access, shard_files(folder))
    # A cache that `AutoTokenizer` created has no list of the model's files until a download. The list may show that
    # more are missing, so this comes last.
    download(model, commit, access, TEXT_FILES if tokenizer else ["generation_config.json"], ["config.json"])
    return folder


def _fetch_vision(model: str, folder: Path, weights: bool, access: Access) -> None:
    """Adds the vision files to a model's folder. A failure is ignored, since text can be served without them."""
    if not has_tower(raw_config(folder)):
        return
    with suppress(StartupError):
        download(model, folder.name, access, PROCESSOR_FILES, one_of=PROCESSOR_FILES)
        if weights and (files := tower_files(folder)):
            download(model, folder.name, access, files)


def fetch_tokenizer(name: str, revision: str | None, access: Access) -> Path:
    if folder := _local(name):
        return folder
    folder = download(name, revision, access, TEXT_FILES, one_of=["tokenizer.json", "tokenizer_config.json"])
    if not (folder / "tokenizer.json").exists():
        download(name, folder.name, access, [*VOCABULARIES, "merges.txt"], one_of=VOCABULARIES)
    return folder


def fetch_drafter(name: str, weights: bool = True, access: Access = USUAL) -> Path:
    """Returns the folder of a block drafter. It is named as for `fetch`, with any revision after an @."""

    def alone(files: GgufFiles) -> GgufFiles:
        return GgufFiles(files.model, is_drafter=True)

    if files := local_files(name):
        return gguf_folder(alone(files), tokenizer=False, images=False)
    repository, _, revision = name.partition("@")
    if tagged := gguf_name(repository):
        repository, tag = tagged
        snapshot, files = choose_gguf(repository, tag, revision or None, access)
        return fetch_gguf(repository, snapshot, alone(files), weights, False, False, access)
    if folder := _local(name if os.path.exists(os.path.expanduser(name)) else repository):
        return folder
    try:
        folder = download(repository, revision or None, access, ["config.json", MODELOPT_FILE], one_of=["config.json"])
    except OnlyGguf:
        raise StartupError(f"{repository} has only GGUF files. Choose one by its tag, such as :Q8_0.") from None
    check_quantization(read_drafter(folder).config.quantization)
    if weights:
        download(repository, folder.name, access, [SINGLE_FILE, INDEX_FILE], one_of=[SINGLE_FILE, INDEX_FILE])
        download(repository, folder.name, access, shard_files(folder))
    return folder


def fetch_adapter(name: str, access: Access, or_cached: bool = False) -> Path:
    """Returns the folder of a PEFT LoRA adapter, given a local folder or NAME[@REVISION] on the hub.

    The hub is asked where the revision points now. If that fails and `or_cached` is set, the cached commit is used.
    """
    path, files = os.path.expanduser(name), [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    remedy = f"Name the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
    if os.path.isdir(path):
        refuse_training_folder(path)
        if missing := [file for file in files if not os.path.isfile(os.path.join(path, file))]:
            raise StartupError(f"{name} has no {missing[0]}. {remedy}")
        return Path(path).resolve()
    if os.path.exists(path):
        raise StartupError(f"{name} is a file. {remedy}")
    repository, at, named = name.partition("@")
    if not HUB_NAME.fullmatch(repository) or (at and not REVISION.fullmatch(named)):
        raise StartupError(f"The adapter's folder {name!r} does not exist. {remedy}")

    from huggingface_hub import constants

    revision = named or None
    if constants.HF_HUB_OFFLINE:
        return download(repository, revision, access, files)
    try:
        # The weights come last, so a cache that has them has the chat template too.
        wanted, refresh = [*TEXT_FILES, *files], not COMMIT.fullmatch(named)
        folder = download(repository, revision, access, wanted, [ADAPTER_WEIGHTS], refresh)
    except StartupError:
        if not or_cached or not (cached := cached_folder(repository, revision, access, files)):
            raise
        log.warning("The hub did not give the adapter %s, so its cached commit %s is served.", name, cached.name)
        return cached
    return download(repository, folder.name, access, files)


def _local(model: str) -> Path | None:
    """Returns the local folder that `model` names, or None if it is a hub name."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.exists(path):
        raise StartupError(f"{model} is a file. Name its folder. Only GGUF weights are named by their .gguf file.")
    if model.endswith(".gguf") and (not HUB_NAME.fullmatch(model) or os.path.isdir(os.path.dirname(path) or ".")):
        raise StartupError(f"The file {model!r} does not exist. Name a GGUF file, or REPO:TAG for one on the hub.")
    if not HUB_NAME.fullmatch(model):
        raise StartupError(f"The folder {model!r} does not exist. Name a model's folder or its name on the hub.")
    return None
