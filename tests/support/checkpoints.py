"""Small seeded checkpoints in the published layouts, made on first use and kept on disk."""

import functools
import hashlib
import json
import math
import os
import random
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

KINDS = ("hybrid", "hybrid-untied", "hybrid-wide", "hybrid-moe", "llama", "qwen2", "qwen3")
# This is the number of rows in the output head.
VOCAB_SIZE = 640
ORDINARY_TOKENS = 591
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
TOKEN_COUNT = ORDINARY_TOKENS + len(SPECIAL) + len(MARKERS)
END_OF_TEXT, IM_START, IM_END = range(ORDINARY_TOKENS, ORDINARY_TOKENS + 3)

CONFIG_4B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}

WORDS = """the of and to in is that it for was on are as with his they at be this from have or by one had not but what
all were when we there can an your which their said if do will each about how up out them then she many some so these
would other into has more her two like him see time could no make than first been its who now people my made over did
down only way find use may water long little very after words called just where most know system user assistant
function parameter name arguments tools weather city Hello world The What question answer story river paper mill"""

# Whitespace between the tags is trimmed; every newline of the prompt is written out.
TEMPLATE = r"""
{%- set system = messages[0].content | trim if messages and messages[0].role == 'system' else none %}
{%- set asked = namespace(at=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set asked.at = loop.index0 %}{% endif %}
{%- endfor %}
{%- if asked.at < 0 %}{{ raise_exception('The conversation has no user message.') }}{% endif %}
{%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
  {{- '</tools>\nCall one so:\n<tool_call>\nEXAMPLE\n</tool_call>' }}
  {{- ('\n\n' + system if system else '') + '<|im_end|>\n' }}
{%- elif system is not none %}
  {{- '<|im_start|>system\n' + system + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {%- set text = (message.content or '') | trim %}
  {%- if message.role == 'system' %}
    {%- if not loop.first %}{{ raise_exception('Only the first message may be a system message.') }}{% endif %}
  {%- elif message.role == 'user' %}
    {{- '<|im_start|>user\n' + text + '<|im_end|>\n' }}
  {%- elif message.role == 'assistant' %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > asked.at %}
      {{- '<think>\n' + (message.reasoning_content or '') | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for call in message.tool_calls or [] %}
      {{- ('\n' if not loop.first else GAP if text else '') + '<tool_call>\n' }}
      CALL
      {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif message.role == 'tool' %}
    {{- '' if not loop.first and loop.previtem.role == 'tool' else '<|im_start|>user' }}
    {{- '\n<tool_response>\n' + text + '\n</tool_response>' }}
    {{- '' if not loop.last and loop.nextitem.role == 'tool' else '<|im_end|>\n' }}
  {%- else %}
    {{- raise_exception('The role ' + message.role + ' is unknown.') }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' + OPENING }}{% endif %}
""".strip()
XML_CALLS = {
    "EXAMPLE": r"<function=name>\n<parameter=key>\nvalue\n</parameter>\n</function>",
    "GAP": r"'\n\n'",
    "CALL": r"""{{- '<function=' + call.function.name + '>\n' }}
      {%- for key, value in call.function.arguments | items %}
        {%- set nested = value is iterable and value is not string %}
        {{- '<parameter=' + key + '>\n' + (value | tojson if nested else value | string) + '\n</parameter>\n' }}
      {%- endfor %}
      {{- '</function>' }}""",
}
JSON_CALLS = {
    "EXAMPLE": '{"name": "name", "arguments": {"key": "value"}}',
    "GAP": r"'\n'",
    "CALL": """{{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}""",
}
PLAIN_TEMPLATE = r"""
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


@functools.cache
def checkpoint(kind):
    """The folder of one of KINDS. It is shared: copy it before changing it."""
    assert kind in KINDS, kind
    version = hashlib.sha256(Path(__file__).read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"pagemill-checkpoints-{os.getuid()}" / version / kind
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        _write(kind, draft)
        try:
            draft.rename(folder)
        # Another process has made the checkpoint first.
        except OSError:
            shutil.rmtree(draft)
    return folder


@functools.cache
def oracle(kind):
    """transformers' model for `checkpoint(kind)`, in float32."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        checkpoint(kind), dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval().requires_grad_(False)


def config_of(kind):
    small = {"vocab_size": VOCAB_SIZE, "eos_token_id": END_OF_TEXT, "hidden_size": 128, "intermediate_size": 384}
    small |= {"max_position_embeddings": 32768, "dtype": "bfloat16", "rms_norm_eps": 1e-6}
    hybrid = CONFIG_4B["text_config"] | small | {"num_hidden_layers": 4}
    hybrid["layer_types"] = hybrid["layer_types"][:4]
    if kind == "hybrid":
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        text = hybrid | heads | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": True}
        return CONFIG_4B | {"text_config": text}
    # This has the 27B's ratios of heads, which are not powers of two.
    if kind == "hybrid-wide":
        text = hybrid | {"num_hidden_layers": 2, "layer_types": hybrid["layer_types"][2:], "tie_word_embeddings": False}
        text |= {"num_attention_heads": 12, "num_key_value_heads": 2, "output_gate_type": "swish"}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        return CONFIG_4B | {"tie_word_embeddings": False, "text_config": text}
    # As in the published Qwen3.5, the layers' experts are stacked and the MTP head's are not.
    if kind == "hybrid-moe":
        text = hybrid | {"model_type": "qwen3_5_moe_text", "num_attention_heads": 2, "num_key_value_heads": 1}
        text |= {"num_hidden_layers": 2, "layer_types": hybrid["layer_types"][2:], "tie_word_embeddings": False}
        text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 6, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
        del text["intermediate_size"]
        outer = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
        return outer | {"tie_word_embeddings": False, "text_config": text}
    # Like a fine-tuned export, this config names an MTP head that the checkpoint lacks.
    if kind == "hybrid-untied":
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
        heads |= {"linear_num_key_heads": 3, "linear_num_value_heads": 3}
        return hybrid | heads | {"architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": False}
    dense = small | {"model_type": kind, "num_hidden_layers": 2, "num_key_value_heads": 2}
    dense |= {"architectures": [f"{kind.capitalize()}ForCausalLM"], "tie_word_embeddings": kind != "qwen2"}
    if kind == "llama":
        scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        scaling["original_max_position_embeddings"] = 64
        return dense | {
            "num_attention_heads": 6,
            "head_dim": 64,
            "hidden_size": 192,
            "rope_theta": 1e4,
            "rope_scaling": scaling,
        }
    # Qwen2's configs leave the head size to be derived.
    if kind == "qwen2":
        return dense | {"num_attention_heads": 4, "hidden_size": 256, "rope_theta": 1e6}
    return dense | {"num_attention_heads": 4, "head_dim": 128, "rope_theta": 1e6}


def tensors_of(kind):
    """Every tensor of the checkpoint, by its stored name."""
    config = config_of(kind)
    text = config.get("text_config", config)
    width, prefix = text["hidden_size"], "model.language_model." if "text_config" in config else "model."
    shapes = {f"{prefix}embed_tokens.weight": (VOCAB_SIZE, width), f"{prefix}norm.weight": (width,)}
    layers = text.get("layer_types", ["full_attention"] * text["num_hidden_layers"])
    blocks = {f"{prefix}layers.{index}": layer for index, layer in enumerate(layers)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, width)
    if "text_config" in config:
        blocks["mtp.layers.0"] = "full_attention"
        shapes |= {"mtp.fc.weight": (width, 2 * width), "model.visual.merger.norm.weight": (8,)}
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    for block, layer in blocks.items():
        shapes |= {f"{block}.{name}": shape for name, shape in _block_shapes(kind, text, layer).items()}
        shapes |= {f"{block}.mlp.{name}": shape for name, shape in _mlp_shapes(text, "mtp" not in block).items()}
    return {name: _values(kind, name, shape) for name, shape in shapes.items()}


def _mlp_shapes(text, stacked):
    width = text["hidden_size"]

    def mlp(prefix, inner):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}{name}_proj.weight": shape for name, shape in shapes.items()}

    if "num_experts" not in text:
        return mlp("", text["intermediate_size"])
    count, inner = text["num_experts"], text["moe_intermediate_size"]
    shapes = {"gate.weight": (count, width), "shared_expert_gate.weight": (1, width)}
    shapes |= mlp("shared_expert.", text["shared_expert_intermediate_size"])
    if stacked:
        return shapes | {"experts.gate_up_proj": (count, 2 * inner, width), "experts.down_proj": (count, width, inner)}
    return shapes | {name: shape for n in range(count) for name, shape in mlp(f"experts.{n}.", inner).items()}


def _block_shapes(kind, text, layer):
    width = text["hidden_size"]
    weights = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    others = {}
    if layer == "linear_attention":
        heads = text["linear_num_value_heads"]
        channels = (2 * text["linear_num_key_heads"] + heads) * 128
        rows = {"qkv": channels, "z": heads * 128, "a": heads, "b": heads}
        weights |= {f"linear_attn.in_proj_{name}": (count, width) for name, count in rows.items()}
        weights |= {"linear_attn.conv1d": (channels, 1, 4), "linear_attn.norm": (128,)}
        weights["linear_attn.out_proj"] = (width, heads * 128)
        others = {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    else:
        size = text.get("head_dim", width // text["num_attention_heads"])
        queries, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
        rows = {"q": queries * (2 if "hybrid" in kind else 1), "k": keys, "v": keys}
        weights |= {f"self_attn.{name}_proj": (count, width) for name, count in rows.items()}
        weights["self_attn.o_proj"] = (width, queries)
        if kind == "qwen2":
            others = {f"self_attn.{name}_proj.bias": (count,) for name, count in rows.items()}
        elif kind != "llama":
            weights |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def _values(kind, name, shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    # Slowly decaying heads expose a lost state. The last head forgets everything at once.
    if name.endswith("A_log"):
        return torch.cat((torch.logspace(-4, -1, shape[0] - 1).log(), torch.tensor([4.5])))
    if name.endswith("linear_attn.norm.weight"):
        return 1 + noise / 4
    if len(shape) == 1:
        return (noise / 4 + ("norm" in name and "hybrid" not in kind)).bfloat16()
    # The gain spreads the logits enough for their ranking to be stable.
    gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
    return (noise * gain / math.sqrt(shape[-1])).bfloat16()


def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = random.Random(0).choices(WORDS.split(), k=4000)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=ORDINARY_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(words), *words], trainer)
    tokenizer.add_tokens([AddedToken(text, special=text in SPECIAL, normalized=False) for text in SPECIAL + MARKERS])
    assert tokenizer.get_vocab_size() == TOKEN_COUNT and tokenizer.token_to_id("<|im_end|>") == IM_END
    return tokenizer


def _template(kind):
    if kind == "llama":
        return PLAIN_TEMPLATE
    hybrid = "hybrid" in kind
    # Qwen3 generates its own opening tag.
    thinking = r"'<think>\n'" if hybrid else "''"
    opening = rf"('<think>\n\n</think>\n\n' if enable_thinking is false else {thinking})"
    slots = {"OPENING": "''" if kind == "qwen2" else opening}
    template = TEMPLATE
    # Nothing in Qwen2's template may suggest that it supports reasoning.
    if kind == "qwen2":
        start = template.index("    {%- if loop.index0 > asked.at")
        template = template[:start] + template[template.index("    {{- text }}") :]
    for slot, text in (slots | (XML_CALLS if hybrid else JSON_CALLS)).items():
        template = template.replace(slot, text)
    return template


def _write(kind, folder):
    def write_json(name, content):
        (folder / name).write_text(json.dumps(content, indent=2))

    write_json("config.json", config_of(kind))
    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    if "hybrid" in kind:
        (folder / "chat_template.jinja").write_text(_template(kind))
    else:  # The older families keep the template in this file, and have a generation config.
        settings["chat_template"] = _template(kind)
        write_json("generation_config.json", {"eos_token_id": [IM_END, END_OF_TEXT]})
    write_json("tokenizer_config.json", settings)
    tensors = tensors_of(kind)
    if kind != "hybrid":
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {name: f"model.safetensors-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    write_json("model.safetensors.index.json", {"metadata": {}, "weight_map": files})
