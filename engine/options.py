"""The options that an engine is started with."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Adapter:
    # Each load of an adapter gets a new id, even under the same name.
    id: int
    folder: str
    digest: str | None = None  # If a digest is given, the engine refuses files that have another one.


@dataclass(frozen=True)
class EngineOptions:
    """Fields have the names of the flags. `None` means that the engine chooses the value."""

    # This is a local checkpoint. `hub.fetch` turns a hub name into one.
    folder: str
    # Ids from this one up are padding rows of the output head, and are never sampled.
    token_count: int | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16"] = "auto"
    kernels: Literal["auto", "triton", "plain", "cpu", "torch"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: Literal["int8", "int4", "fp8"] | None = None
    # If this is true, a GPU gets the most precise `quantization` that leaves a useful context.
    quantize_to_fit: bool = False
    cpu_offload_gb: float | None = None
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    # These two sizes are in GiB, over all ranks.
    kv_offloading_size: float | None = None
    prefix_cache_size: float = 32
    prefix_cache_dir: str | None = None
    # This many engines may share the machine's memory.
    replicas: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    enforce_eager: bool = False
    target_step_ms: float | None = None
    deterministic: bool = False
    speculation: Literal["auto", "off", "ngram", "mtp", "dflash"] = "auto"
    # This is a block drafter's local folder. `hub.fetch_drafter` turns a hub name into one.
    draft_model: str | None = None
    num_speculative_tokens: int | None = None  # The range is 1 to 15.
    language_model_only: bool = False
    # These two override the checkpoint's bounds on the area that an image is resized to.
    min_pixels: int | None = None
    max_pixels: int | None = None
    # This is the tokenizer's local folder, if it is not the checkpoint's.
    tokenizer: str | None = None
    # Requests without a seed draw theirs from this one, in order of arrival.
    seed: int | None = None
    enable_lora: bool = False
    # These adapters are loaded at startup.
    adapters: tuple[Adapter, ...] = ()
    max_loras: int | None = None
    max_lora_rank: int | None = None
    # If true, the LoRA slots are also sized for adapters that are not known yet.
    allow_runtime_lora_updating: bool = False
    # This adapter is merged into the weights of `folder` while they load.
    merged_adapter: Adapter | None = None
    # The user set these options, perhaps to their defaults. The engine neither changes nor advises them.
    given: tuple[str, ...] = field(default=(), compare=False)


def read_size(value: Any) -> Any:
    """Parses a size. As in vLLM, 32k is 32,000 and 32K is 32,768. 4GB is decimal, and 4GiB is binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?b|i)?", value.strip(), re.I) if isinstance(value, str) else None
    if not match:
        return value
    number, prefix, unit = match.groups()
    binary = unit.lower() != "b" if unit else prefix.isupper()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
