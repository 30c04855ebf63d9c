"""What a request's `model` may be: a name of the base model, or of a LoRA adapter, which the engine knows by its id."""

from dataclasses import replace
from itertools import count

from pagemill.engine.checkpoint import hub
from pagemill.engine.errors import StartupError
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.engine.start.sizing import ADAPTER_SLOTS
from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings

RUNTIME_RANK = 16  # vLLM's default, for adapters that are not known at start


class ServedNames:
    def __init__(self, settings: Settings, model: str, access: hub.Access = hub.USUAL) -> None:
        self.base = settings.served_model_name or [model]
        self.adapters: dict[str, Adapter] = {}
        self._settings, self._access, self._ids = settings, access, count()
        for name, _, path in (entry.partition("=") for entry in settings.lora_modules):
            if name in self.all:
                raise StartupError(
                    f"--lora-modules names {name!r}, which is already the name of a model or an adapter."
                )
            self.adapters[name] = self.fetch(path)

    @property
    def all(self) -> list[str]:
        return [*self.base, *self.adapters]

    def fetch(self, path: str) -> Adapter:
        """May download. Each call gives a new id, so the engine reads the folder again."""
        return Adapter(next(self._ids), str(hub.fetch_adapter(path, self._access)))

    def adapter(self, name: str) -> Adapter | None:
        """None is the base model."""
        adapter = self.adapters.get(name)
        if name and not adapter and name not in self.base:
            message = f"The model {name[:200]!r} is not served here. Ask for: {', '.join(self.all)}."
            raise ApiError(404, message, "model", "model_not_found")
        return adapter

    def in_options(self, options: EngineOptions) -> EngineOptions:
        """The engine makes room for the adapters that it starts with, unless more may come."""
        options = replace(options, enable_lora=self._settings.serves_adapters, adapters=tuple(self.adapters.values()))
        if self._settings.allow_runtime_lora_updating:
            slots, rank = options.max_loras or ADAPTER_SLOTS, options.max_lora_rank or RUNTIME_RANK
            return replace(options, max_loras=slots, max_lora_rank=rank)
        return options
