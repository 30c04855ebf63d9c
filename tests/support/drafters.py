"""Small seeded block drafters in the published layout, and the dflash package's models for them."""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import torch
from checkpoints import VOCAB_SIZE, config_of
from safetensors.torch import save_file

WINDOW, MASK_TOKEN = 40, VOCAB_SIZE - 5
SLIDING, FULL = "sliding_attention", "full_attention"
SCRATCH = tempfile.TemporaryDirectory()


def drafter_config(kind, target="hybrid"):
    """The heads differ from every target's, and the target's layers are not read in their own order."""
    text = config_of(target).get("text_config", config_of(target))
    depth = text["num_hidden_layers"]
    own = {"block_size": 16, "mask_token_id": MASK_TOKEN, "target_layer_ids": [2, 0] if depth > 2 else [0]}
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "vocab_size": VOCAB_SIZE}
    config |= {"hidden_size": text["hidden_size"], "intermediate_size": 128, "num_target_layers": depth}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "rms_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
    config |= {"sliding_window": WINDOW, "use_sliding_window": True, "max_position_embeddings": 32768}
    config["rope_parameters"] = {"rope_theta": 1e4, "rope_type": "default"}
    if kind == "dflash2":
        own |= {
            "block_size": 8,
            "conv_group_size": 16,
            "conv_kernel_size": 2,
            "selector_rank": 24,
            "selector_top_k": 16,
        }
        config |= {"architectures": ["DFlash2DraftModel"], "is_causal": False}
        config |= {"num_hidden_layers": 2, "layer_types": [SLIDING] * 2}
    return config | {"dflash_config": own}


def drafter_tensors(config):
    """The names and shapes are those of the dflash package's model."""
    with torch.device("meta"):
        model = _model_class(config)(_model_class(config).config_class(**config))
    shapes = {name.replace("codebook.weight", "codebook"): value.shape for name, value in model.state_dict().items()}
    return {name: _values(name, shape) for name, shape in shapes.items()}


def write_drafter(folder, config, tensors):
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


@functools.cache
def drafter(kind, target="hybrid"):
    """The folder of a "dflash" or "dflash2" drafter. It is shared, so it must not be changed."""
    config = drafter_config(kind, target)
    return write_drafter(tempfile.mkdtemp(dir=SCRATCH.name), config, drafter_tensors(config))


@functools.cache
def drafter_oracle(kind, target="hybrid"):
    model = _model_class(drafter_config(kind, target)).from_pretrained(drafter(kind, target), dtype=torch.float32)
    return model.eval().requires_grad_(False)


def _model_class(config):
    from dflash import model

    return getattr(model, config["architectures"][0])


def _values(name, shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        return (1 + noise / 4).bfloat16()
    if name.endswith(("base_kernel", "codebook")):
        return (noise / 2).bfloat16()
    # Larger offsets to a convolution's weights would amplify every rounding error.
    gain = 0.2 if "kernel_projection" in name else 1
    return (noise * gain * shape[-1] ** -0.5).bfloat16()
