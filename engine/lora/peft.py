"""Opens an adapter as PEFT saves it, and sorts its tensors by the base model's tensor that they change."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.checkpoint.adapter import unusable
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VISION, text_name
from pagemill.engine.weights.shards import Shards, Stored, read_header

CPU = torch.device("cpu")
VOCABULARY = ("embed_tokens.weight", "lm_head.weight")
# These settings change the arithmetic in ways that are not supported. PEFT names each new variant `use_*`.
UNSUPPORTED = re.compile(r"use_(?!rslora|dora).*|layer_replication|alora_invocation_tokens|arrow_config|kasa_config")
# These values of `init_lora_weights` leave the base model's weights as they are. Most others subtract from them.
HARMLESS_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# This maps the end of a tensor's name to the module's tensor that it changes, and to its field in `Change`.
SUFFIXES = {
    ".lora_A.weight": ("weight", "a"),
    ".lora_B.weight": ("weight", "b"),
    ".lora_embedding_A": ("weight", "a"),
    ".lora_embedding_B": ("weight", "b"),
    ".lora_B.bias": ("bias", "added"),
    ".lora_magnitude_vector": ("weight", "magnitude"),
    ".lora_magnitude_vector.weight": ("weight", "magnitude"),
    ".trainable_tokens_delta": ("weight", "token_rows"),
}
# PEFT puts a module that it wraps under one of these names.
WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


@dataclass
class Change:
    """The tensors that change one tensor of the base model. They apply in the order of these fields."""

    module: str  # This is PEFT's name for the module, which the config's patterns match.
    # This copy of the whole tensor was saved from inside a wrapper. It differs from the base model's after a resize.
    wrapped: Stored | None = None
    # This copy is from `modules_to_save`, or from a module that PEFT does not wrap.
    saved: Stored | None = None
    # These replace the rows of trained tokens.
    token_rows: Stored | None = None
    # B A is added, times the scale. For an embedding it is transposed first.
    a: Stored | None = None
    b: Stored | None = None
    # This is B's bias. It is added to the module's bias, times the scale.
    added: Stored | None = None
    # DoRA rescales each output's weights to this norm.
    magnitude: Stored | None = None

    @property
    def whole(self) -> Stored | None:
        return self.saved or self.wrapped

    @property
    def transposed(self) -> bool:
        return self.a is not None and self.a.name.endswith("lora_embedding_A")


class AdapterFiles(Shards):
    """`changes` has the names of the base model's tensors as keys, with `visual.` before the vision tower's.

    Two stacks of experts share a module, so theirs are keyed by PEFT's own nested names.
    """

    shows_progress = False

    def __init__(self, folder: Path, resources: ExitStack) -> None:
        self.settings: dict[str, Any] = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        _check_settings(self.settings)
        super().__init__(folder, CPU, resources)
        self.changes = _changes(self.tensors)

    def open_tensors(self, resources: ExitStack) -> dict[str, Stored]:
        return read_header(resources.enter_context(FileIO(self.folder / ADAPTER_WEIGHTS)), with_tower=True)

    def floats(self, stored: Stored, rows: slice | None = None) -> Tensor:
        values = self.read(stored, rows).float()
        if not values.isfinite().all():
            raise unusable(self.folder, f"{stored.name} has values that are not finite")
        return values

    def scale(self, module: str, rank: int) -> float:
        """Returns the factor of B A. Alpha is that of the first entry in `alpha_pattern` that matches."""
        with explained(self.folder):
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            alpha = next(matches, self.settings.get("lora_alpha"))
            if not isinstance(alpha, int | float):
                raise ValueError(f"{ADAPTER_CONFIG} has no number for lora_alpha")
            return float(alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))


@contextmanager
def open_adapter(folder: str) -> Iterator[AdapterFiles]:
    """The files are not memory-mapped, because a trainer that rewrote one would crash the engine with SIGBUS."""
    with ExitStack() as resources:
        with explained(folder):
            files = AdapterFiles(Path(folder), resources)
        yield files


@contextmanager
def explained(folder: str | Path) -> Iterator[None]:
    """Turns the errors that malformed files cause into a StartupError that names the adapter."""
    try:
        yield
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, re.error) as error:
        raise unusable(folder, error) from None


def _check_settings(settings: dict[str, Any]) -> None:
    remedy = "Merge it with PEFT's merge_and_unload, and serve the result"
    if settings.get("peft_type", "LORA") not in ("LORA", "TRAINABLE_TOKENS"):
        raise ValueError(f"its peft_type is {settings['peft_type']}, and only LORA is supported. {remedy}")
    if unsupported := [key for key, value in settings.items() if value and UNSUPPORTED.fullmatch(key)]:
        raise ValueError(f"{', '.join(unsupported)} is not supported. {remedy}")
    if str(init := settings.get("init_lora_weights")).lower() not in HARMLESS_INITS:
        raise ValueError(
            f"init_lora_weights={init} may have changed the base model's weights. Have PEFT convert it to plain LoRA"
        )


def _changes(tensors: dict[str, Stored]) -> dict[str, Change]:
    changes: dict[str, Change] = {}
    for stored_name, stored in sorted(tensors.items()):
        name = stored_name.removeprefix("base_model.model.")
        if suffix := next(filter(name.endswith, SUFFIXES), None):
            module, (tensor, field) = name.removesuffix(suffix).removesuffix(".token_adapter"), SUFFIXES[suffix]
        elif ".modules_to_save." in name and stored_name.replace(".modules_to_save.", ".") in tensors:
            continue
        else:
            field = "wrapped" if WRAPPED.search(name) else "saved"
            module, _, tensor = WRAPPED.sub("", name).rpartition(".")
        change = changes.setdefault(_base_name(f"{module}.{tensor}"), Change(module))
        if getattr(change, field):
            raise ValueError(f"{stored_name} changes a tensor that already is changed in that way")
        setattr(change, field, stored)
    for change in changes.values():
        if (present := change.a or change.b or change.magnitude) and not (change.a and change.b):
            raise ValueError(f"it has {present.name}, and lacks {change.module}.lora_{'B' if change.a else 'A'}")
    if not changes:
        raise ValueError("it adapts no projection")
    return changes


def _base_name(name: str) -> str:
    if tower := VISION.search(name):
        return f"visual.{name[tower.end() :]}"
    return text_name(name) or name
