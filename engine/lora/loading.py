"""Reads a LoRA adapter as PEFT saves it. Any tensor or setting that would be ignored is refused by name instead."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, text_name
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.errors import StartupError
from pagemill.engine.lora.slots import Factors, LoraSlots, Target, padded, targets_of
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.engine.sizing import ADAPTER_SLOTS

TENSOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])\.weight")
# These settings change the arithmetic, and are not supported. PEFT names each new variant `use_*`.
UNSUPPORTED = re.compile(
    r"use_(?!rslora).*|lora_bias|modules_to_save|layer_replication|target_parameters|trainable_token_indices"
    r"|alora_invocation_tokens|arrow_config|kasa_config"
)
# These values of `init_lora_weights` leave the base model's weights as they are. Most others subtract from them.
HARMLESS_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class Pair(NamedTuple):
    """The names of a module's A and B tensors in the file, with their rank and scale."""

    a: str
    b: str
    rank: int
    scale: float


def make_slots(
    options: EngineOptions, config: ModelConfig, shard: Shard, dtype: torch.dtype, device: torch.device
) -> LoraSlots:
    ranks = [greatest_rank(adapter.folder, targets_of(config)) for adapter in options.adapters]
    all_known = ranks and not options.allow_runtime_lora_updating
    slots = options.max_loras or (min(len(ranks), ADAPTER_SLOTS) if all_known else ADAPTER_SLOTS)
    return LoraSlots(shard.config(config), slots, options.max_lora_rank or padded(max(ranks, default=1)), dtype, device)


def greatest_rank(folder: str, targets: list[Target]) -> int:
    """Returns an adapter's largest rank, after every check that does not need its weights."""
    with _opened(folder, targets) as (_, pairs):
        return max(pair.rank for pair in pairs.values())


def read_adapter(
    adapter: Adapter, targets: list[Target], most_rank: int, dtype: torch.dtype, on_progress: Callable[[], None]
) -> tuple[Factors, str]:
    """Returns the factors on the host, with the scale folded into B, and the digest of the files."""
    factors = []
    with _opened(adapter.folder, targets) as (file, pairs):
        if (rank := max(pair.rank for pair in pairs.values())) > most_rank:
            raise ValueError(f"its rank is {rank}, and --max-lora-rank allows {most_rank}")
        for _, _, modules, columns in targets:
            rank = padded(max(pairs[module].rank if module in pairs else 0 for module in modules))
            a = torch.zeros((len(modules), rank, columns), dtype=dtype)
            b = torch.zeros((rank, sum(modules.values())), dtype=dtype)
            for module, part_a, part_b in zip(modules, a, b.split(list(modules.values()), 1)):
                if pair := pairs.get(module):
                    part_a[: pair.rank] = file.get_tensor(pair.a)
                    part_b[: pair.rank] = file.get_tensor(pair.b).float().T * pair.scale
                    if not (part_a.isfinite().all() and part_b.isfinite().all()):
                        raise ValueError(f"{module} has values that are not finite in {dtype}")
            factors.append((a.flatten(0, 1), b))
            on_progress()
        # The digest is taken last, so that it also detects a change during the read.
        digest = adapter_digest(adapter.folder)
        if adapter.digest not in (None, digest):
            raise ValueError("its files have changed since it was loaded. Load it again")
    return factors, digest


@contextmanager
def _opened(folder: str, targets: list[Target]) -> Iterator[tuple[Any, dict[str, Pair]]]:
    try:
        settings = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
        _check_settings(settings)
        # The file is not memory-mapped, because a trainer that rewrote it would crash the engine with SIGBUS.
        with safe_open(Path(folder, ADAPTER_WEIGHTS), "pt", backend="pread") as file:
            yield file, _pairs(file, settings, targets)
    except (OSError, ValueError, TypeError, AttributeError, re.error, SafetensorError) as error:
        raise StartupError(f"The adapter in {folder} cannot be used: {str(error).rstrip('.')}.") from None


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"its peft_type is {settings['peft_type']}, and only LORA is supported")
    unsupported = [key for key, value in settings.items() if value and UNSUPPORTED.fullmatch(key)]
    if settings.get("bias", "none") != "none":
        unsupported.append("bias")
    if unsupported:
        raise ValueError(f"{', '.join(unsupported)} is not supported. Merge it into the model, and serve that")
    if str(init := settings.get("init_lora_weights")).lower() not in HARMLESS_INITS:
        raise ValueError(
            f"init_lora_weights={init} may have changed the base model's weights. Have PEFT convert it to plain LoRA"
        )


def _pairs(file: Any, settings: dict[str, Any], targets: list[Target]) -> dict[str, Pair]:
    shapes = {module: (rows, target.columns) for target in targets for module, rows in target.modules.items()}
    pairs, names = dict[str, Pair](), set(file.keys())
    for name in sorted(names):
        if not (match := TENSOR.fullmatch(name)):
            raise ValueError(f"{name} is not a lora_A or lora_B weight")
        a, b = (f"{name[: match.start(2)]}{side}.weight" for side in "AB")
        if missing := {a, b} - names:
            raise ValueError(f"it lacks {missing.pop()}")
        # `all-linear` also adapts the vision tower, but training on text leaves those B matrices at zero.
        if name == b or ("visual." in name and not file.get_tensor(b).any()):
            continue
        if (module := text_name(match[1]) or "") not in shapes or module in pairs:
            raise ValueError(
                f"{name} matches no projection that can be adapted, or one that already is. Those are attention's, "
                "DeltaNet's and a dense MLP's, and not experts, embeddings, the head or the vision tower"
            )
        (rows, columns), found = shapes[module], [file.get_slice(each).get_shape() for each in (a, b)]
        rank = found[0][0] if found[0] else 0
        if not rank or found != [[rank, columns], [rows, rank]]:
            raise ValueError(f"{match[1]} has the shapes {found}, and this model's projection is {rows} by {columns}")
        divisor = rank**0.5 if settings.get("use_rslora") else rank
        pairs[module] = Pair(a, b, rank, _alpha(settings, match[1]) / divisor)
    if not pairs:
        raise ValueError("it adapts no projection")
    return pairs


def _alpha(settings: dict[str, Any], module: str) -> float:
    """Returns a module's alpha. The first regular expression in `alpha_pattern` that matches its name's end wins."""
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    if not isinstance(settings.get("lora_alpha"), int | float):
        raise ValueError(f"{ADAPTER_CONFIG} has no number for lora_alpha")
    return settings["lora_alpha"]
