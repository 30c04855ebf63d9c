"""The names that a request's `model` may have: the base model's, and those of LoRA adapters that fit it."""

import logging
import re
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import msgspec

from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.adapter import unusable
from pagemill.engine.checkpoint.downloads import USUAL, Access
from pagemill.engine.checkpoint.encoding import decoded, read_object
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.errors import StartupError
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import Tokenizer

log = logging.getLogger("pagemill")


@dataclass(frozen=True)
class ServedAdapter:
    weights: Adapter
    # This is the base model's `Text`, unless the adapter has its own chat template.
    text: Text


class _Token(msgspec.Struct):
    content: str
    id: int = 0


class _TokenLists(msgspec.Struct):
    """The added tokens in a tokenizer file. Decoding the whole vocabulary would hold the GIL and stall all streams."""

    # tokenizer.json lists its added tokens in this field.
    added_tokens: list[_Token] = []
    # tokenizer_config.json maps ids to its added tokens in this field.
    added_tokens_decoder: dict[int, _Token] = {}


class ServedNames:
    def __init__(self, settings: Settings, model: str, access: Access = USUAL) -> None:
        self.base = settings.served_model_name or [model]
        self.adapters: dict[str, ServedAdapter] = {}
        self._settings, self._model, self._access, self._ids = settings, model, access, count()

    @property
    def all(self) -> list[str]:
        return [*self.base, *self.adapters]

    def add_modules(self, text: Text) -> None:
        """Adds the adapters of --lora-modules. Like the model, they start from the cache if there is no network."""
        for name, _, path in (entry.partition("=") for entry in self._settings.lora_modules):
            if name in self.all:
                raise StartupError(f"--lora-modules names {name!r}, which already names a model or an adapter.")
            self.adapters[name] = self.fetch(path, text, or_cached=True)

    def fetch(self, path: str, text: Text, or_cached: bool = False) -> ServedAdapter:
        """Opens an adapter for the base model's `text`, and downloads it if needed.

        It gets a new id each time, so the engine reads its folder again.
        """
        folder = hub.fetch_adapter(path, self._access, or_cached)
        return open_adapter(next(self._ids), folder, text, [self._model, *self.base])

    def adapter(self, name: str) -> Adapter | None:
        """Returns the adapter with this name, or None for the base model."""
        served = self._served(name)
        return served.weights if served else None

    def text(self, name: str, base: Text) -> Text:
        """Returns the `Text` that builds this model's prompts, since an adapter may have its own chat template."""
        served = self._served(name)
        return served.text if served else base

    def in_options(self, options: EngineOptions) -> EngineOptions:
        """Adds the adapters to the engine's options."""
        adapters = tuple(served.weights for served in self.adapters.values())
        return replace(options, enable_lora=self._settings.serves_adapters, adapters=adapters)

    def _served(self, name: str) -> ServedAdapter | None:
        served = self.adapters.get(name)
        if name and not served and name not in self.base:
            message = f"The model {name[:200]!r} is not served here. Ask for: {', '.join(self.all)}."
            raise ApiError(404, message, "model", "model_not_found")
        return served


def open_adapter(id: int, folder: Path, base: Text, base_names: list[str]) -> ServedAdapter:
    """Raises StartupError if the adapter's files do not fit the base model. The engine checks its tensors later."""
    try:
        served = ServedAdapter(Adapter(id, str(folder), adapter_digest(folder)), base.with_template_from(folder))
        if base.tokenizer.present:
            _check_tokens(folder, base.tokenizer)
        trained_on = read_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    except (OSError, ValueError, TypeError, LookupError, AttributeError, StartupError) as error:
        raise unusable(folder, error) from None
    if trained_on and _short_name(str(trained_on)) not in map(_short_name, base_names):
        message = "The adapter in %r was trained on %.200r, and is served on %r. Check that those are the same model."
        log.warning(message, str(folder), trained_on, base_names[0])
    return served


def _check_tokens(folder: Path, base: Tokenizer) -> None:
    added = list(read_object(folder / "added_tokens.json").items())
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        if path.is_file():
            try:
                lists = msgspec.json.decode(decoded(path.read_bytes()), type=_TokenLists)
            except ValueError as error:
                raise ValueError(f"{path.name} cannot be read ({error})") from None
            added += [(token.content, token.id) for token in lists.added_tokens]
            added += [(token.content, number) for number, token in lists.added_tokens_decoder.items()]
    for content, number in added:
        if not 0 <= number < 2**32 or base.bytes_of(number) != content.encode():
            raise ValueError(
                f"its tokenizer has {content[:100]!r} as token {number}, and the base model's does not. "
                f"`pagemill serve {folder}` merges it into its base model while loading, and uses its tokenizer"
            )


def _short_name(model: str) -> str:
    """Returns a model's name without its owner or parent folders, which differ between copies of the same model."""
    if cached := re.search(r"models--(?:[^/]+?--)?([^/]+)/snapshots/", model):
        return cached[1].lower()
    return Path(model).name.lower()
