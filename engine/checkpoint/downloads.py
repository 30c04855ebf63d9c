"""Downloads files from the Hugging Face hub into its cache, and turns each way of failing into one clear line."""

import errno
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pagemill.engine.checkpoint.adapter import refuse_adapter
from pagemill.engine.checkpoint.files import only_gguf
from pagemill.engine.errors import StartupError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
REFUSALS = (401, 403, 404, 410, 451)
RATE_LIMITED = 429


class HubRefused(StartupError):
    """The hub was reached, and refused access to the model."""


class OnlyGguf(StartupError):
    """A repository has GGUF files in place of a safetensors checkpoint."""


class Access(NamedTuple):
    """Overrides for the cache folder and the token, which huggingface_hub otherwise takes from the environment."""

    cache_dir: Path | None = None
    token: str | None = None


USUAL = Access()


def download(
    model: str,
    revision: str | None,
    access: Access,
    files: Sequence[str],
    one_of: Sequence[str] = (),
    refresh: bool = False,
) -> Path:
    """Downloads those of `files` that the model has. With `refresh`, the hub is asked even if they are cached."""
    if not refresh and (folder := cached_folder(model, revision, access, files, one_of)):
        return folder
    with explained(model, revision, access):
        folder = _from_the_hub(model, revision, access, files)
    if missing := _lacking(folder, files, one_of):
        raise StartupError(
            f"{model} has no {missing[0]} on the hub. Check that this is a transformers model with safetensors weights."
        )
    return folder


def cached_folder(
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


def cached_listing(model: str, revision: str | None, access: Access) -> list[str]:
    """Returns the cached list of a repository's files, which is empty if it was never downloaded."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        return [file.path for file in get_cached_repo_tree(model, revision=revision, cache_dir=access.cache_dir)]
    return []


def _lacking(folder: Path, files: Sequence[str], one_of: Sequence[str]) -> list[str]:
    missing = [file for file in one_of or files if not (folder / file).exists()]
    return [] if len(missing) < len(one_of) else missing


def _from_the_hub(model: str, revision: str | None, access: Access, files: Sequence[str]) -> Path:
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
        raise OnlyGguf(f"{model} has only GGUF files on the hub. Name a repository with safetensors weights.")

    # The call below downloads no file, and the library warns about that. It only caches the commit and its listing.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel("ERROR")
    with utils.disable_progress_bars():
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=[], **access._asdict()))
    for file in files:
        if file in offered:
            hf_hub_download(model, file, revision=folder.name, **access._asdict())
    return folder


@contextmanager
def explained(model: str, revision: str | None, access: Access) -> Iterator[None]:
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
