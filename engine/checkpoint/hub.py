"""Turns a model's name into a local folder, and downloads from the Hugging Face hub what that needs."""

import errno
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pagemill.engine.checkpoint.adapter import refuse_adapter, refuse_training_folder
from pagemill.engine.checkpoint.config import raw_config, read_config
from pagemill.engine.checkpoint.drafter import read_drafter
from pagemill.engine.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    MODELOPT_FILE,
    SINGLE_FILE,
    check_quantization,
    shard_files,
    tower_files,
)
from pagemill.engine.checkpoint.gguf.choice import GgufFiles, choose_files, local_files, only_gguf
from pagemill.engine.checkpoint.gguf.folder import gguf_folder, translate
from pagemill.engine.checkpoint.gguf.header import Header, parse_header, read_header
from pagemill.engine.checkpoint.gguf.ollama import pulled_files
from pagemill.engine.checkpoint.gguf.text_model import has_mtp
from pagemill.engine.checkpoint.identity import COMMIT, gguf_parts, hub_commit
from pagemill.engine.checkpoint.vision import PROCESSOR_FILES, has_tower
from pagemill.engine.errors import StartupError

log = logging.getLogger("pagemill")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# llama.cpp names a GGUF model as REPO:TAG. Ollama puts the hub's host in front, and its default tag is `latest`.
GGUF_NAME = re.compile(
    rf"((hf|huggingface)\.co/)?(?P<repository>{HUB_NAME.pattern})(:latest|:(?P<tag>\w[\w.-]*))?", re.ASCII
)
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
REFUSALS = (401, 403, 404, 410, 451)
RATE_LIMITED = 429


class HubRefused(StartupError):
    """The hub was reached, and refused access to the model."""


class _OnlyGguf(StartupError):
    """A repository has GGUF files in place of a safetensors checkpoint."""


class Access(NamedTuple):
    """Overrides for the cache folder and the token, which huggingface_hub otherwise takes from the environment."""

    cache_dir: Path | None = None
    token: str | None = None


USUAL = Access()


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
    if tagged := _gguf_name(model):
        repository, tag = tagged
    elif folder := _local(model):
        refuse_adapter(model, glob.glob("*", root_dir=folder))
        refuse_training_folder(folder)
        return folder
    elif not only_gguf(listing := _listing(model, revision, access)):
        refuse_adapter(model, listing)
        with suppress(_OnlyGguf):
            folder = _fetch_safetensors(model, revision, weights, tokenizer, access)
            if images:
                _fetch_vision(model, folder, weights, access)
            return folder
    snapshot, files = _choose_gguf(repository, tag, revision, access)
    return _fetch_gguf(repository, snapshot, wanted(files), weights, tokenizer, images, access)


def pinned(model: str, folder: Path) -> tuple[str, str | None]:
    """Returns a name and a revision that give any process the same weights as the `folder` that `fetch` returned."""
    source = next(iter(gguf_parts(folder)), folder)
    if local_files(model) or os.path.isdir(os.path.expanduser(model)):
        return str(source), None
    return model, hub_commit(source)


def _fetch_safetensors(model: str, revision: str | None, weights: bool, tokenizer: bool, access: Access) -> Path:
    folder = _snapshot(model, revision, access, ["config.json", MODELOPT_FILE], one_of=["config.json"])
    check_quantization(read_config(folder).quantization)
    # Later downloads name the commit, since a branch may move between two of them.
    commit = folder.name
    if tokenizer:
        fetch_tokenizer(model, commit, access)
    if weights:
        _snapshot(model, commit, access, [SINGLE_FILE, INDEX_FILE], one_of=[SINGLE_FILE, INDEX_FILE])
        _snapshot(model, commit, access, shard_files(folder))
    # A cache that `AutoTokenizer` created has no list of the model's files until a download. The list may show that
    # more are missing, so this comes last.
    _snapshot(model, commit, access, TEXT_FILES if tokenizer else ["generation_config.json"], ["config.json"])
    return folder


def _fetch_vision(model: str, folder: Path, weights: bool, access: Access) -> None:
    """Adds the vision files to a model's folder. A failure is ignored, since text can be served without them."""
    if not has_tower(raw_config(folder)):
        return
    with suppress(StartupError):
        _snapshot(model, folder.name, access, PROCESSOR_FILES, one_of=PROCESSOR_FILES)
        if weights and (files := tower_files(folder)):
            _snapshot(model, folder.name, access, files)


def _gguf_name(model: str) -> tuple[str, str] | None:
    """Returns the repository and the tag, if the name's form is one that only GGUF models have."""
    name = GGUF_NAME.fullmatch(model)
    if not name or name["repository"] == model or os.path.exists(model):
        return None
    return name["repository"], name["tag"] or ""


def _choose_gguf(repository: str, tag: str, revision: str | None, access: Access) -> tuple[Path, GgufFiles]:
    """Returns a commit's folder and the files to serve. The hub is asked unless the model's files are cached."""

    def choose(refresh: bool) -> tuple[Path, GgufFiles]:
        snapshot = _snapshot(repository, revision, access, [], refresh=refresh)
        # A cache that llama.cpp filled has no listing.
        names = _listing(repository, snapshot.name, access) or glob.glob("**/*", root_dir=snapshot, recursive=True)
        return snapshot, choose_files(f"{repository}:{tag}".rstrip(":"), snapshot, names, tag)

    if _cached(repository, revision, access, []):
        with suppress(StartupError):
            snapshot, files = choose(refresh=False)
            if all(part.exists() for part in files.model):
                return snapshot, files
    return choose(refresh=True)


def _fetch_gguf(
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
            _snapshot(repository, snapshot.name, access, [path.relative_to(snapshot).as_posix()])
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


def fetch_tokenizer(name: str, revision: str | None, access: Access) -> Path:
    if folder := _local(name):
        return folder
    folder = _snapshot(name, revision, access, TEXT_FILES, one_of=["tokenizer.json", "tokenizer_config.json"])
    if not (folder / "tokenizer.json").exists():
        _snapshot(name, folder.name, access, [*VOCABULARIES, "merges.txt"], one_of=VOCABULARIES)
    return folder


def fetch_drafter(name: str, weights: bool = True, access: Access = USUAL) -> Path:
    """Returns the folder of a block drafter. It is named as for `fetch`, with any revision after an @."""

    def alone(files: GgufFiles) -> GgufFiles:
        return GgufFiles(files.model, is_drafter=True)

    if files := local_files(name):
        return gguf_folder(alone(files), tokenizer=False, images=False)
    repository, _, revision = name.partition("@")
    if tagged := _gguf_name(repository):
        repository, tag = tagged
        snapshot, files = _choose_gguf(repository, tag, revision or None, access)
        return _fetch_gguf(repository, snapshot, alone(files), weights, False, False, access)
    if folder := _local(name if os.path.exists(os.path.expanduser(name)) else repository):
        return folder
    try:
        folder = _snapshot(repository, revision or None, access, ["config.json", MODELOPT_FILE], one_of=["config.json"])
    except _OnlyGguf:
        raise StartupError(f"{repository} has only GGUF files. Choose one by its tag, such as :Q8_0.") from None
    check_quantization(read_drafter(folder).config.quantization)
    if weights:
        _snapshot(repository, folder.name, access, [SINGLE_FILE, INDEX_FILE], one_of=[SINGLE_FILE, INDEX_FILE])
        _snapshot(repository, folder.name, access, shard_files(folder))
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
        return _snapshot(repository, revision, access, files)
    try:
        # The weights come last, so a cache that has them has the chat template too.
        wanted, refresh = [*TEXT_FILES, *files], not COMMIT.fullmatch(named)
        folder = _snapshot(repository, revision, access, wanted, [ADAPTER_WEIGHTS], refresh)
    except StartupError:
        if not or_cached or not (cached := _cached(repository, revision, access, files)):
            raise
        log.warning("The hub did not give the adapter %s, so its cached commit %s is served.", name, cached.name)
        return cached
    return _snapshot(repository, folder.name, access, files)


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


def _snapshot(
    model: str,
    revision: str | None,
    access: Access,
    files: Sequence[str],
    one_of: Sequence[str] = (),
    refresh: bool = False,
) -> Path:
    """Downloads those of `files` that the model has. With `refresh`, the hub is asked even if they are cached."""
    if not refresh and (folder := _cached(model, revision, access, files, one_of)):
        return folder
    with _explained(model, revision, access):
        folder = _download(model, revision, access, files)
    if missing := _lacking(folder, files, one_of):
        raise StartupError(
            f"{model} has no {missing[0]} on the hub. Check that this is a transformers model with safetensors weights."
        )
    return folder


def _cached(
    model: str, revision: str | None, access: Access, files: Sequence[str], one_of: Sequence[str] = ()
) -> Path | None:
    """Returns the cached folder if it has those of `files` that the model has, and otherwise None.

    huggingface_hub finds missing files from its cached listing. Older caches have no listing, so the folder is also
    checked for all of `files`, or for any of `one_of` if that is given.
    """
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        patterns, options = [glob.escape(file) for file in files], access._asdict()
        cached = snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=True, **options)
        folder = Path(cached)
        if not _lacking(folder, files, one_of):
            return folder
    return None


def _listing(model: str, revision: str | None, access: Access) -> list[str]:
    """Returns the cached list of a repository's files, which is empty if it was never downloaded."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        return [file.path for file in get_cached_repo_tree(model, revision=revision, cache_dir=access.cache_dir)]
    return []


def _lacking(folder: Path, files: Sequence[str], one_of: Sequence[str]) -> list[str]:
    missing = [file for file in one_of or files if not (folder / file).exists()]
    return [] if len(missing) < len(one_of) else missing


def _download(model: str, revision: str | None, access: Access, files: Sequence[str]) -> Path:
    """Downloads one file at a time in this thread, so that a signal ends it at once and removes the partial file.

    `snapshot_download` would wait for its threads. Xet still fetches a file's parts in parallel.
    """
    from huggingface_hub import constants, hf_hub_download, snapshot_download, utils

    utils.validate_repo_id(model)
    # The library has no look-up that both waits out a rate limit and fails at once without a network. `model_info`
    # never retries, `list_repo_files` also retries connection errors, and `snapshot_download` hides both failures.
    url = f"{constants.ENDPOINT}/api/models/{model}/revision/{quote(revision or 'main', safe='')}"
    headers, timeout = utils.build_hf_headers(token=access.token), constants.HF_HUB_ETAG_TIMEOUT
    reply = utils.http_backoff(
        "GET", url, headers=headers, timeout=timeout, retry_on_status_codes=RATE_LIMITED, retry_on_exceptions=()
    )
    utils.hf_raise_for_status(reply)
    offered = {entry["rfilename"] for entry in reply.json()["siblings"]}
    if "config.json" in files:
        refuse_adapter(model, offered)
    if "config.json" in files and only_gguf(offered):
        raise _OnlyGguf(f"{model} has only GGUF files on the hub. Name a repository with safetensors weights.")

    # The call below downloads no file, and the library warns about that. It only caches the commit and its listing.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel("ERROR")
    with utils.disable_progress_bars():
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=[], **access._asdict()))
    for file in files:
        if file in offered:
            hf_hub_download(model, file, revision=folder.name, **access._asdict())
    return folder


def _remote_header(model: str, snapshot: Path, path: Path, access: Access) -> Header:
    """Starts to download a GGUF file that belongs at `path`, and hangs up once its header has arrived."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, utils

    url = hf_hub_url(model, path.relative_to(snapshot).as_posix(), revision=snapshot.name)
    headers, timeout = utils.build_hf_headers(token=access.token), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with _explained(model, snapshot.name, access):
        size = get_hf_file_metadata(url, token=access.token, retry_on_errors=True).size
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply:
            utils.hf_raise_for_status(reply)
            return parse_header(path, reply.iter_bytes(), size or 0)


@contextmanager
def _explained(model: str, revision: str | None, access: Access) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    # The HTTP and Xet clients' exceptions share no base class.
    except Exception as error:
        raise _explain(error, model, revision, access) from None


def _explain(error: BaseException, model: str, revision: str | None, access: Access) -> StartupError:
    from huggingface_hub import constants, errors

    cache, setting = (access.cache_dir, "--download-dir") if access.cache_dir else (constants.HF_HUB_CACHE, "HF_HOME")
    for cause in _causes(error):
        code = getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(cause):
            return StartupError(
                f"The disk is full: {model} does not fit in {cache}. "
                f"Free some space, or set {setting} to a folder on a larger disk."
            )
        if code in (errno.EACCES, errno.EROFS):
            return StartupError(f"{cache} cannot be written. Set {setting} to a folder that can.")
        if isinstance(cause, errors.HFValidationError):
            return StartupError(f"{model!r} is neither a folder nor a valid name on the hub. Check its spelling.")
        if isinstance(cause, errors.RevisionNotFoundError):
            return StartupError(f"{model} has no revision {revision!r} on the hub. Check its spelling.")
        if isinstance(cause, errors.GatedRepoError):
            return HubRefused(f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN.")
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        # Xet reports a status code only in its message.
        if status == RATE_LIMITED or "429 Too Many Requests" in str(cause):
            return StartupError(
                f"The hub limits the rate of this machine's requests (HTTP 429), so {model} cannot be downloaded now. "
                "Try again in some minutes, or set HF_TOKEN, which raises the limit."
            )
        if status in REFUSALS:
            return HubRefused(
                f"{model} is not a folder here, and the hub refuses it (HTTP {status}). "
                "Check the name, or set HF_TOKEN if the model is private."
            )
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return StartupError(
        f"{model} is not a folder here, is not wholly cached, and cannot be downloaded ({reason}). "
        "Check the name and the network, or name a local folder."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
