"""What the server knows about a model's text: its tokenizer, chat template, end tokens and sampling defaults."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import ValidationError

from pagemill.engine.checkpoint.config import raw_config
from pagemill.engine.checkpoint.encoding import decoded, read_object
from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import DEFAULT_TOP_LOGPROBS
from pagemill.server.attachments.files import FileReader
from pagemill.server.attachments.images import ImageReader
from pagemill.server.fields.sampling import SamplingDefaults
from pagemill.server.settings import Settings
from pagemill.server.text.template import ChatTemplate
from pagemill.server.text.tokenizer import Tokenizer

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
MEDIA_TOKEN_KEYS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")

# Qwen recommends these settings for Qwen3.5, whose checkpoints state none. The key is whether the model reasons.
QWEN3_5_CHAT = {
    True: {"temperature": 1.0, "top_p": 0.95, "top_k": 20},
    False: {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
QWEN3_5_SMALL_CHAT = QWEN3_5_CHAT | {False: {"temperature": 1.0, "top_p": 1.0, "top_k": 20}}
# These are the hidden size and the number of layers of the 0.8B and the 2B.
QWEN3_5_SMALL = ((1024, 24), (2048, 24))


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    # Ids from this number up are never sampled. It is None without a tokenizer.
    token_count: int | None
    end_tokens: list[int]
    # This maps names such as `eos_token` to their text.
    named_tokens: dict[str, str]
    # These are the fields of `SamplingDefaults` that the operator or the checkpoint sets.
    defaults: dict[str, Any]
    # These are the sampling defaults for chat, keyed by whether the model reasons.
    chat_defaults: dict[bool, dict[str, Any]]
    template_defaults: dict[str, Any]
    # No request can raise this cap, which the operator sets.
    max_output_tokens: int | None = None
    max_logprobs: int = DEFAULT_TOP_LOGPROBS
    processed_logprobs: bool = False
    files: FileReader = field(default_factory=FileReader)
    # A text-only model has no image reader.
    images: ImageReader | None = None
    # This is the source of the model's own template, even if --chat-template replaces it.
    checkpoint_template: str | None = None

    def with_template_from(self, folder: Path) -> "Text":
        """Returns a copy with the chat template in an adapter's folder, if any. Raises StartupError for a bad one.

        Trainers save a copy of the base model's template beside an adapter. That does not override --chat-template.
        """
        config = _tokenizer_config(folder)
        source = _template_source(folder, None, config)
        if not source or source.strip() == (self.checkpoint_template or "").strip():
            return self
        return _with_template(replace(self, named_tokens=self.named_tokens | _named_tokens(config)), source)


def load_text(
    folder: Path, settings: Settings, tokenizer_folder: Path | None = None, merged: Path | None = None
) -> Text:
    """`merged` is the folder of an adapter that is merged into the model. Its files win where it has them."""
    config = raw_config(folder, settings.hf_overrides)
    has_defaults = merged is not None and (merged / "generation_config.json").exists()
    generation = _generation_config(merged if merged and has_defaults else folder, settings.generation_config)
    template_folder = tokenizer_folder or folder
    if merged and not settings.tokenizer:
        template_folder = merged if _template_source(merged, None, _tokenizer_config(merged)) else folder
    folder = tokenizer_folder or folder
    tokenizer_config = _tokenizer_config(folder)
    named = _named_tokens(tokenizer_config)
    backend = read_tokenizer(folder)
    if backend is None and settings.load_format != "dummy":
        raise StartupError(f"{folder} has no tokenizer.json. Name the base model with --tokenizer.")
    token_count = _add_listed_tokens(backend, tokenizer_config, named.get("eos_token")) if backend else None
    tokenizer = Tokenizer(backend)
    template_config = _tokenizer_config(template_folder)
    source, own_source = _template_source(template_folder, settings.chat_template, template_config), None
    # The model's own template may be unreadable if --chat-template replaces it.
    with suppress(StartupError):
        own_source = _template_source(template_folder, None, template_config)
    reserved = [number for text, number in tokenizer.added.items() if text in (own_source or "")]
    reserved += [config[key] for key in MEDIA_TOKEN_KEYS if isinstance(config.get(key), int)]

    ends: list[Any] = []
    for stated in (config, config.get("text_config") or {}, generation):
        ids = stated.get("eos_token_id")
        ends += ids if isinstance(ids, list) else [ids]

    neutral = settings.generation_config == "vllm"
    defaults = _sampling_defaults({} if neutral else generation, settings.override_generation_config)
    recommended = _recommended({} if neutral else config)
    if not isinstance(settings.default_chat_template_kwargs.get("enable_thinking", True), bool):
        raise StartupError("In --default-chat-template-kwargs, enable_thinking must be true or false, without quotes.")
    text = Text(
        tokenizer=tokenizer.reserving(reserved),
        template=None,
        token_count=token_count,
        end_tokens=sorted({token for token in ends if isinstance(token, int) and token >= 0}),
        named_tokens=named,
        defaults=defaults,
        chat_defaults={thinking: fields | defaults for thinking, fields in recommended.items()},
        template_defaults=settings.default_chat_template_kwargs,
        max_output_tokens=settings.max_output_tokens,
        max_logprobs=settings.max_logprobs,
        processed_logprobs=settings.logprobs_mode == "processed_logprobs",
        checkpoint_template=own_source,
    )
    return _with_template(text, source)


def _with_template(text: Text, source: str | None) -> Text:
    """Returns a copy with this template, and with the end tokens and reserved tokens that it implies."""
    template = ChatTemplate(source, text.named_tokens) if source else None
    ends, reserved = set(text.end_tokens), set()
    for token, number in text.tokenizer.added.items():
        # Checkpoints often name only the end of a document, so the end of a turn is taken from the template too.
        if token == text.named_tokens.get("eos_token") or (template and template.turn_end.startswith(token)):
            ends.add(number)
        if token in text.named_tokens.values() or (template and template.writes(token)):
            reserved.add(number)
    tokenizer = text.tokenizer.reserving(reserved | ends)
    return replace(text, template=template, end_tokens=sorted(ends), tokenizer=tokenizer)


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    return read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")


def _named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    tokens = {name: tokenizer_config[name] for name in NAMED_TOKENS if tokenizer_config.get(name)}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], eos: str | None) -> int:
    """Adds the tokens that only tokenizer_config.json lists, and gives the number of ids that may be sampled.

    Special tokens among them belong to other modalities, and a text model has no reason to write one.
    """
    count = max([backend.get_vocab_size(False), *(number + 1 for number in backend.get_added_tokens_decoder())])
    for number, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if int(number) >= count:
            special = bool(token.get("special"))
            backend.add_tokens([tokenizers.AddedToken(token["content"], special=special, normalized=False)])
            if not special or token["content"] == eos:
                count = int(number) + 1
    return count


def _template_source(folder: Path, given: str | None, tokenizer_config: dict[str, Any]) -> str | None:
    if given and ("{{" in given or "{%" in given):
        return given
    path = Path(given).expanduser() if given else folder / "chat_template.jinja"
    if given or path.exists():
        try:
            return decoded(path.read_bytes())
        except (OSError, UnicodeError) as error:
            raise StartupError(f"The chat template cannot be read ({error}). Name a Jinja file in UTF-8.") from None
    source = tokenizer_config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source


def _recommended(config: dict[str, Any]) -> dict[bool, dict[str, Any]]:
    if not str(config.get("model_type")).startswith("qwen3_5"):
        return {True: {}, False: {}}
    shape = config.get("text_config") or config
    small = (shape.get("hidden_size"), shape.get("num_hidden_layers")) in QWEN3_5_SMALL
    return QWEN3_5_SMALL_CHAT if small else QWEN3_5_CHAT


def _generation_config(folder: Path, source: str) -> dict[str, Any]:
    """Reads generation_config.json. With `vllm`, the model's file is still read for its end tokens."""
    if source in ("auto", "vllm"):
        return read_object(folder / "generation_config.json")
    if not (path := Path(source).expanduser() / "generation_config.json").is_file():
        raise StartupError(f"{path} does not exist. --generation-config takes auto, vllm, or the folder of that file.")
    return read_object(path)


def _sampling_defaults(generation: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    if unknown := override.keys() - SamplingDefaults.model_fields.keys():
        known = ", ".join(SamplingDefaults.model_fields)
        raise StartupError(f"--override-generation-config has no key {min(unknown)!r}. Choose from: {known}.")
    # transformers ignores the file's temperature when do_sample is false.
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0.0}
    try:
        return SamplingDefaults.model_validate(generation | override).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"The default for {problem['loc'][0]} is wrong ({problem['msg']})."
        raise StartupError(f"{cause} Set it with --override-generation-config.") from None
