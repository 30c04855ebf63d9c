"""Autotuning results, passed self-tests and crash records, kept as small files in Triton's cache."""

import hashlib
from functools import cache
from pathlib import Path

import torch
import triton
from triton.runtime.cache import FileCacheManager

from pagemill.kernels import interface


class TuningCache:
    """Entries are valid for one kind of card, one dtype, and one version of torch, triton and our kernels."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._files = FileCacheManager(_digest(card, dtype, torch.__version__, triton.__version__, _sources()))

    def path(self, name: str) -> Path:
        return Path(self._files.cache_dir, _digest(name))

    def get(self, name: str) -> str:
        """Returns an empty string if there is no such entry."""
        try:
            return self.path(name).read_text()
        except FileNotFoundError:
            return ""

    def put(self, name: str, text: str) -> None:
        self._files.put(text, _digest(name), binary=False)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _sources() -> str:
    folders = Path(interface.__file__).parent, Path(__file__).parent
    return _digest(*(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))
