"""A runner on every rank, which the engine sees as one. Rank 0 sends the others each message before it acts on it.

Every rank samples, and then takes rank 0's tokens. So ranks cannot drift apart, whatever their cards and kernels, and
a grammar's masks never leave rank 0.
"""

import gc
import traceback
import weakref
from dataclasses import replace

import torch

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.models.share import Share
from pagemill.engine.options import EngineOptions
from pagemill.engine.ranks.adapters import Put, SplitBank
from pagemill.engine.ranks.group import Group, environment
from pagemill.engine.ranks.workers import OnLost, Workers
from pagemill.engine.runner.inputs import Masks, StepInput
from pagemill.engine.runner.runner import Launched, Runner
from pagemill.engine.runner.sampler import Samples
from pagemill.engine.start import startup
from pagemill.engine.start.preflight import choose_device
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels.cpu.cores import thread_count


def start_ranks(options: EngineOptions, on_lost: OnLost | None = None) -> startup.Started:
    """On as many ranks as `options` asks for."""
    if (size := options.tensor_parallel_size) == 1:
        return startup.start(options)
    config = read_config(options.folder, options.hf_overrides)
    Share(0, size).config(config)  # refuses a size that does not divide it, before any process is started
    workers = Workers(size, choose_device(options.device, options.kernels).type, options.deterministic, on_lost)
    try:
        with workers.watched():
            workers.send((_serve, (options,)))
            started = _start(workers.group, options)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they may hold graphs
        workers.close()
        raise
    runner = LeadingRunner(started.runner, workers)
    if bank := runner.model.bank:
        runner.model = replace(runner.model, bank=SplitBank(bank, config, workers))
    return started._replace(runner=runner)


def _start(group: Group, options: EngineOptions) -> startup.Started:
    if group.device.type == "cuda":
        return startup.start(options, group)
    torch.set_num_threads(threads := max(thread_count() // group.share.size, 1))
    with environment({"OMP_NUM_THREADS": str(threads)}):  # for the CPU kernels
        return startup.start(options, group)


def _serve(group: Group, options: EngineOptions) -> None:
    """A worker's loop."""
    runner, launched = _start(group, options).runner, list[Launched]()
    gc.freeze()
    while True:
        match group.links[0].recv():
            case StepInput() as step:
                launched = [runner.forward(step)]
            case dict() as masks:
                runner.sample(launched.pop(), masks)
            case Put(slot, factors) if runner.model.bank:
                runner.model.bank.put(slot, factors)


class LeadingRunner(Runner):
    """Takes the place of rank 0's runner. A late row is sampled here alone: its next step carries the token."""

    def __init__(self, own: Runner, workers: Workers) -> None:
        vars(self).update(vars(own))
        self._workers = workers
        workers.graphs += [self._forward_graphs, self._draft_graphs]
        self.close = weakref.finalize(self, workers.close)

    def forward(self, step: StepInput) -> Launched:
        with self._workers.watched():
            self._workers.send(step)
            launched = super().forward(step)
        return replace(launched, stopwatch=_Checked(launched.stopwatch, self._workers))

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        with self._workers.watched():
            self._workers.send({row: [None] * len(own) for row, own in masks.items()})  # their number voids drafts
            return super().sample(launched, masks)


class _Checked(Stopwatch):
    """A step whose collectives were aborted does end, but its tokens mean nothing."""

    def __init__(self, running: Stopwatch, workers: Workers) -> None:
        vars(self).update(vars(running))
        self._workers = workers

    def wait(self) -> float:
        seconds = super().wait()
        self._workers.check()
        return seconds
