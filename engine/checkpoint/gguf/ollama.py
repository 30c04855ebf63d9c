"""Finds the files of a model that Ollama has pulled to this machine."""

import logging
import os
import re
from pathlib import Path

from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.gguf.choice import GgufFiles
from pagemill.engine.errors import StartupError

log = logging.getLogger("pagemill")

NAME = re.compile(r"(?:(?:(?P<host>\w[\w.-]*)/)?(?P<owner>\w[\w.-]*)/)?(?P<name>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?")
# The second is where Ollama keeps its models when it runs as a Linux service.
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
MEDIA_TYPE = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
# This maps generation_config.json's keys to a Modelfile's parameters.
SAMPLING = {key: key for key in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
SAMPLING["repetition_penalty"] = "repeat_penalty"


def pulled_files(model: str) -> GgufFiles | None:
    """Returns None if Ollama has no model of this name. OWNER/NAME with no tag always means the Hugging Face hub."""
    name = NAME.fullmatch(model)
    if not name or os.path.exists(model) or (name["owner"] and not name["host"] and not name["tag"]):
        return None
    place = name["host"] or "registry.ollama.ai", name["owner"] or "library", name["name"], name["tag"] or "latest"
    for store in [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else STORES:
        root = Path(os.path.abspath(os.path.expanduser(store)))
        if os.path.isfile(manifest := root.joinpath("manifests", *place)):
            return _files(model, _layers(manifest, root / "blobs"))
    if name["tag"] and not name["owner"] and not os.path.isdir(name["name"]):
        raise StartupError(f"Ollama has no model {model} here. Run `ollama pull {model}`, or set OLLAMA_MODELS.")
    return None


def _layers(manifest: Path, blobs: Path) -> dict[str, list[Path]]:
    """Returns the manifest's files by their kind, such as `model` or `params`."""
    layers: dict[str, list[Path]] = {}
    try:
        for layer in read_object(manifest)["layers"]:
            if not DIGEST.fullmatch(layer["digest"]):
                raise ValueError("a digest is invalid")
            kind = layer["mediaType"].removeprefix(MEDIA_TYPE)
            layers.setdefault(kind, []).append(blobs / layer["digest"].replace(":", "-"))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise StartupError(f"Ollama's manifest {manifest} is damaged ({error!r}). Pull the model again.") from None
    return layers


def _files(model: str, layers: dict[str, list[Path]]) -> GgufFiles:
    if "model" not in layers:
        raise StartupError(f"Ollama's {model} has no GGUF file, as with an MLX or cloud model. Pull another tag.")
    if "adapter" in layers:
        raise StartupError(
            f"Ollama's {model} has a GGUF adapter, which is not supported. "
            "Name its base model, and give the PEFT adapter in --lora-modules."
        )
    if "system" in layers or "messages" in layers:
        log.warning("The system prompt and messages in the Modelfile of %s are not used. Send them in requests.", model)
    parameters = read_object(layers["params"][0]) if "params" in layers else {}
    sampling = {key: parameters[stored] for key, stored in SAMPLING.items() if stored in parameters}
    mmproj, mtp = (layers[kind][0] if kind in layers else None for kind in ("projector", "draft"))
    return GgufFiles(layers["model"], mmproj, mtp, sampling)
