"""Warnings about what a checkpoint holds and the model that was built from it does not."""

import re

from pagemill.engine.checkpoint.files import stray_files
from pagemill.engine.weights.rounding import GROUP
from pagemill.engine.weights.shards import Shards

# These follow from the config, or are for rounding activations, which keep their 16 bits or find their own scales.
NO_WEIGHTS = re.compile(r".*\.(inv_freq|weight_shape|(input|output|[qkv])_(scale|zero_point))")
NAMED = 4  # in one warning


def leftovers(shards: Shards, bits: int, fp8_kv: bool) -> list[str]:
    """`bits` is what `--quantization` asked for."""
    unused = [name for name, stored in shards.tensors.items() if stored.name not in shards.used]
    head = {name for name in shards.tensors if name.startswith("mtp.")}
    if head <= set(unused) and any(name.startswith("mtp.fc.") for name in head):  # --speculation chose other drafts
        unused = [name for name in unused if name not in head]
    unused = [name for name in unused if not NO_WEIGHTS.fullmatch(name) and not _empty_bias(shards, name)]
    ragged = [
        name
        for name, stored in shards.tensors.items()
        if bits and name.endswith(".weight") and len(stored.shape) == 2 and stored.shape[1] % GROUP
    ]
    kv_scales = [name for name in shards.tensors if fp8_kv and name.endswith((".k_scale", ".v_scale"))]
    kinds = {
        "The checkpoint has tensors that are not used, so answers may not be the model's own": unused,
        "Files in the model's folder are not read, since no index names them with the rest": stray_files(shards.folder),
        f"--quantization leaves matrices alone whose columns are no multiple of {GROUP}": ragged,
        "--kv-cache-dtype fp8 keeps keys and values unscaled, and does not use the checkpoint's scales": kv_scales,
    }
    return [f"{text}: {_listed(names)}." for text, names in kinds.items() if names]


def _empty_bias(shards: Shards, name: str) -> bool:
    """AutoGPTQ gives every module a bias."""
    return name.endswith(".bias") and not shards.read(shards.tensors[name]).any()


def _listed(names: list[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:NAMED]) + f" and {len(names) - NAMED} more" * (len(names) > NAMED)
