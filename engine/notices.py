"""Collects warnings and timings during startup. They reach the server's log through `EngineInfo`."""

import time
from dataclasses import dataclass, field


@dataclass
class Notices:
    warnings: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    autotuning: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)
    _since: float = field(default_factory=time.perf_counter)

    def end_phase(self, name: str) -> None:
        now = time.perf_counter()
        self.phases[name] = now - self._since
        self._since = now

    def fall_back(self, name: str, message: str) -> None:
        if name not in self.fallbacks:
            self.fallbacks.append(name)
        self.warnings.append(f"{message} Please report this with the output of `pagemill check`.")
