"""Converts the test checkpoints to GGUF, in the layouts of llama.cpp and of Ollama. The `gguf` package writes them."""

import functools
import json
import re
from dataclasses import dataclass, replace

import gguf
import torch
from checkpoints import IM_END, VOCAB_SIZE, checkpoint, config_of, tensors_of
from safetensors.torch import load_file
from seeing import PROCESSOR, TOWER, sighted

from pagemill.engine.checkpoint.files import text_name

TOP = {"embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm"}
MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
IN_A_LAYER = {
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "post_attention_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_norm": r"attn_\1_norm",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.(conv1d|norm|out)(_proj)?": r"ssm_\1",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.gate\b": "ffn_gate_inp",
}
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
IN_A_TOWER = {"blocks": "blk", "attn.qkv": "attn_qkv", "attn.proj": "attn_out", "patch_embed.proj": "patch_embed"}
IN_MMPROJ = {"patch_embed": "patch_embd", "pos_embed": "position_embd", "merger.norm": "post_ln"}
IN_MMPROJ |= {"norm1": "ln1", "norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
IN_MMPROJ |= {"v.merger.linear_fc1": "mm.0", "v.merger.linear_fc2": "mm.2"}


@dataclass(frozen=True)
class Contents:
    architecture: str
    metadata: dict
    tensors: dict

    def changed(self, metadata=(), tensors=()):
        """A copy with these keys and tensors. None removes one."""
        merged = self.metadata | dict(metadata), self.tensors | dict(tensors)
        return Contents(self.architecture, *({k: v for k, v in each.items() if v is not None} for each in merged))

    def only(self, pattern):
        return replace(self, tensors={name: x for name, x in self.tensors.items() if re.match(pattern, name)})

    def write(self, path, type_of=lambda name: "F32", **splitting):
        """`type_of` gives the type of each matrix whose rows hold whole blocks."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in self.metadata.items():
            writer.add_key_value(key.replace("ARCH", self.architecture), value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind = gguf.GGMLQuantizationType[type_of(name) if is_matrix(tensor) else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def is_matrix(tensor):
    return tensor.ndim > 1 and tensor.shape[-1] % 32 == 0


@functools.cache
def converted(kind, layout="plain"):
    """`layout` is plain, fused (the newest converter's) or ollama."""
    config = config_of(kind)
    text = config.get("text_config", config)
    architecture = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}.get(text["model_type"], kind)
    tensors = {}
    for stored, tensor in tensors_of(kind).items():
        if name := text_name(stored):
            tensors |= _renamed(name, _transformed(name, tensor.float(), text, layout), text, layout)
    if layout == "fused":
        _fuse(tensors)
    if kind == "llama":
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(checkpoint(kind)), "cpu")
        tensors["rope_freqs.weight"] = 1e4 ** -(torch.arange(32) / 32) / scaled
    metadata = _sizes(text, layout, has_mtp="text_config" in config) | vocabulary(checkpoint(kind))
    return Contents(architecture, metadata, tensors).changed()


def tower(layout="plain"):
    """An mmproj file's contents, or the part of one of Ollama's files that holds the tower."""
    tensors = {}
    for name, tensor in load_file(sighted() / "model.safetensors").items():
        if name.startswith("model.visual."):
            name = name.replace("model.visual", "v")
            for old, new in (IN_A_TOWER | ({} if layout == "ollama" else IN_MMPROJ)).items():
                name = name.replace(old, new)
            if name == "v.patch_embd.weight":
                tensors |= {name: tensor[:, :, 0], f"{name}.1": tensor[:, :, 1]}
            elif layout == "ollama" and "qkv" in name:
                tensors |= {name.replace("qkv", each): part for each, part in zip("qkv", tensor.chunk(3))}
            else:
                tensors[name] = tensor.flatten(0, 1) if tensor.ndim == 5 else tensor
    sizes = {"block_count": TOWER["depth"], "embedding_length": TOWER["hidden_size"], "patch_size": 16}
    sizes |= {
        "attention.head_count": TOWER["num_heads"],
        **{key: PROCESSOR[key] for key in ("image_mean", "image_std")},
    }
    metadata = {f"ARCH.vision.{key}": value for key, value in sizes.items()}
    return Contents(
        "clip", metadata | ({} if layout == "ollama" else {"clip.projector_type": "qwen3vl_merger"}), tensors
    )


def vocabulary(folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens, added = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get), saved["added_tokens"]
    padding = range(len(tokens) + len(added), VOCAB_SIZE)
    template = folder / "chat_template.jinja"
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "normalizer.nfc": True,
        "tokens": tokens + [token["content"] for token in added] + [f"[PAD{number}]" for number in padding],
        "token_type": [1] * len(tokens) + [3 if token["special"] else 4 for token in added] + [5] * len(padding),
        "merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "eos_token_id": IM_END,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | {"tokenizer.chat_template": template.read_text() if template.exists() else None}


def _sizes(text, layout, has_mtp):
    extra = int(has_mtp and layout != "ollama")
    keys = {
        "block_count": text["num_hidden_layers"] + extra,
        "nextn_predict_layers": extra or None,
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text.get("intermediate_size"),
        "attention.head_count": text["num_attention_heads"],
        "attention.head_count_kv": text["num_key_value_heads"],
        "attention.key_length": text.get("head_dim"),
        "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
        "rope.freq_base": text.get("rope_theta", 1e7),
        "expert_count": text.get("num_experts"),
        "expert_used_count": text.get("num_experts_per_tok"),
        "expert_feed_forward_length": text.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size"),
    }
    if heads := text.get("linear_num_value_heads"):
        recurrent = [kind == "linear_attention" for kind in text["layer_types"]]
        keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": text["linear_num_key_heads"]}
        keys |= {"ssm.time_step_rank": heads, "ssm.inner_size": 128 * heads, "rope.dimension_count": 64}
        if layout == "ollama":
            keys["attention.head_count_kv"] = [0 if each else text["num_key_value_heads"] for each in recurrent]
        else:
            keys["attention.recurrent_layers"] = recurrent + [False] * extra
    return {f"ARCH.{key}": value for key, value in keys.items()}


def _transformed(name, tensor, text, layout):
    if text["model_type"] == "llama" and re.search(r"[qk]_proj", name):
        return tensor.unflatten(0, (-1, 2, text["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" not in name:
        shifted = "qwen3_5" in text["model_type"] and "norm" in name and not (layout == "ollama" and "mtp" in name)
        return tensor + 1 if shifted else tensor
    if ".norm." in name:
        return tensor
    keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
    original = [t % keys * (values // keys) + t // keys for t in range(values)]
    if "out_proj" in name:
        return tensor.unflatten(1, (values, -1))[:, original].flatten(1)
    skip = 2 * keys * 128 if "qkv" in name or "conv1d" in name else 0
    tensor = torch.cat((tensor[:skip], tensor[skip:].unflatten(0, (values, -1))[original].flatten(0, 1)))
    return -tensor.exp() if "A_log" in name else tensor.squeeze()


def _renamed(name, tensor, text, layout):
    if name.rpartition(".")[0] in TOP:
        return {f"{TOP[name.rpartition('.')[0]]}.weight": tensor}
    mtp, ollama = f"blk.{text['num_hidden_layers']}", layout == "ollama"
    if (module := name.split(".")[1]) in MTP:
        return {name if ollama else f"{mtp}.nextn.{MTP[module]}.weight": tensor}
    prefix, rest = re.fullmatch(r"(.*?layers\.\d+)\.(.*)", name).groups()
    prefix = prefix.replace("layers", "blk") if "mtp" not in prefix else prefix if ollama else mtp
    if rest == "mlp.experts.gate_up_proj":
        return {f"{prefix}.ffn_{each}_exps.weight": half for each, half in zip(("gate", "up"), tensor.chunk(2, 1))}
    if rest == "mlp.experts.down_proj":
        return {f"{prefix}.ffn_down_exps.weight": tensor}
    if not ollama and (expert := re.match(r"mlp\.experts\.(\d+)\.(\w+)_proj", rest)):
        stored = tensors_of("hybrid-moe")
        stack = [stored[name.replace(f".{expert[1]}.{expert[2]}", f".{n}.{expert[2]}")] for n in range(6)]
        return {f"{prefix}.ffn_{expert[2]}_exps.weight": torch.stack(stack)}
    for pattern, replacement in IN_A_LAYER.items():
        rest = re.sub(f"^{pattern}", replacement, rest)
    if "qwen3_5" not in text["model_type"]:
        rest = rest.replace("post_attention_norm", "ffn_norm")
    return {f"{prefix}.{rest.replace('dt.bias', 'dt') if ollama else rest}": tensor}


def _fuse(tensors):
    for fused, parts in FUSED.items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
            tensors[first.replace(parts[0], fused)] = torch.cat(pieces, max(pieces[0].ndim - 2, 0))
