"""What the checks share: the model, the sizes of the work, and the device's measured limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from pagemill.engine import memory
from pagemill.engine.check.findings import Finding
from pagemill.engine.check.loaded import LoadedModel
from pagemill.engine.engine import Engine
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import capture_briefly
from pagemill.engine.transfer import Stopwatch
from pagemill.engine.tuning.autotuner import Autotuner


@dataclass(frozen=True)
class Sizes:
    prompts: tuple[int, ...] = (1, 200, 64, 129, 5)  # that are compared, each with a reply
    reply: int = 9  # longer than a log
    chunk: int = 96
    sequences: tuple[int, ...] = (1, 8, 32, 128, 256)
    drafting_sequences: tuple[int, ...] = (1, 32, 128)
    context: int = 320
    long_prompt: int = 32_000
    long_context: int = 200_000
    high_offset: int = 2**31
    prefill: int = 2048
    gemm_tokens: tuple[int, ...] = (1, 32, 256, 2048)
    stream: tuple[int, int] = (128, 384)  # These are the tokens in and out.
    offline: tuple[int, int, int] = (512, 256, 128)  # These are the requests, and each one's tokens in and out.
    matrix: int = 4096
    repeats: int = 14  # whole rounds of a log


# On a CPU every kernel runs in the interpreter, which tries out the checks themselves and measures nothing of use.
INTERPRETED = Sizes(
    prompts=(2, 7), reply=1, chunk=5, sequences=(2,), drafting_sequences=(1,), context=3, long_prompt=9,
    long_context=300, high_offset=2**16, prefill=4, gemm_tokens=(1,), stream=(2, 2), offline=(2, 4, 2), matrix=64,
    repeats=1,
)  # fmt: skip


@dataclass(frozen=True)
class CheckContext:
    options: EngineOptions
    golden: str | None = None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.options.device == "cpu" else torch.device("cuda", 0)

    @property
    def sizes(self) -> Sizes:
        return INTERPRETED if self.options.device == "cpu" else Sizes()

    @cached_property
    def loaded(self) -> LoadedModel:
        """With the kernels that a start would choose."""
        loaded = LoadedModel(self.options, self.device)
        if self.device.type == "cuda":
            loaded.kernels.tuning = Autotuner(
                loaded.model, loaded.layout, loaded.limits, loaded.kernels.tuning
            ).at_start()
        return loaded

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.options)

    @cached_property
    def bytes_per_second(self) -> float:
        return memory.copy_bandwidth(self.device)

    @cached_property
    def flops_per_second(self) -> float:
        square = torch.randn((self.sizes.matrix,) * 2, dtype=self.loaded.dtype, device=self.device)
        return 2 * self.sizes.matrix**3 / self.seconds(lambda: square @ square)

    def seconds(self, work: Callable[[], object]) -> float:
        """For one of several calls in a row, host and device overlapping as they do in the server."""
        if self.device.type == "cuda":
            work()
        stopwatch = Stopwatch(self.device)
        for _ in range(self.sizes.repeats):
            work()
        stopwatch.stop()
        return stopwatch.wait() / self.sizes.repeats

    def device_seconds(self, work: Callable[[], torch.Tensor]) -> float:
        """In a graph, so that the host's time for a launch is left out."""
        return self.seconds(capture_briefly(self.device, work))

    def timed(self, subject: str, seconds: float, moved: float, flops: float = 0, **more: float) -> Finding:
        floor = max(moved / self.bytes_per_second, flops / self.flops_per_second)
        return Finding(
            subject, "timed", {"us": 1e6 * seconds, "floor_us": 1e6 * floor, "share": floor / seconds} | more
        )


Check = Callable[[CheckContext], Iterator[Finding]]
