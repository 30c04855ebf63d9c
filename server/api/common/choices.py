"""The reply format that chat completions and completions share: a list of choices, with usage."""

import secrets
import time
from abc import abstractmethod
from typing import Any, Generic, TypeVar

import msgspec

from pagemill.server.api.common.logprobs import id_label
from pagemill.server.api.common.serving import Writer, encode
from pagemill.server.api.common.sizes import token_bytes
from pagemill.server.fields.sampling import Generation
from pagemill.server.reply import Delta, Reply

B = TypeVar("B", bound=Generation)


class ChoicesWriter(Writer, Generic[B]):
    def __init__(self, body: B, reply: Reply, prefix: str, kind: str) -> None:
        self._body, self.reply = body, reply
        self._echoes = body.return_token_ids or getattr(body, "echo", False)
        self._label = id_label if body.return_tokens_as_token_ids else reply.tokenizer.label
        self._options = body.stream_options
        self._envelope = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }
        # Every event starts with these bytes, so they are encoded only once.
        self._head = b'data: %b,"choices":[' % encode(self._envelope)[:-1]

    @abstractmethod
    def choice(self, delta: Delta) -> dict[str, Any]: ...

    def ending(self, delta: Delta) -> dict[str, Any]:
        """Returns a choice's `finish_reason`, and its `stop_reason` once it has finished."""
        if not delta.finish:
            return {"finish_reason": None}
        return {"finish_reason": delta.finish, "stop_reason": self.reply.stop_reason(delta)}

    def about_prompt(self) -> dict[str, Any]:
        """Returns the fields about the prompt that go in a whole reply, or in each choice's first event."""
        return {}

    def prompt_bytes(self, index: int) -> int:
        request = self.reply.submission.requests[index // self.reply.n]
        echoed = self._echoes or request.prompt_logprobs is not None
        return len(request.prompt) * token_bytes(request.prompt_logprobs) if echoed else 0

    def whole(self, choices: list[Delta]) -> Any:
        # Choices are encoded one at a time, because the encoder holds the GIL and JSON is smaller than objects.
        formatted = [msgspec.Raw(encode(self.choice(choice))) for choice in choices]
        return self._envelope | {"choices": formatted, "usage": self.reply.usage()} | self.about_prompt()

    def events(self, delta: Delta) -> bytes:
        extra = self.about_prompt() if delta.first else {}
        if self._options.continuous_usage_stats:
            extra["usage"] = self.reply.usage()
        tail = b"," + encode(extra)[1:] if extra else b"}"
        return b"%b%b]%b\n\n" % (self._head, encode(self.choice(delta)), tail)

    def closing(self) -> bytes:
        return b'%b],"usage":%b}\n\n' % (self._head, encode(self.reply.usage())) if self._options.include_usage else b""
