"""Resolves a request's `model`, which names either the base model or a LoRA adapter."""

from dataclasses import replace
from itertools import count

from pagemill.engine.checkpoint import hub
from pagemill.engine.errors import StartupError
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.engine.sizing import ADAPTER_SLOTS
from pagemill.server.adapters import ServedAdapter, open_adapter
from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings
from pagemill.server.text import Text

# This is vLLM's default for --max-lora-rank. It applies when adapters may be loaded at run time.
RUNTIME_RANK = 16


class ServedNames:
    def __init__(self, settings: Settings, model: str, access: hub.Access = hub.USUAL) -> None:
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
        """Adds the adapters to the engine's options. LoRA slots are sized for them, unless more may be loaded later."""
        adapters = tuple(served.weights for served in self.adapters.values())
        options = replace(options, enable_lora=self._settings.serves_adapters, adapters=adapters)
        if self._settings.allow_runtime_lora_updating:
            slots, rank = options.max_loras or ADAPTER_SLOTS, options.max_lora_rank or RUNTIME_RANK
            return replace(options, max_loras=slots, max_lora_rank=rank)
        return options

    def _served(self, name: str) -> ServedAdapter | None:
        served = self.adapters.get(name)
        if name and not served and name not in self.base:
            message = f"The model {name[:200]!r} is not served here. Ask for: {', '.join(self.all)}."
            raise ApiError(404, message, "model", "model_not_found")
        return served
