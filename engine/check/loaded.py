"""The real model and runner, loaded for checking, and a way to drive them with chosen tokens in chosen blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.ipc.messages import Request
from pagemill.engine.models.layers import Linear
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import capture_on
from pagemill.engine.runner.runner import Runner
from pagemill.engine.sequence import EngineSequence, make_sequences
from pagemill.engine.start import memory, sizing, startup, warmup
from pagemill.kernels.batch import Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix
from pagemill.scheduler.plan import Plan, Row

MOST_POOL_BYTES = 24 * sizing.GIB
SPARE_BYTES = 5 * sizing.GIB  # for activations, graphs, quantised copies and the reference's gathered keys


class LoadedModel:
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
class ManualScheduler:
    """Plans steps in place of the scheduler. Blocks are handed out from the top of the pool if `high`."""

    runner: Runner
    fill: float = math.nan  # what a block holds when it is handed out
    high: bool = False

    def __post_init__(self) -> None:
        blocks = range(1, len(self.runner.pool.data))
        self._free, self._seats, self._next = iter(reversed(blocks) if self.high else blocks), 0, Plan()

    def seat(self, tokens: list[int], computed: int = 0, request: Request = warmup.PLAIN) -> EngineSequence:
        layout = self.runner.pool.layout
        (sequence,) = make_sequences(replace(request, prompt=tokens), len(tokens) + 1)
        sequence.seat, sequence.computed = self._seats, computed
        sequence.blocks = [next(self._free) for _ in range(_kv_blocks(len(tokens), layout.max_drafts))]
        sequence.state = [next(self._free) for _ in range(layout.state_blocks)]
        own = sequence.blocks + sequence.state
        self.runner.pool.data[min(own) : max(own) + 1] = self.fill
        self._seats += 1
        self._next.seated.append(sequence)
        self._next.kv_edits += [(sequence.seat, *entry) for entry in enumerate(sequence.blocks)]
        self._next.state_edits += [(sequence.seat, *entry) for entry in enumerate(sequence.state)]
        return sequence

    def plan(
        self, decode: Iterable[tuple[EngineSequence, int]], prompts: Iterable[tuple[EngineSequence, int]] = ()
    ) -> Plan:
        """Rows of those many tokens, each from where its sequence has come to."""
        plan, self._next = self._next, Plan()
        plan.decode, plan.prefill = (
            [Row(sequence, sequence.seat, sequence.computed, count, samples=True) for sequence, count in rows]
            for rows in (decode, prompts)
        )
        return plan

    def logprobs(self, prompts: list[list[int]], replies: list[list[int]], chunk: int) -> Tensor:
        """After each prompt and each token of its reply, [sum of 1 + len(reply), vocabulary] on the host.

        One prompt after another is computed in chunks, in the same steps as the replies to the earlier ones.
        """
        runner, ends = self.runner, {self.seat(prompt + reply): len(prompt) for prompt, reply in zip(prompts, replies)}
        found: dict[EngineSequence, list[Tensor]] = {sequence: [] for sequence in ends}
        while live := [sequence for sequence in ends if sequence.computed < len(sequence.tokens)]:
            decode = [(sequence, 1) for sequence in live if sequence.computed >= ends[sequence]]
            waiting = [
                (sequence, min(chunk, ends[sequence] - sequence.computed))
                for sequence in live
                if sequence.computed < ends[sequence]
            ][:1]
            launched = runner.forward(self.plan(decode, waiting))
            logits = runner.kernels.linear(launched.hidden[launched.upload.picks], runner.model.head)
            runner.sample(launched, {})
            for (sequence, count), row in zip(decode + waiting, logits.float().log_softmax(-1).cpu()):
                sequence.computed += count
                if sequence.computed >= ends[sequence]:
                    found[sequence].append(row)
        return torch.stack([row for rows in found.values() for row in rows])


def _kv_blocks(length: int, drafts: int) -> int:
    return math.ceil((length + drafts) / BLOCK_TOKENS)
