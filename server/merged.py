"""Finds what `pagemill serve ADAPTER` needs: the adapter, and the base model that it is merged into."""

import os
from dataclasses import dataclass
from pathlib import Path

from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.adapter import saved_vocab_size, unusable
from pagemill.engine.checkpoint.downloads import Access
from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.options import Adapter
from pagemill.server.settings import Settings


@dataclass(frozen=True)
class Merged:
    adapter: Adapter
    # These settings name the base model in the adapter's place, and override its vocabulary's size if that changed.
    base_settings: Settings

    @property
    def folder(self) -> Path:
        return Path(self.adapter.folder)

    @property
    def tokenizer(self) -> Path | None:
        """The adapter's folder, if it has a tokenizer."""
        return self.folder if any((self.folder / name).exists() for name in hub.VOCABULARIES) else None


def find_merged(name: str, settings: Settings, access: Access) -> Merged:
    """Opens the adapter that is named as the model, and downloads it if needed."""
    with_revision = f"{name}@{settings.revision}" if settings.revision and not _is_local(name) else name
    folder = hub.fetch_adapter(with_revision, access, or_cached=True)
    config = read_object(folder / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if settings.base_model and _is_local(settings.base_model):
        base, revision = settings.base_model, None
    elif settings.base_model:
        base, _, revision = settings.base_model.partition("@")
    if not base or not isinstance(base, str):
        raise unusable(folder, f"its {ADAPTER_CONFIG} names no base model. Name one with --base-model")
    overrides = settings.hf_overrides
    if vocab_size := saved_vocab_size(folder):
        overrides = {"vocab_size": vocab_size} | overrides
    changes = {"model": base, "revision": str(revision) if revision else None, "hf_overrides": overrides}
    try:
        adapter = Adapter(0, str(folder), adapter_digest(folder))
    except OSError as error:
        raise unusable(folder, error) from None
    return Merged(adapter, settings.model_copy(update=changes))


def _is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))
