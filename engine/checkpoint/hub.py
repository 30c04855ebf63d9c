"""Turns a folder or a name on the Hugging Face hub into a local folder."""

import errno
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import INDEX_FILE, SINGLE_FILE, check_quantization, shard_files
from pagemill.engine.errors import StartupError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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


class HubRefused(StartupError):
    """The hub answered, and will not give the model."""


def fetch(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder of one revision of a model, with all that serving it needs. A cached model costs no request."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.exists(path):
        raise StartupError(f"{model} is a file. Name the folder that holds config.json and the safetensors weights.")
    if not HUB_NAME.fullmatch(model):
        raise StartupError(f"The folder {model!r} does not exist. Name a model's folder or its name on the hub.")

    folder = _snapshot(model, revision, ["config.json"])
    check_quantization(read_config(folder).quantization)
    commit = folder.name  # a branch may move between two downloads
    _snapshot(model, commit, TEXT_FILES, one_of=["tokenizer.json", "tokenizer_config.json"])
    if not (folder / "tokenizer.json").exists():
        _snapshot(model, commit, [*VOCABULARIES, "merges.txt"], one_of=VOCABULARIES)
    if weights:
        _snapshot(model, commit, [SINGLE_FILE, INDEX_FILE], one_of=[SINGLE_FILE, INDEX_FILE])
        _snapshot(model, commit, shard_files(folder))
    return folder


def _snapshot(model: str, revision: str | None, files: Sequence[str], one_of: Sequence[str] = ()) -> Path:
    """Bring those of `files` that the model has into the cache.

    The hub's library knows from its cached listing what is missing. Older caches have no listing, so the files must
    also be there: all of them, or else `one_of`.
    """
    from huggingface_hub import snapshot_download

    def download(offline: bool) -> tuple[Path, list[str]]:
        patterns = [glob.escape(file) for file in files]
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=offline))
        missing = [file for file in one_of or files if not (folder / file).exists()]
        return folder, [] if len(missing) < len(one_of) else missing

    with suppress(OSError, ValueError):
        folder, missing = download(offline=True)
        if not missing:
            return folder
    try:
        folder, missing = download(offline=False)
    except Exception as error:  # the HTTP and Xet clients share no base class
        raise _explain(error, model, revision) from None
    if missing:
        raise StartupError(
            f"{model} has no {missing[0]} in the cache, and the hub gave none. "
            "Check the network, and that this is a transformers model with safetensors weights."
        )
    return folder


def _explain(error: BaseException, model: str, revision: str | None) -> StartupError:
    from huggingface_hub import constants, errors

    for cause in _causes(error):
        code = getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(cause):
            return StartupError(
                f"The disk is full: {model} does not fit in {constants.HF_HUB_CACHE}. "
                "Free some space, or set HF_HOME to a folder on a larger disk."
            )
        if code in (errno.EACCES, errno.EROFS):
            return StartupError(f"{constants.HF_HUB_CACHE} cannot be written. Set HF_HOME to a folder that can.")
        if isinstance(cause, errors.HFValidationError):
            return StartupError(f"{model!r} is neither a folder nor a valid name on the hub. Check its spelling.")
        if isinstance(cause, errors.RevisionNotFoundError):
            return StartupError(f"{model} has no revision {revision!r} on the hub. Check --revision.")
        if isinstance(cause, errors.GatedRepoError):
            return HubRefused(f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN.")
        if isinstance(cause, errors.HfHubHTTPError) and (status := cause.response.status_code) in REFUSALS:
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
