"""Derives the key that starts every chain of keys on disk, so that no other model's blocks are ever loaded."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path

import torch

from pagemill.engine import memory
from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import GGUF_INDEX
from pagemill.engine.checkpoint.identity import checkpoint_identity, weights_identity
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.runner import Runner
from pagemill.kernels import layout as kernel_layout
from pagemill.kernels.weights import Matrix

SAMPLED_VALUES = 256  # The key includes about this many values of each of a matrix's tensors.
# These options do not change what a block holds for a given request and layout. Any other is part of the key.
IRRELEVANT_OPTIONS = {
    *("folder", "draft_model", "merged_adapter"),  # The identities of their files stand for these.
    *("allow_runtime_lora_updating", "tokenizer", "token_count", "seed", "replicas", "enforce_eager", "target_step_ms"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "cpu_offload_gb"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_offloading_size", "prefix_cache_dir", "prefix_cache_size"),
    *("enable_lora", "adapters", "max_loras", "max_lora_rank", "min_pixels", "max_pixels"),
    *("given", "quantize_to_fit"),
}


def root_key(options: EngineOptions, runner: Runner, matrices: list[Matrix], tp_group: TpGroup) -> bytes:
    """Hashes everything that decides a block's bytes, other than the request. All ranks call this together."""
    digest = hashlib.sha256(repr(_description(options, runner)).encode())
    # Files' sizes and times can match although their weights differ, as in container images.
    for matrix in matrices:
        for tensor in matrix.tensors:
            values = tensor.flatten()
            sample = values[:: len(values) // SAMPLED_VALUES + 1].cpu().contiguous()
            digest.update(sample.view(torch.uint8).numpy().tobytes())
    # Another version of the code may arrange a block differently.
    for folder in (Path(memory.__file__).parent, Path(kernel_layout.__file__).parent):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cpp", ".h"):
                digest.update(path.read_bytes())
    return hashlib.sha256(b"".join(tp_group.each(digest.digest()))).digest()


def _description(options: EngineOptions, runner: Runner) -> list[object]:
    description: list[object] = [
        weights_identity(options),
        _gguf_side_files(Path(options.folder)),
        options.draft_model and checkpoint_identity(options.draft_model),
        {name: value for name, value in asdict(options).items() if name not in IRRELEVANT_OPTIONS},
        # A Hub commit does not identify the config, which people edit in the Hub's cache to turn on YaRN.
        _without_image_sizes(runner.model.config),
        runner.pool.layout,
        runner.pool.data.dtype,
        runner.kernels.name,
        runner.device.type,
    ]
    # These change only the rounding. With LoRA slots, even the base model's GEMMs fuse less.
    if options.deterministic:
        description += [options.enable_lora, torch.__version__]
        if runner.device.type == "cuda":
            description.append(torch.cuda.get_device_name(runner.device))
    return description


def _gguf_side_files(folder: Path) -> list[object]:
    """Returns the name, size and time of a GGUF model's separate vision tower and MTP head, if it has them."""
    index = read_object(folder / GGUF_INDEX)
    return [(Path(path).name, stamp) for path, stamp in index.get("files", {}).items() if path not in index["model"]]


def _without_image_sizes(config: ModelConfig) -> ModelConfig:
    """The limits on an image's size depend on the free memory, and an image's own key has its resized pixels."""
    if config.vision is None:
        return config
    return replace(config, vision=config.vision.within(0))
