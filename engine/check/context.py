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
    # These are the prompt lengths for the correctness checks. Each prompt is followed by a reply.
    prompts: tuple[int, ...] = (1, 200, 64, 129, 5)
    # A reply is long enough to fill DeltaNet's update buffer.
    reply: int = 9
    chunk: int = 96
    sequences: tuple[int, ...] = (1, 8, 32, 128, 256)
    drafting_sequences: tuple[int, ...] = (1, 32, 128)
    context: int = 320
    long_prompt: int = 32_000
    long_context: int = 200_000
    # Blocks past this element of the pool need 64-bit offsets.
    high_offset: int = 2**31
    prefill: int = 2048
    gemm_tokens: tuple[int, ...] = (1, 32, 256, 2048)
    stream: tuple[int, int] = (128, 384)  # These are the numbers of input and output tokens.
    # These are the number of requests, and each one's numbers of input and output tokens.
    offline: tuple[int, int, int] = (512, 256, 128)
    matrix: int = 4096
    # This is a whole number of cycles of DeltaNet's update buffer.
    repeats: int = 14


# On a CPU every kernel runs in the interpreter. That exercises the checks themselves, but the timings mean nothing.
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
        """The model, with the kernels that the server would choose at startup."""
        loaded = LoadedModel(self.options, self.device)
        if self.device.type == "cuda":
            loaded.kernels.tuning = Autotuner(*loaded.setup, loaded.kernels.tuning).at_start()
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
        """Returns the mean time of consecutive calls, in which the host runs ahead of the device as when serving."""
        if self.device.type == "cuda":
            work()
        stopwatch = Stopwatch(self.device)
        for _ in range(self.sizes.repeats):
            work()
        stopwatch.stop()
        return stopwatch.wait() / self.sizes.repeats

    def device_seconds(self, work: Callable[[], torch.Tensor]) -> float:
        """Times the work in a CUDA graph, which leaves out the host's launch overhead."""
        return self.seconds(capture_briefly(self.device, work))

    def timed(self, subject: str, seconds: float, moved: float, flops: float = 0, **more: float) -> Finding:
        """Compares a time with its roofline, given the bytes moved and the floating-point operations."""
        floor = max(moved / self.bytes_per_second, flops / self.flops_per_second)
        figures = {"us": 1e6 * seconds, "floor_us": 1e6 * floor, "share": floor / seconds}
        return Finding(subject, "timed", figures | more)


Check = Callable[[CheckContext], Iterator[Finding]]
