"""Reads text files in any encoding that an editor may have saved them in."""

import json
from pathlib import Path
from typing import Any

from pagemill.engine.errors import StartupError


def decoded(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def read_object(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files. Returns an empty dict if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Download the model again.") from None
