"""The route /v1/completions, and the writer of its replies."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pagemill.server.api.common.bodies import openapi_body
from pagemill.server.api.common.choices import ChoicesWriter
from pagemill.server.api.common.logprobs import CompletionLogprobs, prompt_logprobs
from pagemill.server.api.common.serving import respond
from pagemill.server.api.completions.body import CompletionBody, completion_submission
from pagemill.server.reply import Delta, Reply

router = APIRouter()


@router.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
async def completions(http: Request) -> Response:
    return await respond(http, CompletionBody, completion_submission, CompletionWriter)


class CompletionWriter(ChoicesWriter[CompletionBody]):
    def __init__(self, body: CompletionBody, reply: Reply) -> None:
        super().__init__(body, reply, "cmpl", "text_completion")
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def choice(self, delta: Delta) -> dict[str, Any]:
        body = self._body
        choice = {"index": delta.index, "text": delta.text(), "logprobs": None, **self.ending(delta)}
        if body.return_token_ids:
            choice["token_ids"] = delta.tokens
        if delta.first:
            self._start(delta, choice)
        elif body.logprobs is not None:
            choice["logprobs"] = self._logprobs[delta.index].next(delta.tokens, delta.logprobs, 0)
        return choice

    def _start(self, delta: Delta, choice: dict[str, Any]) -> None:
        """Adds the echoed prompt, its token ids and its logprobs to a choice's first delta."""
        body, tokenizer, submission = self._body, self.reply.tokenizer, self.reply.submission
        index = delta.index // body.n
        prompt, scores = submission.requests[index].prompt, self.reply.prompt_logprobs[index]
        if body.echo:
            given = body.prompts()[index]
            as_given = isinstance(given, str) and body.truncate_prompt_tokens is None
            choice["text"] = f"{given if as_given else tokenizer.decode(prompt)}{choice['text']}"
        if body.return_token_ids:
            choice["prompt_token_ids"] = prompt
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(tokenizer, prompt, scores, body.prompt_logprobs)
        if body.logprobs is not None:
            alternatives = body.logprobs, submission.requests[index].logprobs or 0
            logprobs = CompletionLogprobs(tokenizer, self._label, submission.hidden, *alternatives)
            self._logprobs[delta.index] = logprobs
            echoed, echoed_scores = (prompt, [None, *scores]) if body.echo else ([], [])
            choice["logprobs"] = logprobs.next(echoed + delta.tokens, [*echoed_scores, *delta.logprobs], len(echoed))
