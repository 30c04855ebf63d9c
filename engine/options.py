"""What an engine is started with."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Adapter:
    id: int  # a new one for each time that a name is loaded
    folder: str
    digest: str | None = None  # If it is given, the engine refuses files with another digest.


@dataclass(frozen=True)
class EngineOptions:
    """Fields are named as the flags are. `None` means that the engine works the value out."""

    folder: str  # a local checkpoint; `hub.fetch` turns a hub name into one
    token_count: int | None = None  # ids from here up are padding rows of the head, and are never sampled
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16"] = "auto"
    kernels: Literal["auto", "triton", "plain", "cpu", "torch"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: Literal["int8", "int4", "fp8"] | None = None
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    enforce_eager: bool = False
    target_step_ms: float | None = None
    deterministic: bool = False
    speculation: Literal["auto", "off", "ngram", "mtp"] = "auto"
    num_speculative_tokens: int = 3  # 1 to 7
    language_model_only: bool = False
    min_pixels: int | None = None  # the area that an image is resized into, if not the checkpoint's
    max_pixels: int | None = None
    tokenizer: str | None = None  # a local folder, if not the checkpoint's
    seed: int | None = None  # requests without a seed draw theirs from it, in the order of their arrival
    enable_lora: bool = False
    adapters: tuple[Adapter, ...] = ()  # that are loaded at start
    max_loras: int | None = None
    max_lora_rank: int | None = None


def read_size(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. A unit in bytes means what it says: 4GB, 4GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?b|i)?", value.strip(), re.I) if isinstance(value, str) else None
    if not match:
        return value
    number, prefix, unit = match.groups()
    binary = unit.lower() != "b" if unit else prefix.isupper()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
