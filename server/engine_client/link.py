"""The server's engine client: admission control, each request's output stream, and recovery from engine crashes."""

import asyncio
import time
from dataclasses import dataclass

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import EngineInfo, Output, Request
from pagemill.engine.ipc.pixels import SentImages
from pagemill.engine.ipc.process import EngineProcess
from pagemill.engine.options import EngineOptions
from pagemill.server.engine_client.supervisor import Supervisor
from pagemill.server.errors import ApiError
from pagemill.server.metrics import Metrics, Timeline
from pagemill.server.settings import Settings

# This many tokens and logprobs may be buffered for one slow client, in addition to the socket buffers.
MAX_UNREAD = 2**16
# This limits the images of all open requests, which are kept in case they must be encoded again.
MAX_PIXEL_BYTES = 2**32
# At shutdown, the engine gets this long to finish writing to --prefix-cache-dir.
FLUSH_SECONDS = 10


class Rerun(Exception):
    """The engine died and a non-streaming request was resubmitted. Discard its outputs so far, and iterate again."""


@dataclass(slots=True)
class _Choices:
    """Tracks the `n` choices of one prompt: how many have yet to finish, and the longest output so far."""

    left: int
    longest: int = 0


@dataclass(slots=True)
class _Sequence:
    stream: "Stream"
    timeline: Timeline
    choices: _Choices
    # A prompt's tokens count against the queue limit through its first choice, until they have been prefilled.
    queued_tokens: int


class Stream:
    """The outputs of one HTTP request. Each iteration returns all that has arrived, until every sequence has ended."""

    def __init__(self, link: "EngineLink", requests: list[Request], streamed: bool) -> None:
        self.link, self.requests, self.streamed = link, requests, streamed
        self.admitted_at = time.monotonic()
        self.live: set[int] = set()
        self.read = self.retried = False
        self._answered = False
        self._unread: list[Output] = []
        self._unread_size = 0
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[Output]:
        while not self._unread or isinstance(self._error, Rerun):
            if error := self._error:
                self._error = None
                raise error
            if not self.live:
                raise StopAsyncIteration
            await self._wait()
        outputs, self._unread, self._unread_size, self.read = self._unread, [], 0, True
        return outputs

    async def verdict(self) -> list[Output]:
        """Waits until the request's grammar has compiled or failed.

        Returns the outputs so far without consuming them.
        """
        while self.live and not self._answered:
            await self._wait()
        if self._error:
            raise self._error
        return self._unread

    def finish(self, sequence_id: int) -> None:
        """Ends one sequence early, at a stop string. Later iterations return none of its outputs."""
        self._unread = [output for output in self._unread if output.id != sequence_id]
        self.link.abort(self.live & {sequence_id}, "stop")
        self._wake()

    def close(self) -> None:
        """Aborts the remaining sequences. Every stream must be read to its end or closed."""
        self._unread = []
        self.link.abort(self.live, "abort")
        self._wake()

    def put(self, output: Output) -> None:
        self._answered = True
        if output.tokens or output.finish or output.prompt_logprobs:
            self._unread.append(output)
        if self._reader:
            return self._wake()
        self._unread_size += len(output.tokens) + sum(len(each.top_tokens) for each in output.logprobs or ())
        if self._unread_size > MAX_UNREAD:
            self._unread = []
            self.fail(ApiError(408, "The client read the reply too slowly, so it was cut off.", code="slow_client"))

    def fail(self, error: ApiError) -> None:
        self._error = error
        self.link.abort(self.live, "error")
        self._wake()

    def rewind(self) -> None:
        self._unread, self._unread_size, self.retried = [], 0, True
        if self.read:
            self._error = Rerun()
            self._wake()

    async def _wait(self) -> None:
        self._reader = asyncio.get_running_loop().create_future()
        try:
            await self._reader
        finally:
            self._reader = None

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class EngineLink:
    """Runs on one event loop and never blocks, so a slow client cannot delay another request."""

    def __init__(self, options: EngineOptions, settings: Settings) -> None:
        self.metrics = Metrics()
        self.engine = Supervisor(options, settings.stall_timeout, self)
        self.draining = False
        self._settings = settings
        self._sequences: dict[int, _Sequence] = {}
        self._queued_tokens = 0
        self._next_id = 0
        self._sent_images = SentImages()

    async def start(self, process: EngineProcess | None = None) -> None:
        """Returns once the engine is ready, or raises StartupError. `process` may have been started ahead."""
        await self.engine.start(process)

    async def stop(self) -> None:
        self.cut_off()
        if self.engine.ready and self.info.disk_cache_bytes:
            await self._let_engine_write()
        await self.engine.stop()

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def new_ids(self, count: int) -> int:
        """Reserves `count` consecutive sequence ids, and returns the first."""
        self._next_id += count
        return self._next_id - count

    def check_health(self) -> None:
        if self.draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if not self.engine.ready:
            raise ApiError(503, "The engine is starting. Try again shortly.", code="engine_starting")

    def submit(self, requests: list[Request], streamed: bool = True) -> Stream:
        """Admits all the prompts of an HTTP request, or none.

        The stream can raise Rerun only if `streamed` is false.
        """
        self.check_health()
        self._check_room(requests)
        stream = Stream(self, requests, streamed)
        try:
            self._run(stream)
        except (OverflowError, UnicodeEncodeError) as error:
            raise ApiError(400, f"A value in the request cannot be represented: {error}.") from None
        return stream

    def abort(self, ids: set[int], reason: str) -> None:
        if ids:
            self.engine.send(wire.Abort(list(ids)))
            now = time.monotonic()
            for sequence_id in list(ids):
                self._end(sequence_id, reason, now)

    def cut_off(self) -> None:
        for stream in self._streams():
            stream.fail(ApiError(503, "The server shut down before the reply was complete.", code="shutting_down"))

    def on_step(self, step: wire.StepReport) -> None:
        metrics, now = self.metrics, time.monotonic()
        metrics.stepped(step.stats)
        for output in step.outputs:
            if not (sequence := self._sequences.get(output.id)):
                # The sequence was aborted while the step ran.
                continue
            stream = sequence.stream
            if output.tokens or output.finish == "length":
                metrics.advanced(sequence.timeline, output, now)
                if sequence.queued_tokens:
                    metrics.prompt_tokens += sequence.queued_tokens
                    self._queued_tokens -= sequence.queued_tokens
                    sequence.queued_tokens = 0
            if output.finish:
                self._end(output.id, output.finish, now)
            stream.put(output)

    def on_lost(self) -> None:
        """Resubmits each request whose client has received nothing yet, and fails the others.

        A request is retried only once, because it may be the cause of the crash.
        """
        self.metrics.engine_lost()
        self._sent_images = SentImages()
        for stream in self._streams():
            if stream.retried or (stream.streamed and stream.read):
                stream.fail(ApiError(503, "The engine was lost. Send the request again.", code="engine_lost"))
            else:
                stream.rewind()
                for sequence_id in stream.live:
                    self._queued_tokens -= self._sequences[sequence_id].queued_tokens
                self._run(stream)

    async def _let_engine_write(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            if not self.metrics.stats.pending_transfers:
                return

    def _run(self, stream: Stream) -> None:
        self.engine.send(wire.Add.of(list(map(self._sent_images.without_sent_pixels, stream.requests))))
        self._sent_images.note(stream.requests)
        for request in stream.requests:
            self._queued_tokens += len(request.prompt)
            choices = _Choices(request.n)
            for choice in range(request.n):
                timeline = Timeline(stream.admitted_at, len(request.prompt))
                queued = len(request.prompt) if choice == 0 else 0
                self._sequences[request.id + choice] = _Sequence(stream, timeline, choices, queued)
                stream.live.add(request.id + choice)

    def _end(self, sequence_id: int, reason: str, now: float) -> None:
        sequence = self._sequences.pop(sequence_id)
        sequence.stream.live.remove(sequence_id)
        self._queued_tokens -= sequence.queued_tokens
        self.metrics.finished[reason] += 1
        if reason in ("stop", "length") and sequence.timeline.first_token_at:
            self.metrics.completed(sequence.timeline, now)
            choices = sequence.choices
            choices.left -= 1
            choices.longest = max(choices.longest, sequence.timeline.output_tokens)
            if not choices.left:
                self.metrics.longest_choice.observe(choices.longest)

    def _streams(self) -> list[Stream]:
        return list(dict.fromkeys(sequence.stream for sequence in self._sequences.values()))

    def _pixel_bytes(self, new: list[Request]) -> int:
        if not any(request.images for request in new):
            return 0
        requests = [*new, *(request for stream in self._streams() for request in stream.requests)]
        return sum({id(image.pixels): len(image.pixels) for each in requests for image in each.images}.values())

    def _check_room(self, requests: list[Request]) -> None:
        if not self._sequences:
            # An idle server admits anything, since a request that it refused could never be served.
            return
        # If sequences are waiting while slots are free, the pool is full, and no more can run than are running now.
        stats = self.metrics.stats
        slots = stats.running if stats.waiting and stats.running else self.info.max_num_seqs
        waiting = len(self._sequences) + sum(request.n for request in requests) - slots
        tokens = self._queued_tokens + sum(len(request.prompt) for request in requests)
        for count, limit, unit in (
            (waiting, self._settings.max_queued_requests, "requests"),
            (tokens, self._settings.max_queued_tokens, "tokens"),
            (self._pixel_bytes(requests), MAX_PIXEL_BYTES, "bytes of images"),
        ):
            if count > limit:
                self.metrics.refused += 1
                message = f"The server is busy: its queue holds at most {limit:,} {unit}. Try again shortly."
                raise ApiError(429, message, code="queue_full")
