"""Finds the model that the settings name, and loads its tokenizer, its adapters and its engine options."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.adapter import IsAdapter
from pagemill.engine.checkpoint.config import HYBRID_TYPES, raw_config, read_config
from pagemill.engine.checkpoint.downloads import Access, HubRefused
from pagemill.engine.checkpoint.files import is_gguf
from pagemill.engine.checkpoint.vision import has_tower, read_vision
from pagemill.engine.errors import StartupError
from pagemill.engine.options import EngineOptions
from pagemill.engine.start.preflight import nvidia_present
from pagemill.server.attachments.files import FileReader
from pagemill.server.attachments.flags import image_count
from pagemill.server.attachments.images import ImageReader
from pagemill.server.attachments.sources import Sources
from pagemill.server.merged import Merged, find_merged
from pagemill.server.names import ServedNames
from pagemill.server.settings import CHECKPOINT_METHODS, Settings
from pagemill.server.text import Text, load_text

log = logging.getLogger("pagemill")

GPU_MODEL, CPU_MODEL = "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-0.8B"


@dataclass(frozen=True)
class Model:
    name: str
    names: ServedNames
    text: Text
    options: EngineOptions
    quant_method: str | None  # This is the format of a quantised checkpoint.
    merged: Merged | None  # This is set if `name` is an adapter, which is merged into its base model.


def open_model(settings: Settings, weights: bool = True) -> Model:
    """Opens the model, and downloads any of its files that are missing."""
    name, folder, merged = find_weights(settings, weights)
    if merged:
        settings = settings.model_copy(update={"hf_overrides": merged.base_settings.hf_overrides})
    # The config is read first, because its error explains a wrong folder better than a missing tokenizer does.
    config = read_config(folder, settings.hf_overrides)
    quant_method = (config.quantization or {}).get("quant_method")
    _check_method(settings.quantization, quant_method)
    tokenizer = find_tokenizer(settings, name) or (merged and merged.tokenizer) or folder
    text = load_text(folder, settings, tokenizer, merged.folder if merged else None)
    options = settings.engine_options(folder, text.token_count, tokenizer)
    options = replace(options, draft_model=find_drafter(settings, weights))
    options = replace(options, merged_adapter=merged.adapter if merged else None)
    text = replace(text, files=_file_reader(settings), images=_image_reader(settings, options, text))
    names = ServedNames(settings, name, _access(settings))
    names.add_modules(text)
    options = replace(names.in_options(options), language_model_only=text.images is None)
    return Model(name, names, text, options, quant_method, merged)


def find_weights(settings: Settings, weights: bool = True) -> tuple[str, Path, Merged | None]:
    """Like `find_model`, except that the model may be an adapter. The folder is then that of its base model."""
    try:
        name, folder = find_model(settings, weights)
    except IsAdapter:
        name = str(settings.model)
    else:
        if settings.base_model:
            raise StartupError(f"--base-model is for a LoRA adapter, and {name} is a whole model. Leave the flag out.")
        return name, folder, None
    merged = find_merged(name, settings, _access(settings))
    base = merged.base_settings
    try:
        _, folder = find_model(base, weights)
    except StartupError as error:
        raise StartupError(f"{error} It is the base model of {name}, and --base-model names another.") from None
    log.info("%s is a LoRA adapter, which is merged into %s while loading.", name, base.model)
    return name, folder, merged


def find_model(settings: Settings, weights: bool = True) -> tuple[str, Path]:
    """Returns the model's name and its local folder, downloading it if needed."""

    def fetch(name: str, revision: str | None) -> tuple[str, Path]:
        wanted = weights and settings.load_format != "dummy"
        tokenizer, mtp = not settings.tokenizer, settings.speculation in ("auto", "mtp")
        return name, hub.fetch(name, revision, wanted, tokenizer, _access(settings), settings.takes_images, mtp)

    if settings.model:
        return fetch(settings.model, settings.revision)
    gpu = settings.device == "cuda" or (settings.device == "auto" and settings.kernels != "cpu" and nvidia_present())
    name = GPU_MODEL if gpu else CPU_MODEL
    try:
        return fetch(name, settings.revision)
    except HubRefused as error:
        if gpu or not settings.fallback_model:
            raise
        log.warning("*** Serving %s instead of %s. %s ***", settings.fallback_model, name, error)
        return fetch(settings.fallback_model, None)


def find_drafter(settings: Settings, weights: bool = True) -> str | None:
    """Returns the block drafter's local folder, downloading it if needed, or None if no drafter is used."""
    if not settings.draft_model:
        return None
    if settings.speculation not in ("auto", "dflash"):
        log.warning("--draft-model is not used with --speculation %s.", settings.speculation)
        return None
    return str(hub.fetch_drafter(settings.draft_model, weights and settings.load_format != "dummy", _access(settings)))


def find_tokenizer(settings: Settings, model: str) -> Path | None:
    """Returns the folder of a separate tokenizer, or None if the model's own is used."""
    if not settings.tokenizer and not settings.tokenizer_revision:
        return None
    name = settings.tokenizer or model
    revision = settings.tokenizer_revision or (settings.revision if name == model else None)
    return hub.fetch_tokenizer(name, revision, _access(settings))


def _file_reader(settings: Settings) -> FileReader:
    folder = settings.allowed_local_media_path and settings.allowed_local_media_path.expanduser().resolve()
    if folder and not folder.is_dir():
        raise StartupError(f"{folder} is not a folder. Check --allowed-local-media-path.")
    return FileReader(Sources(frozenset(settings.allowed_media_domains), folder))


def _image_reader(settings: Settings, options: EngineOptions, text: Text) -> ImageReader | None:
    config = raw_config(options.folder, options.hf_overrides)
    if settings.takes_images and config.get("model_type") in HYBRID_TYPES and not has_tower(config):
        cause = "it has no usable mmproj file" if is_gguf(options.folder) else "its config.json has no vision_config"
        log.info("The model is served as text only, since %s.", cause)
    if not (spec := read_vision(options, log.warning)):
        return None
    if not set(spec.markup) <= set(text.tokenizer.added.values()):
        log.warning("The model is served as text only, since its tokenizer lacks the tokens that stand for an image.")
        return None
    return ImageReader(spec, image_count(settings.limit_mm_per_prompt), options.max_pixels is not None)


def _access(settings: Settings) -> Access:
    token = settings.hf_token and settings.hf_token.get_secret_value()
    return Access(settings.download_dir and settings.download_dir.expanduser(), token or None)


def _check_method(named: str | None, stored: str | None) -> None:
    if named in CHECKPOINT_METHODS and stored not in CHECKPOINT_METHODS[named]:
        plain = "is not quantised. Use int4, int8 or fp8"
        found = f"is quantised with {stored}. Leave the flag out" if stored else plain
        raise StartupError(f"--quantization {named} names a checkpoint's format, but this checkpoint {found}.")
