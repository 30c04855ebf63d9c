"""The server's side of a LoRA adapter: its digest, its chat template, and whether it fits the base model's tokens."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pagemill.engine.checkpoint.encoding import decoded, read_object
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.errors import StartupError
from pagemill.engine.options import Adapter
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


def open_adapter(id: int, folder: Path, base: Text, base_names: list[str]) -> ServedAdapter:
    """Raises StartupError if the adapter's files do not fit the base model. The engine checks its tensors later."""
    try:
        served = ServedAdapter(Adapter(id, str(folder), adapter_digest(folder)), base.with_template_from(folder))
        if base.tokenizer.present:
            _check_tokens(folder, base.tokenizer)
        trained_on = read_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    except (OSError, ValueError, TypeError, LookupError, AttributeError, StartupError) as error:
        raise StartupError(f"The adapter in {folder} cannot be used: {str(error).rstrip('.')}.") from None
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
                "Merge it into the model, and serve that with the adapter's tokenizer"
            )


def _short_name(model: str) -> str:
    """Returns a model's name without its owner or parent folders, which differ between copies of the same model."""
    if cached := re.search(r"models--(?:[^/]+?--)?([^/]+)/snapshots/", model):
        return cached[1].lower()
    return Path(model).name.lower()
