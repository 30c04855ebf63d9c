"""Turns a request into a submission: the engine's requests, and the rules for reading their outputs.

Any input that the engine could not handle is refused here. These functions may be slow, so they run in a thread.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pagemill.engine.ipc.messages import EngineInfo, Reasoning, Request, Sampling
from pagemill.engine.options import Adapter
from pagemill.server.bad_words import token_filters
from pagemill.server.chat.prompts.attachments import too_long, with_attachments
from pagemill.server.chat.prompts.render import call_form, chat_prompt
from pagemill.server.chat.prompts.truncation import truncated_prompt
from pagemill.server.chat.request import ChatRequest, ChatSource, Thinking
from pagemill.server.chat.schemas.grammar import answer_fields, answer_grammar, calls_grammar, serialised
from pagemill.server.chat.schemas.signatures import Tools, parameter_types
from pagemill.server.errors import ApiError, PromptTooLong
from pagemill.server.fields.base import MAX_TOKENIZED
from pagemill.server.fields.sampling import Generation, SamplingFields
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

# This is a chat's max_tokens if neither the request nor the operator sets one.
CHAT_TOKENS = 32768
# These efforts limit the reasoning to the given number of tokens. Higher efforts have no limit.
EFFORT_BUDGETS = {"minimal": 256, "low": 2048}
# Sampling is greedy below this temperature or top_p, since dividing by such a temperature overflows the logits.
GREEDY_BELOW = 1e-5
# A token with this logit bias is never sampled.
FORBIDDEN_BIAS = -1e4
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class Submission:
    # There is one request per prompt, and all have the same `n`. `numbered` gives them their ids.
    requests: list[Request]
    # Reading the reply uses this body's stop strings, `include_reasoning` and `repetition_detection`.
    generation: Generation = field(default_factory=Generation.model_construct)
    # These special tokens are left out of the reply's text.
    hidden: frozenset[int] = frozenset()
    # These are the stop tokens that the client added to the model's own.
    named_stops: frozenset[int] = frozenset()
    chat: bool = False
    thinking: Thinking = "no"
    tools: Tools | None = None
    # The grammar was built from these fields of the body. An error about the grammar names them.
    grammar_fields: tuple[str, ...] = ()
    # This is true if a chat has less room in the context than its max_tokens asks for.
    context_limited: bool = False

    @property
    def sequences(self) -> int:
        return len(self.requests) * self.requests[0].n

    def with_adapter(self, adapter: Adapter | None) -> "Submission":
        return replace(self, requests=[replace(each, adapter=adapter) for each in self.requests]) if adapter else self

    def for_key(self, key_digest: str) -> "Submission":
        """Salts the grammar with the API key, since a hit in the grammar cache would reveal another key's schema."""
        if not key_digest or (grammar := self.requests[0].grammar) is None:
            return self
        grammar = f'{grammar.removesuffix("}")}, "key_digest": "{key_digest}"}}'
        return replace(self, requests=[replace(each, grammar=grammar) for each in self.requests])

    def numbered(self, first: int) -> list[Request]:
        return [replace(each, id=first + index * each.n, group=first) for index, each in enumerate(self.requests)]


# A builder turns one API's body into a submission.
Builder = Callable[[Any, Text, EngineInfo], Submission]


def chat_submission(source: ChatSource, text: Text, info: EngineInfo) -> Submission:
    chat = source.chat_request()
    body = chat.generation
    cap = text.defaults.get("max_new_tokens", CHAT_TOKENS) if chat.max_tokens is None else chat.max_tokens
    budget = EFFORT_BUDGETS.get(chat.effort or "") if chat.thinking_budget is None else chat.thinking_budget
    if budget is not None and not 0 <= budget < min(cap, info.max_model_len):
        budget = None
    tools, answer = _callable_tools(chat, text), answer_grammar(body)
    strict = any(tool.strict for tool in chat.tools)
    enforced = tools if chat.tool_choice == "required" or chat.allowed_tools or answer or strict else None
    if enforced:
        tools = replace(enforced, guided=True)
    guided = bool(enforced or answer) or budget is not None
    kept = kept_tokens(body, chat.max_tokens or 1, info)
    render = truncated_prompt if chat.truncate else chat_prompt
    chat = with_attachments(chat, text, info.max_model_len, drops=chat.truncate or bool(kept))
    try:
        prompt = render(text, chat, tokenize_limit(kept, info), open_reasoning=guided)
    except TooLong:
        raise too_long(chat, text, info.max_model_len) from None
    prompt = prompt.last(kept) if kept else prompt
    if len(prompt.tokens) + min(cap, 1) > info.max_model_len:
        raise too_long(chat, text, info.max_model_len, len(prompt.tokens))

    grammar = serialised(answer) if answer else None
    if enforced:
        grammar = calls_grammar(chat, enforced, answer)
    request = base_request(body, text, info, text.chat_defaults[prompt.thinking != "no"], cap, grammar)
    if chat.tools and chat.tool_choice == "none" and (opening := text.tokenizer.added.get("<tool_call>")):
        request.sampling.logit_bias[opening] = FORBIDDEN_BIAS
    check_alternatives(text, top_logprobs=chat.logprobs, prompt_logprobs=chat.prompt_logprobs)
    request = with_logprobs(request, chat.logprobs, chat.logprob_token_ids, text, info)
    context_limited = len(prompt.tokens) + request.max_tokens > info.max_model_len
    request = replace(
        with_prompt(request, prompt.tokens, info, chat.param),
        prompt_logprobs=chat.prompt_logprobs,
        reasoning=_reasoning(text, budget) if guided and prompt.thinking != "no" else None,
        hints=prompt.hints,
        images=prompt.images,
    )
    submission = new_submission(body, text, [request])
    return replace(
        submission,
        hidden=submission.hidden - {text.tokenizer.added.get(tag) for tag in MARKUP},
        chat=True,
        thinking=prompt.thinking,
        tools=tools,
        grammar_fields=(*submission.grammar_fields, "tools") if enforced else submission.grammar_fields,
        context_limited=context_limited,
    )


def _callable_tools(chat: ChatRequest, text: Text) -> Tools | None:
    schemas = {tool.name: tool.parameters for tool in chat.tools}
    if chat.tool_choice == "none" or (chat.tool_choice == "auto" and chat.allowed_tools is None and not schemas):
        return None
    names = list(schemas) if chat.allowed_tools is None else chat.allowed_tools
    if not names or not schemas.keys() >= set(names):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    form = call_form(text, chat)
    if not form:
        raise ApiError(400, "This model's chat template has no form of tool call that the server reads.", "tools")
    return Tools(form, parameter_types({name: schemas[name] for name in names}), chat.parallel_calls)


def _reasoning(text: Text, budget: int | None) -> Reasoning:
    end = text.tokenizer.added.get("</think>")
    if end is None:
        message = "This tokenizer has no </think> token, so a budget or a grammar needs thinking turned off."
        raise ApiError(400, message, "chat_template_kwargs")
    return Reasoning(end, text.tokenizer.encode("\n</think>\n\n", 64), budget)


def base_request(
    body: Generation, text: Text, info: EngineInfo, defaults: dict[str, Any], cap: int, grammar: str | None
) -> Request:
    """Builds an engine request from the sampling fields. `with_prompt` adds the prompt."""
    check_tokens(list(body.logit_bias), info, "logit_bias")
    check_tokens(body.stop_token_ids, info, "stop_token_ids")
    check_tokens(body.allowed_token_ids or [], info, "allowed_token_ids")
    cap = min(cap, text.max_output_tokens or cap)
    if body.min_tokens > cap:
        raise ApiError(400, f"min_tokens is more than max_tokens, which is {cap}.", "min_tokens")
    ends = [] if body.ignore_eos else [token for token in text.end_tokens if token < info.vocab_size]
    if grammar is not None and not (ends and text.tokenizer.present):
        raise ApiError(400, "A grammar needs a tokenizer, and an end token that is not ignored.", "ignore_eos")

    given = {name: getattr(body, name) for name in SamplingFields.model_fields}
    settings = {name: defaults.get(name) if value is None else value for name, value in given.items()}
    # JSON integers are unbounded, but those in the engine's messages are not.
    settings["top_k"] = min(settings["top_k"] or 0, 2**31)
    sampling = Sampling(
        **{name: value for name, value in settings.items() if value is not None},
        seed=None if body.seed is None else body.seed % 2**64,
        logit_bias=dict(body.logit_bias),
    )
    if sampling.temperature < GREEDY_BELOW or sampling.top_p < GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    allowed_mask, bad_words = token_filters(body, text, info.vocab_size)
    return Request(
        id=0,
        prompt=[],
        max_tokens=cap,
        sampling=sampling,
        n=body.n,
        stop_tokens=sorted({*ends, *body.stop_token_ids}),
        min_tokens=body.min_tokens,
        grammar=grammar,
        allowed_mask=allowed_mask,
        bad_words=bad_words,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def check_alternatives(text: Text, **counts: int | None) -> None:
    """Refuses more top logprobs than --max-logprobs allows. The keywords are the fields' names."""
    for name, count in counts.items():
        if (count or 0) > text.max_logprobs:
            raise ApiError(400, f"{name} may be {text.max_logprobs} at most, as --max-logprobs is set here.", name)


def with_logprobs(request: Request, top: int | None, token_ids: list[int], text: Text, info: EngineInfo) -> Request:
    """Asks for the output's logprobs, unless `top` is None. As in vLLM, `token_ids` replace the top alternatives."""
    if token_ids and top is None:
        raise ApiError(400, "logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
    check_tokens(token_ids, info, "logprob_token_ids")
    token_ids = list(dict.fromkeys(token_ids))
    count = len(token_ids) or top
    return replace(request, logprobs=count, logprob_token_ids=token_ids, processed_logprobs=text.processed_logprobs)


def kept_tokens(body: Generation, reply_tokens: int, info: EngineInfo) -> int | None:
    """Returns how many of a prompt's last tokens `truncate_prompt_tokens` keeps, or None to keep all."""
    asked = body.truncate_prompt_tokens
    kept = info.max_model_len - reply_tokens if asked == -1 else asked
    if kept is not None and kept < 1:
        cause = f" beside max_tokens, in a context of {info.max_model_len}" if asked else ""
        raise ApiError(400, f"truncate_prompt_tokens keeps no token of the prompt{cause}.", "truncate_prompt_tokens")
    return kept


def tokenize_limit(kept: int | None, info: EngineInfo) -> int:
    return max(MAX_TOKENIZED, info.max_model_len) if kept else info.max_model_len


def with_prompt(request: Request, prompt: list[int], info: EngineInfo, field: str) -> Request:
    room = info.max_model_len - len(prompt)
    if not prompt:
        raise ApiError(400, f"{field} is empty.", field)
    if room < min(request.max_tokens, 1):
        raise PromptTooLong(info.max_model_len, field, len(prompt))
    check_tokens(prompt, info, field)
    max_tokens, min_tokens = min(request.max_tokens, room), min(request.min_tokens, room)
    return replace(request, prompt=prompt, max_tokens=max_tokens, min_tokens=min_tokens)


def new_submission(body: Generation, text: Text, requests: list[Request]) -> Submission:
    hidden = text.tokenizer.special if body.skip_special_tokens else frozenset()
    named_stops = frozenset(body.stop_token_ids).difference(() if body.ignore_eos else text.end_tokens)
    return Submission(requests, body, hidden, named_stops, grammar_fields=answer_fields(body))


def check_tokens(tokens: list[int], info: EngineInfo, field: str) -> None:
    if (highest := max(tokens, default=0)) >= info.vocab_size:
        message = f"{field} holds the token id {str(highest)[:20]}, but this model's ids end at {info.vocab_size - 1}."
        raise ApiError(400, message, field)
