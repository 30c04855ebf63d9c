"""Sends streaming requests to an OpenAI-compatible server, and records when each token arrives."""

import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import aiohttp

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.responses import as_chunk

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Call:
    """One request to send. Text or token ids go to /v1/completions, and messages to /v1/chat/completions."""

    prompt: str | list[int] | Messages
    max_tokens: int
    # These fields override those of the request body. A value of `None` removes the field.
    extra: dict[str, Any] = field(default_factory=dict)
    # If true, the prompt is sent as the `input` of /v1/responses instead.
    responses: bool = False

    @property
    def is_chat(self) -> bool:
        return self.responses or (bool(self.prompt) and isinstance(self.prompt[0], dict))

    @property
    def path(self) -> str:
        if self.responses:
            return "/v1/responses"
        return "/v1/chat/completions" if self.is_chat else "/v1/completions"


@dataclass
class Record:
    """What happened to one request. Times are seconds on its client's clock."""

    # Latencies count from this scheduled arrival time, even if the request was sent late.
    due: float
    sent: float
    ended: float = 0.0
    # Each entry is a chunk's arrival time and its number of tokens.
    chunks: list[tuple[float, int]] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # True if the server reported usage. Otherwise each chunk is counted as one token.
    counted: bool = False
    # This is the answer's text, without the reasoning.
    text: str = ""
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return sum(count for _, count in self.chunks)

    @property
    def token_times(self) -> list[float]:
        return [at for at, count in self.chunks for _ in range(count)]

    @property
    def ttft(self) -> float:
        return self.chunks[0][0] - self.due

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies, measured between chunks. Tokens in the same chunk add no entry."""
        return [later[0] - earlier[0] for earlier, later in pairwise(self.chunks)]

    @property
    def tpot(self) -> float | None:
        """The mean time per output token after the first chunk, or None if there was only one chunk."""
        later = sum(count for _, count in self.chunks[1:])
        return (self.chunks[-1][0] - self.chunks[0][0]) / later if later else None

    @property
    def e2e(self) -> float:
        return self.ended - self.due


class Client:
    """An async context manager. Requests are greedy and run to `max_tokens`, unless their `extra` says otherwise."""

    def __init__(self, url: str, *, model: str | None = None, api_key: str | None = None, timeout: float = 3600):
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Connections are not pooled: a limit would queue requests here, and an idle one may close as it is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            headers=self._headers,
        )
        try:
            self.model = self.model or await self._served_model()
        except BaseException:
            await self._session.close()
            raise
        self._zero = time.perf_counter()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def now(self) -> float:
        return time.perf_counter() - self._zero

    async def send(
        self, call: Call, due: float | None = None, on_chunk: Callable[[Record], object] | None = None
    ) -> Record:
        """Records a failure instead of raising it.

        `on_chunk` gets the growing record, so a caller keeps it even if the task is cancelled.
        """
        now = self.now()
        record = Record(due=now if due is None else due, sent=now)
        url = self.url + call.path
        try:
            async with self._session.post(url, json=self._body(call), allow_redirects=False) as response:
                await _check(response)
                await self._read(call, response, record, on_chunk)
        except TimeoutError:
            record.error = f"no end after {self._timeout:g} s"
        except (BenchError, aiohttp.ClientError) as error:
            record.error = str(error) or type(error).__name__
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            record.error = f"a malformed event: {error}"
        record.ended = self.now()
        return record

    def _body(self, call: Call) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "temperature": 0, "ignore_eos": True, "stream": True}
        if call.responses:
            body |= {"input": call.prompt, "max_output_tokens": call.max_tokens}
        else:
            body |= {"messages" if call.is_chat else "prompt": call.prompt, "max_tokens": call.max_tokens}
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return {name: value for name, value in (body | call.extra).items() if value is not None}

    async def _read(
        self, call: Call, response: aiohttp.ClientResponse, record: Record, on_chunk: Callable[[Record], object] | None
    ) -> None:
        finished = running = False
        reported = counted = 0
        async for data in _events(response):
            if data == b"[DONE]":
                finished = True
                continue
            at, event = self.now(), json.loads(data)
            if call.responses:
                event = as_chunk(event)
            if event.get("error"):
                raise BenchError(_message(event))
            choice = (event.get("choices") or [{}])[0]
            delta = choice.get("delta") or {}
            record.text += choice.get("text") or delta.get("content") or ""
            finished |= bool(choice.get("finish_reason"))
            shown = bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")
            usage = event.get("usage") or {}
            if "completion_tokens" in usage:
                record.counted, reported = True, int(usage["completion_tokens"])
                record.prompt_tokens = int(usage.get("prompt_tokens") or 0)
                record.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
            # Usage on every chunk gives exact counts. A total that only comes at the end is distributed below.
            running |= record.counted and not record.chunks
            count = reported - counted if running and usage else int(shown)
            if count > 0:
                counted += count
                record.chunks.append((at, count))
                if on_chunk:
                    on_chunk(record)
        if not finished:
            raise BenchError("the stream ended early")
        if not record.chunks:
            raise BenchError("the reply had no tokens")
        if reported > counted:
            record.chunks = _distribute(reported, [at for at, _ in record.chunks])

    async def _served_model(self) -> str:
        try:
            async with self._session.get(f"{self.url}/v1/models", allow_redirects=False) as response:
                await _check(response)
                return (await response.json(content_type=None))["data"][0]["id"]
        except aiohttp.ClientConnectorError as error:
            raise BenchError(f"Cannot reach {self.url} ({error.strerror}). Is the server running there?") from error
        except (BenchError, aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise BenchError(f"Cannot list the models at {self.url}/v1/models: {error}") from error


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    rest = b""
    async for piece in response.content.iter_any():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = _message(json.loads(text))
        except (ValueError, LookupError, TypeError):
            text = " ".join(text.split())[:200]
        raise BenchError(f"HTTP {response.status}: {text}")


def _message(body: dict[str, Any]) -> str:
    error = body["error"]
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]


def _distribute(tokens: int, times: list[float]) -> list[tuple[float, int]]:
    """Distributes a reply's tokens evenly over its chunks."""
    count = len(times)
    return [(at, tokens * (index + 1) // count - tokens * index // count) for index, at in enumerate(times)]
