"""The real model and runner, loaded for checking, and a way to drive them with chosen tokens in chosen blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pagemill.engine import memory, sizing, startup, warmup
from pagemill.engine.config import read_config
from pagemill.engine.graphs import capture_on
from pagemill.engine.job import Job, make_jobs
from pagemill.engine.messages import Request
from pagemill.engine.models.layers import Linear
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner import Runner
from pagemill.kernels.batch import Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix
from pagemill.scheduler.plan import Plan, Row

MOST_POOL_BYTES = 24 * sizing.GIB
SPARE_BYTES = 5 * sizing.GIB  # for activations, graphs, quantised copies and the reference's gathered keys


class Rig:
    """On the meta device it has the shapes of a large card's engine, and holds no memory."""

    def __init__(self, options: EngineOptions, device: torch.device, tuning: Tuning | None = None) -> None:
        self.options, self.device, self.config = options, device, read_config(options.folder)
        self.dtype = startup.choose_dtype(options, device)
        self.kernels = TritonKernels(device, options.deterministic, tuning)
        self.model, drafts = startup.load_model(options, self.config, self.kernels, self.dtype, device)
        room = options.kv_cache_memory_bytes or MOST_POOL_BYTES
        if device.type == "cuda":
            free = memory.free_bytes(device)
            room = min(room, max(free - SPARE_BYTES, free // 3))
        self.layout = sizing.choose_layout(self.config, options, self.dtype.itemsize, drafts, sizing.LARGE_GPU, room)
        self.limits = sizing.scheduler_config(self.config, options, self.layout, drafts, sizing.LARGE_GPU, room)

    @cached_property
    def pool(self) -> Pool:
        return memory.make_pool(self.layout, self.limits.blocks, self.dtype, self.device)

    @cached_property
    def eager(self) -> Runner:
        return self.runner(self.kernels)

    @cached_property
    def graphed(self) -> Runner:
        runner = self.runner(self.kernels)
        runner.capture_graphs(capture_on(self.device))
        return runner

    @property
    def layer_matrices(self) -> list[Matrix]:
        linears = [part for block in self.model.blocks for part in vars(block).values() if isinstance(part, Linear)]
        return [matrix for linear in linears for matrix in linear.parts]

    def runner(self, kernels: Kernels) -> Runner:
        return Runner(self.model, kernels, self.pool, self.limits, self.config.vocab_size)

    def blocks_for(self, lengths: Iterable[int]) -> int:
        """With block 0."""
        return 1 + sum(self.layout.state_blocks + _kv_blocks(length, self.layout.max_drafts) for length in lengths)

    def holds(self, lengths: list[int]) -> bool:
        limits = self.limits
        fits = self.blocks_for(lengths) <= limits.blocks and len(lengths) <= limits.seats
        return fits and max(lengths) + limits.max_depth < limits.max_length

    def random_tokens(self, count: int, seed: int = 0) -> list[int]:
        return torch.randint(self.config.vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass
class Script:
    """Plans steps in place of the scheduler. Blocks are handed out from the top of the pool if `high`."""

    runner: Runner
    fill: float = math.nan  # what a block holds when it is handed out
    high: bool = False

    def __post_init__(self) -> None:
        blocks = range(1, len(self.runner.pool.data))
        self._free, self._seats, self._next = iter(reversed(blocks) if self.high else blocks), 0, Plan()

    def seat(self, tokens: list[int], computed: int = 0, request: Request = warmup.PLAIN) -> Job:
        layout = self.runner.pool.layout
        (job,) = make_jobs(replace(request, prompt=tokens), len(tokens) + 1)
        job.seat, job.computed = self._seats, computed
        job.blocks = [next(self._free) for _ in range(_kv_blocks(len(tokens), layout.max_drafts))]
        job.state = [next(self._free) for _ in range(layout.state_blocks)]
        own = job.blocks + job.state
        self.runner.pool.data[min(own) : max(own) + 1] = self.fill
        self._seats += 1
        self._next.seated.append(job)
        self._next.kv_edits += [(job.seat, *entry) for entry in enumerate(job.blocks)]
        self._next.state_edits += [(job.seat, *entry) for entry in enumerate(job.state)]
        return job

    def plan(self, generation: Iterable[tuple[Job, int]], prompts: Iterable[tuple[Job, int]] = ()) -> Plan:
        """Rows of those many tokens, each from where its job has come to."""
        plan, self._next = self._next, Plan()
        plan.generation, plan.prompts = (
            [Row(job, job.seat, job.computed, count, samples=True) for job, count in rows]
            for rows in (generation, prompts)
        )
        return plan

    def logprobs(self, prompts: list[list[int]], replies: list[list[int]], chunk: int) -> Tensor:
        """After each prompt and each token of its reply, [sum of 1 + len(reply), vocabulary] on the host.

        One prompt after another is computed in chunks, in the same steps as the replies to the earlier ones.
        """
        runner, ends = self.runner, {self.seat(prompt + reply): len(prompt) for prompt, reply in zip(prompts, replies)}
        found: dict[Job, list[Tensor]] = {job: [] for job in ends}
        while live := [job for job in ends if job.computed < len(job.tokens)]:
            generation = [(job, 1) for job in live if job.computed >= ends[job]]
            waiting = [(job, min(chunk, ends[job] - job.computed)) for job in live if job.computed < ends[job]][:1]
            launched = runner.forward(self.plan(generation, waiting))
            logits = runner.kernels.linear(launched.hidden[launched.upload.picks], runner.model.head)
            runner.sample(launched, {})
            for (job, count), row in zip(generation + waiting, logits.float().log_softmax(-1).cpu()):
                job.computed += count
                if job.computed >= ends[job]:
                    found[job].append(row)
        return torch.stack([row for rows in found.values() for row in rows])


def _kv_blocks(length: int, drafts: int) -> int:
    return math.ceil((length + drafts) / BLOCK_TOKENS)
