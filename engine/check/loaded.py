"""Loads the real model and runner for checks, and drives them without the scheduler."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.distributed.layers import ShardedGroup
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.model import Model, load_model
from pagemill.engine.models.shard import Shard
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import capture_on
from pagemill.engine.runner.inputs import NewSequence, StepInput
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import startup, warmup
from pagemill.kernels.batch import Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity, Layout
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import Tuning

MOST_POOL_BYTES = 24 * sizing.GIB
# This much memory is left for activations, graphs, quantised copies and the reference's gathered keys.
SPARE_BYTES = 5 * sizing.GIB


class LoadedModel:
    """A model with its pool and runners. On the meta device it has a large card's shapes, and holds no memory.

    With tensor parallelism it holds only rank 0's shard, which gives the right launches but not the right answers.
    """

    def __init__(self, options: EngineOptions, device: torch.device, tuning: Tuning | None = None) -> None:
        self.options, self.device = options, device
        whole, shard = read_config(options.folder, options.hf_overrides), Shard(0, options.tensor_parallel_size)
        whole = replace(whole, vision=read_vision(options, lambda notice: None))
        self.config = shard.config(whole)
        self.dtype = startup.choose_dtype(options, device)
        self.kernels = TritonKernels(device, options.deterministic, tuning)
        self.model = load_model(options, whole, self.kernels, self.dtype, device, shard=shard)
        if shard.size > 1:
            self.model = self.model.with_group(ShardedGroup(shard))
        drafts = self.model.drafts
        room = options.kv_cache_memory_bytes or MOST_POOL_BYTES
        if device.type == "cuda":
            free = memory.free_bytes(device)
            room = min(room, max(free - SPARE_BYTES, free // 3))
        self.layout = sizing.choose_layout(self.config, options, self.dtype.itemsize, drafts, sizing.LARGE_GPU, room)
        self.limits = sizing.scheduler_config(self.config, options, self.layout, drafts, sizing.LARGE_GPU, room)

    @property
    def setup(self) -> tuple[Model, Layout, Capacity]:
        """The leading arguments that both the autotuner and the self-test take."""
        return self.model, self.layout, self.limits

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

    def runner(self, kernels: Kernels) -> Runner:
        return self.model.runner(kernels, self.pool, self.limits, self.config.vocab_size)

    def blocks_for(self, lengths: Iterable[int]) -> int:
        """Returns the pool size for sequences of these lengths, including the reserved block 0."""
        return 1 + sum(self.layout.state_blocks + _kv_blocks(length, self.layout.max_drafts) for length in lengths)

    def holds(self, lengths: list[int]) -> bool:
        limits = self.limits
        fits = self.blocks_for(lengths) <= limits.blocks and len(lengths) <= limits.slots
        return fits and max(lengths) + limits.max_drafts < limits.max_length

    def random_tokens(self, count: int, seed: int = 0) -> list[int]:
        return torch.randint(self.config.vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass(eq=False)
class ManualSequence:
    slot: int
    tokens: list[int]
    computed: int


@dataclass
class ManualScheduler:
    """Builds steps in place of the scheduler. If `high` is set, blocks are allocated from the top of the pool."""

    runner: Runner
    # Newly allocated blocks are filled with this value.
    fill: float = math.nan
    high: bool = False

    def __post_init__(self) -> None:
        blocks = range(1, len(self.runner.pool.data))
        self._free, self._slots, self._next = iter(reversed(blocks) if self.high else blocks), count(), StepInput()

    def slot(self, tokens: list[int], computed: int = 0, sampling: Sampling = warmup.GREEDY) -> ManualSequence:
        layout, slot = self.runner.pool.layout, next(self._slots)
        kv = [next(self._free) for _ in range(_kv_blocks(len(tokens), layout.max_drafts))]
        state = [next(self._free) for _ in range(layout.state_blocks)]
        self.runner.pool.data[min(kv + state) : max(kv + state) + 1] = self.fill
        self._next.admitted.append(NewSequence(slot, 0, sampling, None if sampling == warmup.GREEDY else (tokens, [])))
        self._next.kv_edits += [(slot, *entry) for entry in enumerate(kv)]
        self._next.state_edits += [(slot, *entry) for entry in enumerate(state)]
        return ManualSequence(slot, tokens, computed)

    def step(
        self, decode: Iterable[tuple[ManualSequence, int]], prefill: Iterable[tuple[ManualSequence, int]] = ()
    ) -> StepInput:
        """Builds a step from (sequence, number of tokens) pairs. Each row starts at its sequence's `computed`."""
        step, self._next = self._next, StepInput()
        for rows, is_prefill in ((decode, False), (prefill, True)):
            for each, size in rows:
                tokens = (each.tokens[each.computed : each.computed + size] + [0] * size)[:size]
                step.add_row(each.slot, each.computed, tokens, is_prefill)
        return step

    def logprobs(self, prompts: list[list[int]], replies: list[list[int]], chunk: int) -> Tensor:
        """Returns the logprobs after each prompt and each reply token: [sum of 1 + len(reply), vocabulary].

        The prompts are prefilled one after another in chunks, in the same steps that decode the earlier ones' replies.
        """
        runner, ends = self.runner, {self.slot(prompt + reply): len(prompt) for prompt, reply in zip(prompts, replies)}
        found: dict[ManualSequence, list[Tensor]] = {each: [] for each in ends}
        while live := [each for each in ends if each.computed < len(each.tokens)]:
            decode = [(each, 1) for each in live if each.computed >= ends[each]]
            prefill = [(each, min(chunk, ends[each] - each.computed)) for each in live if each.computed < ends[each]]
            launched = runner.forward(self.step(decode, prefill[:1]))
            assert launched.hidden is not None
            logits = runner.kernels.linear(launched.hidden[launched.upload.logits_indices], runner.model.head)
            logits = runner.model.tp_group.all_gather(logits)
            runner.sample(launched, {})
            for (each, size), row in zip(decode + prefill, logits.float().log_softmax(-1).cpu()):
                each.computed += size
                if each.computed >= ends[each]:
                    found[each].append(row)
        return torch.stack([row for rows in found.values() for row in rows])


def _kv_blocks(length: int, drafts: int) -> int:
    return math.ceil((length + drafts) / BLOCK_TOKENS)
