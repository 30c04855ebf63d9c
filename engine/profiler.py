"""A trace of the engine's steps, for Perfetto."""

import time
from pathlib import Path

import torch


class Profiler:
    def __init__(self) -> None:
        self._profile: torch.profiler.profile | None = None

    def start(self) -> None:
        if self._profile is None:
            self._profile = torch.profiler.profile(activities=torch.profiler.supported_activities())
            self._profile.start()

    def stop(self, folder: str | Path) -> Path:
        if self._profile is None:
            raise RuntimeError("No profile is being taken. Call /start_profile first.")
        profile, self._profile = self._profile, None
        profile.stop()
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder) / f"pagemill-{time.time_ns() // 1_000_000}.trace.json.gz"
        profile.export_chrome_trace(str(path))
        return path
