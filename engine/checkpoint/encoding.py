"""Text files, as editors save them."""

import json


def decoded(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))
