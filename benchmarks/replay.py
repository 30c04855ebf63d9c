"""Reads requests to replay: JSON Lines or a JSON array of OpenAI bodies, ShareGPT conversations or prompts."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagemill.benchmarks.client import Call, Messages
from pagemill.benchmarks.errors import BenchError
from pagemill.engine.checkpoint.encoding import decoded

CHARACTERS_PER_TOKEN = 4
CONVERSATION_KEYS = ("messages", "conversations", "conversation", "items")
PROMPT_KEYS = ("prompt", "question", "instruction", "text", "input")
# "answer" is not listed, because a data set's gold answer is far shorter than a model's reply.
REPLY_KEYS = ("completion", "response", "output")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
# These fields of a saved request are kept, because they affect how much work it causes.
KEPT_NUMBERS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
KEPT_FIELDS = (
    *("stop", "seed", "logit_bias", "min_tokens", "tools", "tool_choice", "response_format", "structured_outputs"),
    *("chat_template_kwargs", "reasoning_effort", "thinking_token_budget"),
)
RESPONSES_FIELDS = (
    *("instructions", "reasoning", "text", "parallel_tool_calls", "truncation"),
    # Dropping these would make the request cheaper than it was. They are kept, even though a server may refuse them.
    *("previous_response_id", "conversation"),
)
ROUTES = ("completions", "responses", "messages")
# This matches what may lie between records: whitespace, commas, comments, code fences, BOMs and separators.
BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?://|#|```).*)*")


@dataclass(frozen=True)
class Replay:
    calls: list[Call]
    # This counts the records without a prompt, which public ShareGPT dumps contain.
    skipped: int


def read_replay(path: Path, output_tokens: int, limit: int | None = None) -> Replay:
    """Reads the first `limit` requests, in the file's order."""
    text = _decode(path)
    calls, skipped = [], 0
    try:
        for position, record in _records(text):
            try:
                call = _call(record, output_tokens)
            except BenchError as error:
                line = text.count("\n", 0, position) + 1
                raise BenchError(f"{path}, line {line}: {error}") from error
            if call is None:
                skipped += 1
                continue
            calls.append(call)
            if len(calls) == limit:
                break
    except json.JSONDecodeError as error:
        raise BenchError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise BenchError(f"{path} is nested too deeply.") from error
    if not calls:
        raise BenchError(f"{path} holds no requests.")
    return Replay(calls, skipped)


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        try:
            text = decoded(data)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BenchError(f"{path}, line {line}: this is not UTF-8 or UTF-16. Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each record with its offset. An array is parsed one element at a time, so reading can stop early."""
    decoder = json.JSONDecoder(strict=False)

    def skip(position: int) -> int:
        match = BETWEEN.match(text, position)
        return match.end() if match else position

    position, in_array = skip(0), False
    while position < len(text):
        if in_array and text[position] == "]":
            in_array, end = False, position + 1
        elif not in_array and text[position] == "[" and not _is_turn(_first(decoder, text, skip(position + 1))):
            in_array, end = True, position + 1
        else:
            record, end = decoder.raw_decode(text, position)
            for inner in _unwrap(record):
                yield position, inner
        position = skip(end)
    if in_array:
        raise json.JSONDecodeError("the file ends inside its array", text, position)


def _first(decoder: json.JSONDecoder, text: str, position: int) -> Any:
    return None if text.startswith("]", position) else decoder.raw_decode(text, position)[0]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not value.keys() & CONVERSATION_KEYS


def _unwrap(record: Any) -> list[Any]:
    """Unwraps an export that holds its records under one key, as in {"data": [...]}."""
    if isinstance(record, dict) and not record.keys() & (*PROMPT_KEYS, "body", "messages"):
        lists = [value for value in record.values() if isinstance(value, list) and value]
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not _is_turn(lists[0][0]):
            return lists[0]
    return [record]


def _call(record: Any, output_tokens: int) -> Call | None:
    """Converts a record to a request.

    A recorded reply or an "output_tokens" field fixes the output length. Otherwise the model stops by itself, within a
    cap.
    """
    if isinstance(record, str | list):
        record = {"prompt" if isinstance(record, str) else "messages": record}
    if not isinstance(record, dict):
        raise BenchError(f"expected an object, not {_shown(record)}.")
    url = ""
    # A record with a body is a line of an OpenAI batch file.
    if isinstance(record.get("body"), dict):
        url, record = str(record.get("url") or "").strip().rstrip("/"), record["body"]
        if url and not url.endswith(ROUTES):
            raise BenchError(f"only requests for generated text can be replayed, not one to {_shown(url)}.")
    fields = {name.strip().lower(): value for name, value in record.items() if value is not None}
    prompt: str | list[int] | Messages
    responses = url.endswith("responses") if url else _is_responses_body(fields)
    if responses:
        prompt, reply = fields.get("input", ""), ""
        if not isinstance(prompt, str | list):
            raise BenchError(f'"input" must be text or a list of items, not {_shown(prompt)}.')
    elif key := next((key for key in CONVERSATION_KEYS if key in fields), None):
        prompt, reply = _conversation(fields[key], fields.get("system"))
    elif key := next((key for key in PROMPT_KEYS if key in fields), None):
        prompt = _prompt(fields, key)
        reply = next((fields[key] for key in REPLY_KEYS if isinstance(fields.get(key), str)), "")
    elif any(name in record for name in (*CONVERSATION_KEYS, *PROMPT_KEYS)):
        return None
    else:
        raise BenchError(f'expected "messages", "conversations" or "prompt", but found {_shown(list(record))}.')
    if not prompt:
        return None
    kept = KEPT_FIELDS + RESPONSES_FIELDS if responses else KEPT_FIELDS
    extra = {name: fields[name] for name in kept if name in fields}
    extra |= {name: value for name in KEPT_NUMBERS if (value := _number(fields, name)) is not None}
    # Some data sets keep a prose description under "tools", which no server accepts.
    if isinstance(extra.get("tools"), str):
        del extra["tools"]
    cap = _count(fields, "max_completion_tokens", "max_output_tokens", "max_tokens")
    length = _count(fields, "output_tokens", "output_len") or math.ceil(len(reply) / CHARACTERS_PER_TOKEN)
    if length:
        return Call(prompt, min(length, cap or length), extra, responses)
    return Call(prompt, cap or output_tokens, extra | {"ignore_eos": fields.get("ignore_eos")}, responses)


def _is_responses_body(fields: dict[str, Any]) -> bool:
    """Detects a /v1/responses body. Data sets have an "input" field too, so that field alone is not enough."""
    asked = fields.get("input")
    if asked is None or any(isinstance(fields.get(key), str | list) for key in ("messages", "prompt", "instruction")):
        return False
    has_items = isinstance(asked, list) and any(isinstance(item, dict) and "type" in item for item in asked)
    return has_items or bool(fields.keys() & ("model", "instructions", "max_output_tokens"))


def _prompt(fields: dict[str, Any], key: str) -> str | list[int] | Messages:
    value = fields[key]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        if key == "instruction" and fields.get("input"):
            value = f"{value}\n\n{fields['input']}"
        return value if value.strip() else ""
    if isinstance(value, list) and all(type(token) is int for token in value):
        return value
    if isinstance(value, list) and _is_turn(value[0]):
        return _conversation(value, None)[0]
    raise BenchError(f'"{key}" must be text or token ids, not {_shown(value)}.')


def _conversation(turns: Any, system: Any) -> tuple[Messages, str]:
    """Returns the messages up to the last one that asks for a reply, and the reply that was recorded."""
    if not isinstance(turns, list):
        raise BenchError(f"a conversation must be a list of turns, not {_shown(turns)}.")
    messages = [{"role": "system", "content": system}] if isinstance(system, str) and system else []
    asked = False
    for message in map(_message, turns):
        asked |= message["role"] == "user" and bool(message["content"])
        # A conversation that was split in two may start with an assistant turn, which is dropped.
        if asked or message["role"] == "system":
            messages.append(message)
    reply = ""
    while messages and messages[-1]["role"] == "assistant":
        content = messages.pop()["content"]
        reply = content if isinstance(content, str) else ""
    return messages if asked else [], reply


def _message(turn: Any) -> dict[str, Any]:
    if not _is_turn(turn):
        raise BenchError(f'a turn needs "role" and "content", or "from" and "value", but is {_shown(turn)}.')
    speaker = turn.get("role") or turn.get("from")
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BenchError(f"the speaker {_shown(speaker)} is none of {', '.join(ROLES)}.")
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    if content is None and role != "assistant":
        if not turn.keys() & ("content", "value", "text"):
            raise BenchError(f'a turn needs "content" or "value", but is {_shown(turn)}.')
        content = ""
    kept = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if turn.get(key)}
    return {"role": role, "content": content if isinstance(content, str | list | None) else json.dumps(content)} | kept


def _number(fields: dict[str, Any], name: str) -> float | None:
    """Reads a numeric field leniently.

    Spreadsheets and data frames write 64 as 64.0 or "64", and a missing value as NaN or "".
    """
    text = str(fields.get(name, "")).strip()
    if text in ("", "nan"):
        return None
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return int(value) if value.is_integer() else value
    raise BenchError(f'"{name}" must be a number, not {_shown(fields[name])}.')


def _count(fields: dict[str, Any], *names: str) -> int | None:
    for name in names:
        if (value := _number(fields, name)) is not None:
            if value < 1 or not isinstance(value, int):
                raise BenchError(f'"{name}" must be a whole number above 0, not {_shown(fields[name])}.')
            return value
    return None


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
