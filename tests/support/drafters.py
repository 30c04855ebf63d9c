"""Small seeded block drafters in the published layout, and the dflash package's models for them."""

import functools
import json
import re
import tempfile
import zlib
from pathlib import Path

import torch
from checkpoints import VOCAB_SIZE, config_of
from gguf_files import Contents
from safetensors.torch import save_file

WINDOW, MASK_TOKEN = 40, VOCAB_SIZE - 5
SLIDING, FULL = "sliding_attention", "full_attention"
# These are llama.cpp's names for the parts of a drafter's tensor names.
IN_GGUF = {"layers": "blk", "hidden_norm": "enc.output_norm", r"^norm": "output_norm", "input_layernorm": "attn_norm"}
IN_GGUF |= {"post_attention_layernorm": "ffn_norm", "o_proj": "output", r"self_attn\.": "attn_", r"mlp[._]": "ffn_"}
IN_GGUF |= {r"_proj\b": "", "attention_conv": "attn_conv", r"\.base_kernel": "_base", r"\.kernel_projection": "_proj"}
IN_GGUF |= {r"candidate_selector\.": "selector_", "_codebook": ".weight", "hidden_projection": "hidden"}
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


def drafter_gguf(kind):
    """The same drafter, as llama.cpp's converter lays it out."""
    config, tensors = drafter_config(kind), {}
    for name, tensor in drafter_tensors(config).items():
        for ours, theirs in IN_GGUF.items():
            name = re.sub(ours, theirs, name)
        tensors[name] = tensor
    own = config["dflash_config"]
    keys = {key: value for key, value in own.items() if key.startswith(("block", "conv", "selector"))}
    keys |= {
        "block_count": config["num_hidden_layers"],
        "target_layers": [each + 1 for each in own["target_layer_ids"]],
    }
    keys |= {"context_length": 32768, "embedding_length": 128, "feed_forward_length": 128, "rope.freq_base": 1e4}
    attention = {"head_count": 4, "head_count_kv": 2, "key_length": 64, "layer_norm_rms_epsilon": 1e-6}
    attention |= {"sliding_window": WINDOW, "causal": config.get("is_causal")}
    attention["sliding_window_pattern"] = [each == SLIDING for each in config["layer_types"]]
    metadata = {f"dflash.{key}": value for key, value in keys.items()}
    metadata |= {f"dflash.attention.{key}": value for key, value in attention.items()}
    metadata |= {"tokenizer.ggml.tokens": ["a"] * VOCAB_SIZE, "tokenizer.ggml.mask_token_id": MASK_TOKEN}
    return Contents("dflash", metadata, tensors).changed()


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
