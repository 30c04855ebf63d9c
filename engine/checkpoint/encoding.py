"""Text files, as editors save them."""

import json
from pathlib import Path
from typing import Any

from pagemill.engine.errors import StartupError


def decoded(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def read_object(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, in any of those encodings. Empty if there is none."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Download the model again.") from None
