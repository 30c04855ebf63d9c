"""Fetches a GGUF model from the Hugging Face hub."""

import glob
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pagemill.engine.checkpoint.downloads import HUB_NAME, Access, cached_folder, cached_listing, download, explained
from pagemill.engine.checkpoint.gguf.choice import GgufFiles, choose_files
from pagemill.engine.checkpoint.gguf.folder import gguf_folder, translate
from pagemill.engine.checkpoint.gguf.header import Header, parse_header, read_header
from pagemill.engine.checkpoint.gguf.text_model import has_mtp
from pagemill.engine.errors import StartupError

log = logging.getLogger("pagemill")

# llama.cpp names a GGUF model as REPO:TAG. Ollama puts the hub's host in front, and its default tag is `latest`.
GGUF_NAME = re.compile(
    rf"((hf|huggingface)\.co/)?(?P<repository>{HUB_NAME.pattern})(:latest|:(?P<tag>\w[\w.-]*))?", re.ASCII
)


def gguf_name(model: str) -> tuple[str, str] | None:
    """Returns the repository and the tag, if the name's form is one that only GGUF models have."""
    name = GGUF_NAME.fullmatch(model)
    if not name or name["repository"] == model or os.path.exists(model):
        return None
    return name["repository"], name["tag"] or ""


def choose_gguf(repository: str, tag: str, revision: str | None, access: Access) -> tuple[Path, GgufFiles]:
    """Returns a commit's folder and the files to serve. The hub is asked unless the model's files are cached."""

    def choose(refresh: bool) -> tuple[Path, GgufFiles]:
        snapshot = download(repository, revision, access, [], refresh=refresh)
        names = cached_listing(repository, snapshot.name, access)
        if not names:  # A cache that llama.cpp filled has no listing.
            names = glob.glob("**/*", root_dir=snapshot, recursive=True)
        return snapshot, choose_files(f"{repository}:{tag}".rstrip(":"), snapshot, names, tag)

    if cached_folder(repository, revision, access, []):
        with suppress(StartupError):
            snapshot, files = choose(refresh=False)
            if all(part.exists() for part in files.model):
                return snapshot, files
    return choose(refresh=True)


def fetch_gguf(
    repository: str, snapshot: Path, files: GgufFiles, weights: bool, tokenizer: bool, images: bool, access: Access
) -> Path:
    """Checks a model's headers over HTTP, and only then downloads its files. Without `weights` it downloads none."""
    headers: dict[Path, Header] = {}

    def read(path: Path) -> Header:
        if path not in headers:
            headers[path] = read_header(path) if path.exists() else _remote_header(repository, snapshot, path, access)
        return headers[path]

    def get(path: Path) -> None:
        if weights:
            download(repository, snapshot.name, access, [path.relative_to(snapshot).as_posix()])
        elif not path.exists():
            read(path)

    def if_available(path: Path | None) -> Path | None:
        try:
            if path:
                get(path)
        except StartupError as error:
            log.warning("The model is served without %s. %s", path, error)
            return None
        return path

    if not all(part.exists() for part in files.model):
        translate(replace(files, mmproj=None, mtp=None), tokenizer, False, read)
        for part in files.model:
            get(part)
    if files.mtp and not files.mtp.exists() and any(has_mtp(read(part)) for part in files.model):
        files = replace(files, mtp=None)
    files = replace(files, mmproj=if_available(files.mmproj), mtp=if_available(files.mtp))
    return gguf_folder(files, tokenizer, images, read)


def _remote_header(model: str, snapshot: Path, path: Path, access: Access) -> Header:
    """Starts to download a GGUF file that belongs at `path`, and hangs up once its header has arrived."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, utils

    url = hf_hub_url(model, path.relative_to(snapshot).as_posix(), revision=snapshot.name)
    headers, timeout = utils.build_hf_headers(token=access.token), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with explained(model, snapshot.name, access):
        size = get_hf_file_metadata(url, token=access.token, retry_on_errors=True).size
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply:
            utils.hf_raise_for_status(reply)
            return parse_header(path, reply.iter_bytes(), size or 0)
