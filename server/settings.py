"""Every setting of `pagemill serve`. A field is a flag, a key of the config file and a PAGEMILL_* variable."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from pagemill.engine.ipc.messages import DEFAULT_TOP_LOGPROBS, MAX_TOP_LOGPROBS
from pagemill.engine.options import EngineOptions, read_size
from pagemill.server.attachments.flags import image_count, pixel_bounds

MAX_DRAFTS = 15
# These values of --quantization only name a checkpoint's format. Each maps to the `quant_method`s that match it.
CHECKPOINT_METHODS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq", "marlin"), ("gptq",)),
    **dict.fromkeys(("moe_wna16", "auto-round", "auto_round", "inc"), ("awq", "gptq")),
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    "gguf": ("gguf",),
}
# This maps vLLM's spellings of a setting's values to ours.
VLLM_VALUES: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},
    "mamba_ssm_cache_dtype": {"bfloat16": "float16"},
    "load_format": dict.fromkeys(
        ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "hf", "gguf"), "auto"
    ),
    "quantization": {"none": None},
    "max_model_len": {"auto": None, "-1": None},
    # An empty string is vLLM's default for "no folder". As a path, it would mean the working directory.
    "allowed_local_media_path": {"": None},
    "log_level": {"debug": "info", "info": "info", "warning": "warning", "error": "error", "critical": "error"},
}


def _words(value: Any) -> Any:
    """Parses a list that was given as one string: either a JSON array, or words separated by spaces."""
    if not isinstance(value, str):
        return value
    return _json(value) if value.lstrip().startswith("[") else value.split()


def _json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"should be JSON ({error})") from None


def _modules(value: Any) -> Any:
    """Parses --lora-modules. A single entry in vLLM's JSON form may contain spaces, so it is not split."""
    lone = isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))
    return [value] if lone else _words(value)


def _module(value: Any) -> str:
    """Normalises a LoRA module to NAME=PATH. It also accepts vLLM's {"name": NAME, "path": PATH}."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json(value)
    if isinstance(value, dict):
        name, path = value.get("name"), value.get("path")
    else:
        name, _, path = str(value).partition("=")
    if not (name and path) or "=" in str(name):
        raise ValueError('should be NAME=PATH, or JSON with a "name" and a "path"')
    return f"{name}={path}"


def _bare_hosts(hosts: list[str]) -> list[str]:
    if any(re.search(r"[/*,@\s]", host) for host in hosts):
        raise ValueError("should be names of hosts with spaces between, such as example.com or example.com:8443")
    return [host.lower() for host in hosts]


def _usable_keys(keys: list[SecretStr]) -> list[SecretStr]:
    """Rejects an empty list of keys, which would leave the server open. Pydantic does not run this on the default."""
    if not keys or not all(key.get_secret_value().strip() for key in keys):
        raise ValueError("should not be empty")
    return keys


def _offered_logprobs(count: int) -> int:
    """Lowers --max-logprobs to what is offered. In vLLM, -1 means the whole vocabulary."""
    return MAX_TOP_LOGPROBS if count == -1 else min(count, MAX_TOP_LOGPROBS)


MaxLogprobs = Annotated[int, Field(ge=-1), AfterValidator(_offered_logprobs)]
Module = Annotated[str, BeforeValidator(_module)]
Size = Annotated[int, BeforeValidator(read_size), Field(gt=0, lt=2**63)]
Words = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_words)]
Object = Annotated[dict[str, Any], BeforeValidator(_json)]
Hosts = Annotated[Words, AfterValidator(_bare_hosts)]
Keys = Annotated[list[SecretStr], BeforeValidator(_words), AfterValidator(_usable_keys)]
UrlPrefix = Annotated[str, AfterValidator(lambda path: f"/{path.strip('/')}".rstrip("/"))]


def _flag(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True):
    model: str | None = _flag(
        None, "a hub name, a folder or a GGUF (default: Qwen3.5-4B on CUDA, Qwen3.5-0.8B on a CPU)"
    )
    revision: str | None = _flag(None, "the hub's branch, tag or commit")
    base_model: str | None = _flag(None, "what MODEL is merged into, if it is an adapter (default: the base it names)")
    tokenizer: str | None = _flag(None, "a hub name or a folder, for the tokenizer and chat template (default: MODEL)")
    tokenizer_revision: str | None = _flag(None, "the tokenizer's branch, tag or commit")
    download_dir: Path | None = _flag(None, "where the hub's files are kept (default: the hub's cache)")
    hf_token: SecretStr | None = _flag(None, "the hub's token (default: HF_TOKEN, or the one from hf auth login)")
    fallback_model: str | None = _flag(None, "served if there is no GPU, no model is named and the hub refuses")
    served_model_name: Words = _flag([], "the names that clients use (default: the model as it was given)")
    hf_overrides: Object = _flag({}, "JSON laid over config.json, such as the rope_parameters of YaRN")
    chat_template: str | None = _flag(None, "a Jinja file, or its text, in place of the model's")
    default_chat_template_kwargs: Object = _flag({}, 'JSON, such as {"enable_thinking": false}')
    generation_config: str = _flag("auto", "whose sampling defaults: auto (the model's), vllm (none), or a folder's")
    override_generation_config: Object = _flag({}, 'JSON of sampling defaults, such as {"temperature": 0.5}')
    max_output_tokens: Size | None = _flag(None, "cut every reply at this many tokens, whatever its request asks")
    max_logprobs: MaxLogprobs = _flag(DEFAULT_TOP_LOGPROBS, "the most alternatives for a token, up to 1,024")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _flag(
        "raw_logprobs", "processed logprobs come after masks, penalties, temperature, top-k, top-p and min-p"
    )
    seed: int | None = _flag(None, "requests without a seed draw theirs from this, in turn", ge=-(2**63), lt=2**63)

    device: Literal["auto", "cuda", "cpu"] = _flag("auto", "auto is CUDA where it exists")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _flag("auto", "of weights, activations and KV")
    kv_cache_dtype: Literal["auto", "fp8"] = _flag("auto", "fp8 keeps keys and values in 8 bits; auto is --dtype")
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16"] = _flag("auto", "of DeltaNet's state; auto is float32")
    kernels: Literal["auto", "triton", "plain", "cpu", "torch"] = _flag(
        "auto", "plain is triton without autotuning or PDL. On a CPU, both run in Triton's interpreter"
    )
    load_format: Literal["auto", "dummy"] = _flag("auto", "dummy makes random weights from the config alone")
    quantization: Literal["int8", "int4", "fp8", "auto"] | None = _flag(
        None, "quantise 16-bit weights while loading, or none. auto, the default model's, does so if 32K do not fit"
    )
    cpu_offload_gb: float | None = _flag(None, "GiB of weights in host memory (default: enough for 32K tokens)", ge=0)
    tensor_parallel_size: int = _flag(1, "split the model over this many GPUs, or processes on a CPU", ge=1)
    max_model_len: Size | None = _flag(None, "the longest context, in tokens (default: what fits)")
    max_num_seqs: Size | None = _flag(None, "the most sequences that run at once (default: by device)")
    max_num_batched_tokens: Size | None = _flag(None, "the most tokens in one step (default: by device)")
    gpu_memory_utilization: float = _flag(0.9, "the share of the GPU's memory to use", gt=0, le=1)
    kv_cache_memory_bytes: Size | None = _flag(None, "the size of the pool, for KV and state (default: what is free)")
    kv_offloading_size: float | None = _flag(
        None, "GiB of host memory for prefixes that leave the pool (default: a fifth of what is free; 0 on a CPU)", ge=0
    )
    prefix_cache_dir: Path | None = _flag(None, "keep prefixes in this folder, where they outlive the server")
    prefix_cache_size: float = _flag(32, "the most GiB that --prefix-cache-dir may hold", gt=0, lt=2**30)
    enable_prefix_caching: bool = _flag(True, "reuse the work of earlier prompts")
    enable_chunked_prefill: bool = _flag(True, "prefill long prompts in chunks, between decode steps")
    enforce_eager: bool = _flag(False, "use no CUDA graphs")
    target_step_ms: float | None = _flag(None, "the target ITL during prefills (default: measured)", gt=0)
    deterministic: bool = _flag(False, "the same bits for a request in any batch")
    speculation: Literal["auto", "off", "ngram", "mtp", "dflash"] = _flag(
        "auto", "auto adapts; a named method always drafts"
    )
    draft_model: str | None = _flag(None, "a DFlash or DFlash 2 drafter: a folder, a GGUF file or a hub name")
    num_speculative_tokens: int | None = _flag(None, "the most drafts a step (default: by source)", ge=1, le=MAX_DRAFTS)

    enable_lora: bool = _flag(False, "make room for LoRA adapters; --lora-modules implies it")
    lora_modules: Annotated[list[Module], BeforeValidator(_modules)] = _flag([], "NAME=PATH: a folder or a hub name")
    max_loras: int | None = _flag(None, "adapters on the device at once (default: all, up to 8)", ge=1, le=256)
    max_lora_rank: int | None = _flag(None, "the greatest rank (default: that of --lora-modules, or 16)", ge=1, le=512)
    allow_runtime_lora_updating: bool = _flag(False, "turns on /v1/load_lora_adapter and /v1/unload_lora_adapter")

    language_model_only: bool = _flag(False, "leave the vision tower out, and take no images")
    limit_mm_per_prompt: Object = _flag({}, 'JSON of the most images in a request (default: {"image": 500})')
    mm_processor_kwargs: Object = _flag({}, 'JSON of the area that images are resized into: {"max_pixels": 1048576}')
    allowed_media_domains: Hosts = _flag([], "the hosts from which images and PDFs come (default: none)")
    allowed_local_media_path: Path | None = _flag(None, "the folder from which file: URLs are read (default: none)")

    host: str = _flag("127.0.0.1", "the address to listen on", min_length=1)
    port: int = _flag(8000, "the port to listen on; 0 takes a free one", ge=0, le=65535)
    root_path: UrlPrefix = _flag("", "the prefix under which a proxy offers the server, such as /qwen")
    api_key: Keys = _flag([], "clients must send one of these keys. Each has its own prefix cache")
    allowed_origins: Words = _flag([], "origins whose pages may call the server, or *. Others get a 403 without a key")
    ssl_certfile: Path | None = _flag(None, "serve HTTPS with this PEM certificate chain")
    ssl_keyfile: Path | None = _flag(None, "the certificate's private key, if it is in a file of its own")
    max_queued_requests: Annotated[int, BeforeValidator(read_size)] = _flag(
        8192, "waiting requests beyond this get a 429", ge=0
    )
    max_queued_tokens: Size = _flag(2**23, "prompt tokens not yet computed beyond this get a 429")
    max_body_bytes: Size = _flag(2**25, "a larger request body gets a 413")
    shutdown_timeout: float = _flag(30, "seconds that open requests get to finish after SIGTERM", ge=0)
    stall_timeout: float = _flag(30, "seconds beyond a step's expected time before the engine is replaced", gt=0)
    profile_dir: Path | None = _flag(None, "turns on /start_profile and /stop_profile, which write traces here")
    server_dev_mode: bool = _flag(False, "turns on /server_info and /reset_encoder_cache, which TRL's trainers call")
    log_level: Literal["info", "warning", "error"] = _flag("info", "warning leaves out the line for each request")
    enable_log_requests: bool = _flag(True, "put a request's tokens and finish reasons in its line")
    disable_uvicorn_access_log: bool = _flag(False, "leave out the line for each request")
    disable_access_log_for_endpoints: str = _flag("", "leave it out for these paths, with commas between")
    disable_log_stats: bool = _flag(False, "leave out the line that a busy server logs every ten seconds")
    disable_fastapi_docs: bool = _flag(False, "serve no /openapi.json")

    replicas: int | None = _flag(None, "run this many engines on Ray Serve, behind one address", ge=1)
    ray_address: str | None = _flag(None, "an existing Ray cluster for --replicas (default: start one here)")

    @field_validator(*VLLM_VALUES, mode="before")
    @classmethod
    def _vllm_values(cls, value: Any, info: ValidationInfo) -> Any:
        return VLLM_VALUES[str(info.field_name)].get(str(value).lower(), value)

    @field_validator("*", mode="before")
    @classmethod
    def _only_switches_are_true(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("should not be true or false")
        return value

    @field_validator("quantization", mode="wrap")
    @classmethod
    def _or_a_checkpoints_method(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        return value if str(value) in CHECKPOINT_METHODS else check(value)

    @field_validator("limit_mm_per_prompt", "mm_processor_kwargs")
    @classmethod
    def _known_image_keys(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        (image_count if info.field_name == "limit_mm_per_prompt" else pixel_bounds)(given)
        return given

    @property
    def takes_images(self) -> bool:
        return not self.language_model_only and image_count(self.limit_mm_per_prompt) > 0

    @property
    def quantizes_to_fit(self) -> bool:
        return self.quantization == "auto" or (self.model is None and "quantization" not in self.model_fields_set)

    @property
    def serves_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    def engine_options(
        self, folder: str | Path, token_count: int | None = None, tokenizer: Path | None = None
    ) -> EngineOptions:
        shared = {field.name for field in dataclasses.fields(EngineOptions)} & type(self).model_fields.keys()
        options = {name: getattr(self, name) for name in shared}
        options["tokenizer"] = tokenizer and str(tokenizer)
        options["prefix_cache_dir"] = self.prefix_cache_dir and str(self.prefix_cache_dir)
        options |= {"language_model_only": not self.takes_images, **pixel_bounds(self.mm_processor_kwargs)}
        options |= {"quantize_to_fit": self.quantizes_to_fit, "given": tuple(sorted(shared & self.model_fields_set))}
        if self.quantization in (*CHECKPOINT_METHODS, "auto"):
            # The engine chooses the format, or reads it from the checkpoint.
            options["quantization"] = None
        return EngineOptions(str(folder), token_count, **options)
