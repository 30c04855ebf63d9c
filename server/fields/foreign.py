"""Translates the fields of other servers, and of this server's other routes.

They come from llama.cpp, Ollama, SGLang, TGI, NIM, transformers and hosted APIs. A field that would change the answer
is never dropped silently: it becomes the route's own field, or gets a 400 that says what to send instead.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, Body, check_depth

log = logging.getLogger("pagemill")

Fields = dict[str, Any]
EMPTY: tuple[Any, ...] = (None, "", [], {})
# These fields wrap further fields. An SDK merges extra_body into the body, but other clients may not.
WRAPPERS = ("extra_body", "options", "sampling_params", "parameters", "generation_config", "nvext")
# These fields are known to have no effect on the answer, so they are not logged as unknown.
HINTS = frozenset(
    {"user", "metadata", "prediction", "verbosity", "service_tier", "store", "safety_identifier", "client_metadata"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_control", "context_management"}
)
MAX_LOGGED_NAMES, MAX_LOGGED_AT_ONCE = 256, 16


def _by_name(groups: dict[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in groups.items() for name in names.split()}


# A field with one of these values has no effect, and is ignored like an empty one.
NEUTRAL: dict[str, tuple[Any, ...]] = _by_name(
    {
        "n_predict num_predict": (-1, -2),
        "repeat_penalty rep_pen typical_p typical tfs tfs_z num_beams guidance_scale": (1,),
        "top_a mirostat mirostat_mode dynatemp_range dynamic_temperature xtc_probability dry_multiplier": (0,),
        "smoothing_factor epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha watermark": (0,),
        "logprobs top_logprobs n_probs return_logprob top_logprobs_num return_hidden_states": (0,),
        "echo return_full_text raw continue_final_message enable_search truncate min_new_tokens": (0,),
        "top_n_sigma top_nsigma": (0, -1),
        "do_sample add_generation_prompt parallel_tool_calls": (True,),
        "tool_choice function_call": ("none", "auto"),
        "format": ("text",),
    }
)

RENAMED: dict[str, str] = _by_name(
    {
        "n_predict num_predict max_new_tokens max_gen_len max_completion_tokens max_output_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "repeat_penalty rep_pen": "repetition_penalty",
        "random_seed sampling_seed": "seed",
        "num_return_sequences n_cmpl": "n",
        "stop_sequences stop_sequence stop_strings stopping_strings": "stop",
        "no_stop_trim": "include_stop_str_in_output",
        "ban_eos_token": "ignore_eos",
        "banned_strings": "bad_words",
        "truncate": "truncate_prompt_tokens",
        "thinking_budget thinking_budget_tokens reasoning_budget max_thinking_tokens": "thinking_token_budget",
        "system system_prompt instructions": "system",
    }
)


def _json_schema(schema: Any) -> Fields:
    """Unwraps a JSON schema. Some clients wrap the schema as `response_format` does."""
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= {"schema", "name", "description", "strict"}:
        schema = schema["schema"]
    return {"structured_outputs": {"json": schema}}


def _output_format(wanted: Any) -> Fields:
    """Converts the output format of Responses or Messages, which has its schema beside its type."""
    if isinstance(wanted, dict) and "schema" in wanted:
        return {"structured_outputs": {"json": wanted["schema"]}}
    return {"response_format": wanted}


def _output_config(config: Any) -> Fields:
    if not isinstance(config, dict):
        return {"response_format": config}
    fields = _output_format(config["format"]) if config.get("format") else {}
    if config.get("effort"):
        fields["reasoning"] = {"effort": config["effort"]}
    return fields


CONVERTED: dict[str, Callable[[Any], Fields]] = _by_name(
    {
        "json_schema": _json_schema,
        "regex regex_pattern": lambda regex: {"structured_outputs": {"regex": regex}},
        "grammar ebnf grammar_string": lambda grammar: {"structured_outputs": {"grammar": grammar}},
        "format": lambda form: {"structured_outputs": {"json_object": True}} if form == "json" else _json_schema(form),
        "output_format": _output_format,
        "output_config text": _output_config,
        "think": lambda think: {"reasoning_effort" if isinstance(think, str) else "enable_thinking": think},
        "do_sample": lambda sample: {} if sample else {"temperature": 0},
    }
)

# This gives the advice in the error for each field that the route neither has nor can translate.
REFUSED: dict[str, str] = _by_name(
    {
        "lora_path lora lora_request adapter_id adapters": "Name a loaded adapter in model.",
        "logprob_token_ids token_ids_logprob n_probs return_logprob top_logprobs_num": (
            "Use logprobs in /v1/completions, or logprobs and top_logprobs in /v1/chat/completions."
        ),
        "logprobs top_logprobs prompt_logprobs echo return_full_text": (
            "Use logprobs, prompt_logprobs or echo in /v1/completions."
        ),
        "images image_data multi_modal_data": "Put each image in the content of a user's message, as an image part.",
        "audio_data video_data input_embeds prompt_embeds": "This server reads text and images only.",
        "system system_prompt instructions prompt messages input input_ids context documents": (
            "Put all that the model should see in this route's own messages, input or prompt."
        ),
        "template chat_template raw suffix": "Send a finished prompt to /v1/completions.",
        "add_generation_prompt continue_final_message": "Use this field in /v1/chat/completions.",
        "tools tool_choice functions function_call": "Use tools and tool_choice, in a route for conversations.",
        "parallel_tool_calls": "In /v1/messages, use tool_choice.disable_parallel_tool_use.",
        "enable_search search_parameters web_search_options": "Offer a search of your own in tools.",
        "max_length": "Use max_tokens.",
        "stop_regex": "Use stop.",
        "structural_tag": "Use structured_outputs.",
        "bad_words_ids suppress_tokens custom_token_bans banned_tokens": "Use bad_words or logit_bias.",
        "dry_multiplier no_repeat_ngram_size": "Use repetition_penalty or repetition_detection.",
        "typical_p typical tfs tfs_z top_a top_n_sigma top_nsigma mirostat mirostat_mode dynatemp_range "
        "dynamic_temperature xtc_probability smoothing_factor epsilon_cutoff eta_cutoff num_beams penalty_alpha "
        "guidance_scale custom_logit_processor": "Use temperature, top_p, top_k, min_p or logit_bias.",
        "watermark return_hidden_states": "Leave it out.",
    }
)
MESSAGE_REFUSED = {
    "images": REFUSED["images"],
    "tool_calls": "Send each tool call in this route's own form, or use /v1/chat/completions.",
}


def translated(data: Fields, kind: type[Body], generates: bool) -> Fields:
    """Returns the body in the fields of `kind`. A field in `REFUSED` is an error only if the route `generates`."""
    data = _unwrapped(data)
    own = kind.model_fields.keys() | kind.UNSUPPORTED.keys()
    fields = {name: value for name, value in data.items() if name in own}
    unknown = []
    for name, value in data.items():
        if name in own or name in HINTS or value in EMPTY or value in NEUTRAL.get(name, ()):
            continue
        ours = _equivalent(name, value)
        if ours is not None and ours.keys() <= own:
            if "structured_outputs" not in ours or ours["structured_outputs"] not in _constraints(fields):
                _merge(fields, ours, name)
        elif generates and name in REFUSED:
            raise unsupported(name, REFUSED[name])
        else:
            unknown.append(name)
    if generates and fields.get("repetition_penalty", 1) != 1:
        for name, whole in (("repeat_last_n", -1), ("rep_pen_range", 0), ("repetition_penalty_range", 0)):
            if data.get(name, whole) != whole:
                raise unsupported(name, "Leave it out, since repetition_penalty counts every token.")
    _unknown_names.log(unknown)
    _check_messages(fields, kind.MESSAGES_FIELD)
    return fields


def _check_messages(data: Fields, field: str) -> None:
    """Refuses a Responses or Messages body whose messages have fields that only Chat Completions reads."""
    messages = data.get(field)
    for index, message in enumerate(messages[:MAX_MESSAGES] if isinstance(messages, list) else ()):
        for name, remedy in MESSAGE_REFUSED.items():
            if isinstance(message, dict) and message.get(name) not in EMPTY:
                raise unsupported(f"{field}[{index}].{name}", remedy)


def unsupported(name: str, remedy: str) -> ApiError:
    return ApiError(400, f"{name} is not supported here. {remedy}", name, "unsupported")


def _equivalent(name: str, value: Any) -> Fields | None:
    if name in RENAMED:
        return {RENAMED[name]: value}
    return CONVERTED[name](value) if name in CONVERTED else None


def _unwrapped(data: Fields) -> Fields:
    """Merges the wrappers' fields into the body. extra_body is opened first, so it may hold any other wrapper."""
    for wrapper in WRAPPERS:
        if (inner := data.pop(wrapper, None)) in EMPTY:
            continue
        if not isinstance(inner, dict):
            raise ApiError(400, f"{wrapper} should be an object.", wrapper)
        # A client that set `stream` only inside a wrapper would not read the reply as a stream.
        if inner.get("stream") and not data.get("stream"):
            raise unsupported(f"{wrapper}.stream", "Give stream at the top of the body.")
        _merge(data, {name: value for name, value in inner.items() if value is not None}, wrapper)
    for wrapper in WRAPPERS:
        if data.get(wrapper) not in EMPTY:
            raise unsupported(wrapper, "Give its fields at the top of the body.")
    return data


def _merge(fields: Fields, more: Fields, source: str) -> None:
    for name, value in more.items():
        if fields.get(name) not in EMPTY and fields[name] != check_depth(value):
            message = f"{source} contradicts another field. Give only one value for: {name[:64]}"
            raise ApiError(400, message, source)
        fields[name] = value


def _constraints(fields: Fields) -> list[Fields]:
    """Returns a body's constraints as `structured_outputs` values. Some clients send one under several names."""
    found = [{key: fields[f"guided_{key}"]} for key in ("json", "regex", "grammar") if f"guided_{key}" in fields]
    match fields.get("response_format"):
        case {"json_schema": {"schema": schema}}:
            found.append({"json": schema})
        case {"type": "json_object"}:
            found.append({"json_object": True})
    return list(map(check_depth, found))


class _UnknownNames:
    """Logs each unknown field name once, up to one limit per process and a lower one per request."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def log(self, names: Iterable[str]) -> None:
        # A name that is not a plain word may be a misplaced prompt, which must stay out of the log.
        plain = {name if re.fullmatch(r"\w{1,48}", name, re.ASCII) else "*" for name in islice(names, 1024)}
        with self._lock:
            new = sorted(plain - self._logged)[: min(MAX_LOGGED_AT_ONCE, MAX_LOGGED_NAMES - len(self._logged))]
            self._logged.update(new)
        if new:
            log.warning("A request has unknown fields, which are ignored: %s", ", ".join(new))


_unknown_names = _UnknownNames()
