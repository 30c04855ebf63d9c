"""Decides whether a checkpoint supports images, and with which settings. The server and the engine both use it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pagemill.engine.checkpoint.config import HYBRID_TYPES, raw_config
from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import VISION, is_gguf, tower_files
from pagemill.engine.errors import StartupError
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.options import EngineOptions

# transformers 5 saves the image processor's settings inside the second file.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
FLOATS = ("BF16", "F16", "F32")
# These defaults are the published checkpoints' values.
LEAST_PIXELS, MOST_PIXELS = 2**16, 2**24
MARKUP = ("vision_start_token_id", "image_token_id", "vision_end_token_id")


class UnusableTower(Exception):
    """A multimodal checkpoint's vision tower cannot be used. The message gives the reason."""


def has_tower(config: dict[str, Any]) -> bool:
    return config.get("model_type") in HYBRID_TYPES and bool(config.get("vision_config"))


def read_vision(options: EngineOptions, warn: Callable[[str], object]) -> VisionSpec | None:
    """Returns None for text only. A checkpoint with an unusable vision tower is served as text only, with a warning."""
    folder, config = Path(options.folder), raw_config(options.folder, options.hf_overrides)
    if options.language_model_only or not has_tower(config):
        return None
    try:
        spec = vision_spec(config, _processor(folder), options)
        # A GGUF tower's tensors were checked when its folder was made.
        if options.load_format != "dummy" and not is_gguf(folder):
            tower_tensors(folder, spec)
        return spec
    except (UnusableTower, StartupError) as error:
        cause = str(error).rstrip(".")
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"its vision settings cannot be read ({error!r})"
    warn(f"The model is served as text only, since {cause}. --language-model-only asks for that without this notice.")
    return None


def tower_tensors(folder: Path, spec: VisionSpec) -> dict[str, tuple[Path, str]]:
    """Returns the file and the stored name of each tensor in `spec.shapes`."""
    shapes, found = spec.shapes, {}
    for path in (folder / file for file in tower_files(folder)):
        if not os.path.exists(path):
            raise UnusableTower(f"it lacks {path.name}")
        try:
            with safe_open(path, "np") as file:
                for stored in file.keys():  # noqa: SIM118
                    if (match := VISION.search(stored)) and (name := stored[match.end() :]) in shapes:
                        part = file.get_slice(stored)
                        if part.get_dtype() not in FLOATS or tuple(part.get_shape()) != shapes[name]:
                            raise UnusableTower(
                                f"{stored} is quantised, or does not have the shape that config.json implies"
                            )
                        found[name] = path, stored
        except (OSError, SafetensorError) as error:
            raise UnusableTower(f"{path.name} cannot be read ({error})") from None
    if missing := [name for name in shapes if name not in found]:
        raise UnusableTower(f"it lacks the tensor visual.{missing[0]}")
    return found


def _processor(folder: Path) -> dict[str, Any]:
    alone, nested = (read_object(folder / file) for file in PROCESSOR_FILES)
    if not (settings := nested.get("image_processor") or alone):
        raise UnusableTower(f"it lacks {PROCESSOR_FILES[0]}")
    return settings


def vision_spec(config: dict[str, Any], processor: dict[str, Any], options: EngineOptions) -> VisionSpec:
    tower, text, size = config["vision_config"], config.get("text_config") or config, processor.get("size") or {}
    if tower.get("deepstack_visual_indexes") or tower.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise UnusableTower("its vision tower is not of Qwen3.5's kind")
    if tower["out_hidden_size"] != text["hidden_size"] or tower["hidden_size"] % (4 * tower["num_heads"]):
        raise UnusableTower("the sizes in its vision_config do not fit together")
    most = int(options.max_pixels or processor.get("max_pixels") or size.get("longest_edge") or MOST_PIXELS)
    least = int(options.min_pixels or processor.get("min_pixels") or size.get("shortest_edge") or LEAST_PIXELS)
    before, pad, after = (int(config[key]) for key in MARKUP)
    rope = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    return VisionSpec(
        depth=int(tower["depth"]),
        hidden_size=int(tower["hidden_size"]),
        heads=int(tower["num_heads"]),
        intermediate_size=int(tower["intermediate_size"]),
        out_width=int(tower["out_hidden_size"]),
        patch=int(tower["patch_size"]),
        merge=int(tower["spatial_merge_size"]),
        frames=int(tower["temporal_patch_size"]),
        table_side=round(tower["num_position_embeddings"] ** 0.5),
        mean=tuple(map(float, processor.get("image_mean") or [0.5] * 3)),
        std=tuple(map(float, processor.get("image_std") or [0.5] * 3)),
        least_pixels=min(least, most),
        most_pixels=most,
        markup=(before, pad, after),
        sections=tuple(map(int, rope.get("mrope_section") or (11, 11, 10))),
    )
