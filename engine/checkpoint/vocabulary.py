"""Loads a checkpoint's tokenizer, and maps tokens to bytes. Both the server and the grammar processes use it."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tokenizers import Regex, Tokenizer, pre_tokenizers

from pagemill.engine.checkpoint.encoding import decoded, read_object
from pagemill.engine.errors import StartupError

_OLDER_FORMS = ("vocab.json", "tokenizer.model")
_CONVERT = (
    "import sys; from transformers import AutoTokenizer;"
    "tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False);"
    "sys.stdout.buffer.write(tokenizer.backend_tokenizer.to_str().encode())"
)

# A byte-level vocabulary spells printable bytes as themselves, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {256 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """Returns None if the folder holds no tokenizer in any form."""
    path = folder / "tokenizer.json"
    if not path.exists() and not any((folder / name).exists() for name in _OLDER_FORMS):
        return None
    pattern = read_object(folder / "tokenizer_config.json").get("pretokenize_regex")
    try:
        source = path.read_bytes() if path.exists() else _convert(folder)
        tokenizer = Tokenizer.from_str(decoded(source))
        if pattern:
            _restore_split(tokenizer, pattern)
    # tokenizers raises plain Exception.
    except Exception as error:
        raise StartupError(f"The tokenizer in {folder} cannot be read ({error}). Download the model again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _restore_split(tokenizer: Tokenizer, pattern: str) -> None:
    """Restores the split pattern where transformers saved Qwen2's, which splits Hindi and Thai at each vowel sign."""
    steps, marks = tokenizer.pre_tokenizer, r"\p{M}"
    if isinstance(steps, pre_tokenizers.Sequence) and marks in pattern:
        saved = json.loads(steps[0].__getstate__()).get("pattern", {}).get("Regex")
        if saved and marks not in saved:
            steps[0] = pre_tokenizers.Split(Regex(pattern), "isolated")


def _convert(folder: Path) -> bytes:
    """Converts an older tokenizer to tokenizer.json. It runs in a subprocess, because transformers imports torch."""
    done = subprocess.run([sys.executable, "-c", _CONVERT, str(folder)], capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout


def byte_reader(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Returns a function from a token id to its bytes, which may be part of a character. An unused id gives b""."""
    added = tokenizer.get_added_tokens_decoder()
    byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["a", "Ġ", "b"]) == "a b"

    def read(token: int) -> bytes:
        if token in added:
            return added[token].content.encode()
        spelling = tokenizer.id_to_token(token) or ""
        if byte_level:
            return spelling.translate(_TO_LATIN1).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    return read
