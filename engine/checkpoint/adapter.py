"""What the server needs to know about a PEFT adapter before an engine reads its tensors."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX_FILE, SINGLE_FILE
from pagemill.engine.errors import StartupError

# PEFT saves the whole embedding or head under one of these names, depending on what wraps it.
VOCABULARY_COPY = re.compile(r".*\b(embed_tokens|lm_head)(\.base_layer|\.original_module|\.token_adapter)*\.weight")


class IsAdapter(StartupError):
    """A folder or repository that was named as a model holds an adapter."""


def refuse_adapter(model: str, files: Collection[str]) -> None:
    """Raises IsAdapter if these files are an adapter's. A merged model may still have the adapter's beside its own."""
    has_model = any(file in (SINGLE_FILE, INDEX_FILE) or file.endswith(".gguf") for file in files)
    if ADAPTER_CONFIG in files and not has_model:
        raise IsAdapter(f"{model} is a LoRA adapter, and a whole model is needed here. Name its base model.")


def refuse_training_folder(folder: str | Path) -> None:
    """Points to the newest checkpoint if a folder is a trainer's output, and holds no model or adapter itself."""
    if any(os.path.exists(Path(folder, name)) for name in ("config.json", ADAPTER_CONFIG)):
        return
    if checkpoints := [path for path in Path(folder).glob("*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]:
        newest = max(checkpoints, key=lambda path: int(path.name.partition("-")[2]))
        raise StartupError(f"{folder} is a trainer's output folder. Name one of its checkpoints, such as {newest}.")


def unusable(folder: str | Path, cause: object, can_merge: bool = False) -> StartupError:
    """With `can_merge`, the cause only keeps the adapter from being served beside its base model."""
    remedy = f" `pagemill serve {folder}` merges it into its base model while loading." if can_merge else ""
    return StartupError(f"The adapter in {folder} cannot be used: {str(cause).rstrip('.')}.{remedy}")


def saved_vocab_size(folder: Path) -> int | None:
    """Returns the rows of the embedding or head that an adapter holds whole, as it does after they were resized."""
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "np", backend="pread") as file:
            name = next(filter(VOCABULARY_COPY.fullmatch, file.keys()), None)
            return int(file.get_slice(name).get_shape()[0]) if name else None
    except (OSError, SafetensorError, IndexError) as error:
        raise unusable(folder, error) from None
