"""The route /v1/chat/completions, and the writer of its replies."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pagemill.server.api.chat_completions.body import ChatBody, CustomTool
from pagemill.server.api.chat_completions.custom_calls import CustomCalls
from pagemill.server.api.common.bodies import openapi_body
from pagemill.server.api.common.choices import ChoicesWriter
from pagemill.server.api.common.logprobs import chat_logprobs, prompt_logprobs
from pagemill.server.api.common.serving import respond
from pagemill.server.chat.parsing.scanner import joined
from pagemill.server.reply import Delta, Reply, message, tool_call
from pagemill.server.submission import chat_submission

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
async def chat_completions(http: Request) -> Response:
    return await respond(http, ChatBody, chat_submission, ChatWriter)


class ChatWriter(ChoicesWriter[ChatBody]):
    def __init__(self, body: ChatBody, reply: Reply) -> None:
        super().__init__(body, reply, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        # This counts the tool calls that each choice has begun.
        self._calls = [0] * body.n
        self._started = 0
        custom = {tool.custom.name for tool in body.tools if isinstance(tool, CustomTool)}
        self._custom = [CustomCalls(custom) for _ in range(body.n)] if custom else []

    def events(self, delta: Delta) -> bytes:
        """Announces any skipped choices first, since the openai package needs them to appear in index order."""
        if not delta.first:
            return super().events(delta)
        earlier = [Delta(index) for index in range(self._started, delta.index)]
        delta.first = delta.index >= self._started
        self._started = max(self._started, delta.index + 1)
        return b"".join(map(super().events, [*earlier, delta]))

    def choice(self, delta: Delta) -> dict[str, Any]:
        body = self._body
        formatted = self._delta(delta) if body.stream else message(delta)
        if self._custom:
            self._custom[delta.index].rewrite(formatted, last=bool(delta.finish))
        choice: dict[str, Any] = {
            "index": delta.index,
            "delta" if body.stream else "message": formatted,
            "logprobs": None,
            **self.ending(delta),
        }
        if body.logprobs:
            choice["logprobs"] = chat_logprobs(self.reply.tokenizer, self._label, delta.tokens, delta.logprobs)
        if body.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def about_prompt(self) -> dict[str, Any]:
        body, reply = self._body, self.reply
        prompt = reply.submission.requests[0].prompt
        about: dict[str, Any] = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        if (count := body.prompt_logprobs) is not None:
            about["prompt_logprobs"] = prompt_logprobs(reply.tokenizer, prompt, reply.prompt_logprobs[0], count)
        return about

    def _delta(self, delta: Delta) -> dict[str, Any]:
        formatted: dict[str, Any] = {"role": "assistant", "content": ""} if delta.first else {}
        for kind, text in joined(delta.pieces):
            if kind == "content":
                formatted["content"] = formatted.get("content", "") + text
            elif kind == "reasoning":
                formatted["reasoning_content"] = formatted["reasoning"] = text
            elif kind == "call":
                formatted.setdefault("tool_calls", []).append(
                    {"index": self._calls[delta.index], **tool_call(text, "")}
                )
                self._calls[delta.index] += 1
            else:
                calls = formatted.setdefault("tool_calls", [{"index": self._calls[delta.index] - 1, "function": {}}])
                calls[-1]["function"]["arguments"] = text
        return formatted
