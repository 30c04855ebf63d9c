"""Warns about tensors and files that a checkpoint has and that the loaded model does not use."""

import re

from pagemill.engine.checkpoint.files import stray_files
from pagemill.engine.weights.rounding import GROUP
from pagemill.engine.weights.shards import Shards

# These tensors are unused by design. They follow from the config, or are static scales for activations, which stay in
# 16 bits or are scaled dynamically.
NO_WEIGHTS = re.compile(r".*\.(inv_freq|weight_shape|(input|input_global|output|[qkv])_(scale|zero_point))")
# One warning lists at most this many names.
NAMED = 4


def unused_tensors(shards: Shards) -> list[str]:
    unused = [name for name, stored in shards.tensors.items() if stored.name not in shards.used]
    head = {name for name in shards.tensors if name.startswith("mtp.")}
    # The whole MTP head is unused on purpose when --speculation chose other drafts.
    if head <= set(unused) and any(name.startswith("mtp.fc.") for name in head):
        unused = [name for name in unused if name not in head]
    return [name for name in unused if not NO_WEIGHTS.fullmatch(name) and not _empty_bias(shards, name)]


def leftovers(shards: Shards, bits: int, fp8_kv: bool) -> list[str]:
    """Returns warnings about the unused parts of the checkpoint. `bits` is what `--quantization` asked for."""
    ragged = [
        name
        for name, stored in shards.tensors.items()
        if bits and name.endswith(".weight") and len(stored.shape) == 2 and stored.shape[1] % GROUP
    ]
    kv_scales = [name for name in shards.tensors if fp8_kv and name.endswith((".k_scale", ".v_scale"))]
    kinds = {
        "The checkpoint has tensors that are not used, so answers may not be the model's own": unused_tensors(shards),
        "Files in the model's folder are not read, since no index names them with the rest": stray_files(shards.folder),
        f"--quantization leaves matrices alone whose columns are no multiple of {GROUP}": ragged,
        "--kv-cache-dtype fp8 keeps keys and values unscaled, and does not use the checkpoint's scales": kv_scales,
    }
    return [f"{text}: {_listed(names)}." for text, names in kinds.items() if names]


def _empty_bias(shards: Shards, name: str) -> bool:
    """Detects an all-zero bias, which AutoGPTQ gives to every module."""
    return name.endswith(".bias") and not shards.read_floats(shards.tensors[name]).any()


def _listed(names: list[str]) -> str:
    listed = ", ".join(sorted(names)[:NAMED])
    return f"{listed} and {len(names) - NAMED} more" if len(names) > NAMED else listed
