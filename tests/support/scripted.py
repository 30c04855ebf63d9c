"""The API's routes over an engine that recites what a test tells it to."""

import asyncio
import functools
import json
from types import SimpleNamespace

import anthropic
import openai
from checkpoints import VOCAB_SIZE, checkpoint
from fastapi import FastAPI
from fastapi.testclient import TestClient

from pagemill.engine.ipc.messages import Logprob, Output
from pagemill.server.api.errors import add_error_handlers
from pagemill.server.api.router import router
from pagemill.server.names import ServedNames
from pagemill.server.settings import Settings
from pagemill.server.text import load_text

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
INFO = SimpleNamespace(vocab_size=VOCAB_SIZE, max_model_len=4096)
HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, required=(), strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "parameters": parameters} | ({"strict": strict} if strict else {})
    return {"type": "function", "function": function}


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@functools.cache
def text_of(kind="hybrid"):
    return load_text(checkpoint(kind), Settings())


@functools.cache
def looping_text():
    """As in Qwen's templates, a user's message in the tags of a tool's result is no new query."""
    source = text_of().template.source
    query = "{%- if message.role == 'user' %}{% set asked"
    source = source.replace(query, query.replace("'user'", "'user' and '<tool_response>' not in message.content"))
    return load_text(checkpoint("hybrid"), Settings(chat_template=source))


def score(token):
    """The made-up logprob of a token, with tokens 70 and 71 as the likeliest."""
    return Logprob(-3 - token / 1000, 3 + token, [70, 71], [-1.0, -2.0])


class Link:
    """Every sequence recites `script`, `stride` tokens a step. `failure` follows the first step."""

    info = INFO

    def __init__(self):
        self.script, self.stride, self.delay, self.failure = [], 1, 0, None
        self.requests, self.ended, self.closed = [], [], False

    def new_ids(self, count):
        return 100

    def submit(self, requests, streamed=True):
        self.requests, self.ended, self.closed = requests, [], False
        return self

    async def verdict(self):
        return []

    def finish(self, sequence_id):
        self.ended.append(sequence_id)

    def close(self):
        self.closed = True

    async def __aiter__(self):
        await asyncio.sleep(self.delay)
        # Later choices come first, and so before their prompt's logprobs, which the first choice carries.
        sequences = [self._outputs(each, choice) for each in self.requests for choice in reversed(range(each.n))]
        while step := [output for outputs in sequences if (output := next(outputs, None))]:
            yield [output for output in step if output.id not in self.ended]
            if failure := self.failure:
                self.failure = None
                raise failure

    def _outputs(self, request, choice):
        if request.prompt_logprobs is not None and not choice:
            for part in (request.prompt[1:2], request.prompt[2:]):
                yield Output(request.id, [], prompt_logprobs=list(map(score, part)))
        tokens = self.script[: request.max_tokens]
        stop = next((index for index, token in enumerate(tokens) if token in request.stop_tokens), None)
        tokens, finish = (tokens, "length") if stop is None else (tokens[: stop + 1], "stop")
        for start in range(0, len(tokens) or 1, self.stride):
            part, last = tokens[start : start + self.stride], start + self.stride >= len(tokens)
            logprobs = None if request.logprobs is None else list(map(score, part))
            yield Output(request.id + choice, part, finish if last else None, 1, logprobs)


class Api:
    def __init__(self, text):
        self.text, self.link = text, Link()
        app = FastAPI()
        app.state.text, app.state.link, app.state.settings = text, self.link, Settings()
        app.state.names = ServedNames(Settings(), "m")
        app.include_router(router)
        add_error_handlers(app)
        self.http = TestClient(app)
        self.recite("Hi")

    @functools.cached_property
    def sdk(self):
        """Checks every reply against the package's own types."""
        return openai.OpenAI(
            base_url="http://testserver/v1", api_key="none", http_client=self.http, _strict_response_validation=True
        )

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url="http://testserver", api_key="none", http_client=self.http, _strict_response_validation=True
        )

    @property
    def request(self):
        return self.link.requests[0]

    def recite(self, reply, stride=1):
        self.link.script, self.link.stride = self.text.tokenizer.encode(reply + "<|im_end|>", 4096), stride

    def post(self, route, **body):
        return self.http.post(route, content=json.dumps(body))

    def ok(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, route, **body):
        reply = self.post(route, stream=True, **body)
        assert reply.status_code == 200, reply.text
        *events, done = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        assert done == "[DONE]"
        return list(map(json.loads, events))

    def prompt(self, route=CHAT, **body):
        """The text that the engine gets for this body."""
        self.ok(route, **body)
        return self.text.tokenizer.decode(self.request.prompt)
