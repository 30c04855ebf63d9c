"""Translates a GGUF file's vocabulary to the contents of a `tokenizer.json` and a `tokenizer_config.json`."""

import re
from typing import Any

from pagemill.engine.checkpoint.gguf.config import keys_under
from pagemill.engine.checkpoint.gguf.header import Header
from pagemill.engine.errors import StartupError

# These are values of `token_type`. An unused token only pads the list to the embedding's size.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file usually names only one end token. As in llama.cpp, these end a reply too.
END_TOKENS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# Qwen3.5's vocabulary ends with these tokens of other modalities, which a text model has no reason to write.
AUDIO_TOKEN = re.compile(r"<\|audio_|<tts_")

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
GPT2_WORDS = BYTES | {"use_regex": True}


def _words(letters: str, digits: str) -> list[dict[str, Any]]:
    """Returns the pre-tokenizer of Qwen and Llama 3, which differ only in their letters and their runs of digits."""
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, BYTES]


# A file only names its pre-tokenizer, so the rules are here.
PRE_TOKENIZERS = {
    "qwen35": _words(r"\p{L}\p{M}", r"\p{N}"),
    "qwen2": _words(r"\p{L}", r"\p{N}"),
    "llama-bpe": _words(r"\p{L}", r"\p{N}{1,3}"),
    "smollm": [{"type": "Digits", "individual_digits": True}, GPT2_WORDS],
    "gpt-2": [GPT2_WORDS],
}
SYNONYMS = {"deepseek-r1-qwen": "qwen2", "llama3": "llama-bpe", "llama-v3": "llama-bpe"}
# Some converters name no pre-tokenizer, but a Qwen's follows from its architecture.
BY_ARCHITECTURE = {"qwen35": "qwen35", "qwen35moe": "qwen35", "qwen2": "qwen2", "qwen3": "qwen2"}


def token_ids(header: Header) -> dict[str, Any]:
    """Returns the keys of config.json that name tokens."""
    own = keys_under(header.metadata, "tokenizer.ggml.")
    listed = enumerate(zip(own.get("tokens", []), own.get("token_type", [])))
    added = {text: number for number, (text, kind) in listed if kind in (CONTROL, USER_DEFINED)}
    ends = {own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own}
    ends |= {*own.get("eos_token_ids", []), *(added[text] for text in END_TOKENS if text in added)}
    return {"eos_token_id": sorted(ends), **{key: added[text] for key, text in MEDIA_TOKENS.items() if text in added}}


def tokenizer_files(header: Header) -> dict[str, dict[str, Any]]:
    own = keys_under(header.metadata, "tokenizer.ggml.")
    if (model := own.get("model")) not in ("gpt2", "llama"):
        raise _unsupported(header, f"a tokenizer of the kind {model!r}")
    tokens = own["tokens"]
    kinds = own.get("token_type") or [NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        raise ValueError(f"{len(kinds)} token types for {len(tokens)} tokens")
    # The ids from `count` on are never sampled.
    count = len(tokens)
    while kinds[count - 1] == UNUSED or (kinds[count - 1] == CONTROL and AUDIO_TOKEN.match(tokens[count - 1])):
        count -= 1
    added = [
        {"id": number, "content": tokens[number], "special": kind != USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for number, kind in enumerate(kinds)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    named = {key: own.get(f"{stored}_token_id", -1) for key, stored in NAMED_TOKENS.items()}
    config: dict[str, Any] = {key: tokens[number] for key, number in named.items() if 0 <= number < len(tokens)}
    config["added_tokens_decoder"] = {token["id"]: token for token in added if token["id"] >= count}
    config["chat_template"] = str(header.metadata.get("tokenizer.chat_template", ""))

    vocabulary = dict(zip(tokens, range(count)))
    tokenizer = _byte_level(header, own, vocabulary) if model == "gpt2" else _sentencepiece(own, vocabulary)
    tokenizer["added_tokens"] = [token for token in added if token["id"] < count]
    is_llama = model == "llama" or tokenizer["model"]["ignore_merges"]
    if own.get("add_bos_token", is_llama) and "bos_token" in config:
        tokenizer["post_processor"] = _starting_with(config["bos_token"], named["bos_token"])
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def _byte_level(header: Header, own: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    name = own.get("pre") or "default"
    if name == "default":
        name = BY_ARCHITECTURE.get(header.metadata["general.architecture"], name)
    name = SYNONYMS.get(name, name)
    if name not in PRE_TOKENIZERS:
        raise _unsupported(header, f"the pre-tokenizer {name!r}")
    return {
        "normalizer": {"type": "NFC"} if own.get("normalizer.nfc", name.startswith("qwen")) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": own["merges"], "ignore_merges": name == "llama-bpe"},
        "decoder": BYTES,
    }


def _sentencepiece(own: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    """SentencePiece stores no merges. It joins whichever two neighbours make the token with the highest score."""
    scores, kinds = own["scores"], own["token_type"]
    ordinary = [text for text, number in vocabulary.items() if kinds[number] == NORMAL]
    ordinary.sort(key=lambda text: -scores[vocabulary[text]])
    halves = ((text[:cut], text[cut:]) for text in ordinary for cut in range(1, len(text)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _starting_with(token: str, number: int) -> dict[str, Any]:
    """Returns a post-processor that puts a token before the text."""
    template = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {token: {"id": token, "ids": [number], "tokens": [token]}}
    return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special}


def _unsupported(header: Header, what: str) -> StartupError:
    return StartupError(f"{header.path} has {what}, which is not supported. Name the original model with --tokenizer.")
