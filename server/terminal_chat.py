"""`pagemill chat`: a streaming chat in the terminal with a running server. Its flags are those of `vllm chat`."""

import argparse
import base64
import contextlib
import json
import mimetypes
import os
import re
import sys
import time
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rich.console import Console

from pagemill.engine.errors import StartupError

HELP = (
    "/image FILE attaches an image to your next message. /clear starts again. Ctrl-C stops a reply, and Ctrl-D exits."
)
# A reply's control characters could drive the terminal, so only tabs and newlines are printed.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MOST_IMAGE_BYTES = 2**26


class ChatError(StartupError):
    """A turn has failed. The conversation is as it was before that turn."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("pagemill chat", description="Chat with a running server.", epilog=HELP)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="the base URL (default: %(default)s)")
    parser.add_argument("--model-name", "--model", help="default: the first model that the server lists")
    parser.add_argument("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: OPENAI_API_KEY")
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--quick", "-q", metavar="MESSAGE", help="send one message, print the reply and exit")
    flags = parser.parse_args(argv)
    if not flags.url.startswith(("http://", "https://")):
        parser.error("--url should start with http:// or https://")

    chat = Chat(flags.url, flags.api_key, flags.model_name, flags.system_prompt)
    if flags.quick is not None:
        chat.send(flags.quick)
        return 0
    import readline  # noqa: F401  # This gives `input` line editing and a history.

    chat.note(f"Chatting with {chat.model}. {HELP}")
    while True:
        try:
            chat.take(input("> ").strip())
        except ChatError as error:
            chat.note(str(error), style="red")
        except EOFError:
            print()
            return 0


class Chat:
    def __init__(self, url: str, api_key: str | None, model: str | None, system_prompt: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []
        self._replies, self._notes = Console(), Console(stderr=True)
        with self._response("/models") as response:
            self.model = model or json.load(response)["data"][0]["id"]

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/image":
            self._images.append(_image_part(argument))
            self.note("The image goes with your next message.")
        elif line == "/clear":
            self._turns, self._images = [], []
        elif line:
            self.send(line)

    def send(self, text: str) -> None:
        # The images are used up even if the turn fails, or one that the server refuses would fail every later turn.
        images, self._images = self._images, []
        question = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        try:
            summary = self._stream([*self._system, *self._turns, question], reply)
        except KeyboardInterrupt:
            summary = "Stopped."
        finally:
            print(flush=True)
        self._turns += [question, reply]
        self.note(summary)

    def note(self, text: str, style: str = "dim") -> None:
        self._notes.out(CONTROL.sub("", text), style=style, highlight=False)

    def _stream(self, messages: list[dict[str, Any]], reply: dict[str, str]) -> str:
        """Prints the reply and adds it to `reply` as it arrives. Returns a line about its speed."""
        began, arrivals, tokens, finish = time.perf_counter(), [], 0, None
        for chunk in self._chunks(messages):
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                arrivals.append(time.perf_counter())
                finish, delta = choice.get("finish_reason"), choice.get("delta") or {}
                if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                    reply["reasoning_content"] += reasoning
                    self._print(reasoning, style="dim")
                if content := delta.get("content"):
                    if reply["reasoning_content"] and not reply["content"]:
                        self._print("\n\n")
                    reply["content"] += content
                    self._print(content)
        if not finish:
            raise ChatError("The server ended the reply early.")
        summary = f"{tokens:,} tokens, the first after {arrivals[0] - began:.2f} s"
        if tokens > 1 and arrivals[-1] > arrivals[0]:
            summary += f", then {(tokens - 1) / (arrivals[-1] - arrivals[0]):,.1f} tokens/s"
        if finish == "length":
            summary += ". The reply was cut at the server's limit on length"
        return f"{summary}."

    def _chunks(self, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        with self._response("/chat/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise ChatError(f"The server failed: {chunk['error']['message']}")
                    yield chunk

    def _print(self, text: str, style: str | None = None) -> None:
        self._replies.out(CONTROL.sub("", text), style=style, highlight=False, end="")
        sys.stdout.flush()

    @contextlib.contextmanager
    def _response(self, route: str, body: bytes | None = None) -> Iterator[Any]:
        try:
            with urlopen(Request(self._url + route, body, self._headers)) as response:
                yield response
        except HTTPError as error:
            hint = " Pass the server's key in --api-key." if error.code == 401 else ""
            raise ChatError(f"The server answered {error.code}: {_message_of(error)}{hint}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise ChatError(f"No answer from {self._url} ({cause}). Run `pagemill serve`, or check --url.") from None
        except (ValueError, LookupError, TypeError) as error:
            raise ChatError(f"{self._url} does not answer as OpenAI's API does ({error!r}). Check --url.") from None


def _message_of(error: HTTPError) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.load(error)["error"]["message"])
    return str(error.reason)


def _image_part(argument: str) -> dict[str, Any]:
    # When a file is dropped on a terminal, its path is quoted, or on macOS its spaces are escaped.
    name = argument.strip().strip("'\"").replace("\\ ", " ")
    if not name:
        raise ChatError("Name a file, as in /image photo.jpg")
    path = Path(os.path.expanduser(name))
    try:
        with path.open("rb") as file:
            data = file.read(MOST_IMAGE_BYTES + 1)
    except OSError as error:
        raise ChatError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MOST_IMAGE_BYTES:
        raise ChatError(f"{path} is larger than {MOST_IMAGE_BYTES // 2**20} MiB.")
    # The server finds an image's format from its bytes.
    media_type = mimetypes.guess_type(path)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"}}
