"""The checks for `--tensor-parallel-size`: each collective alone, and the sharded model against the whole one."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.correctness import SLACK, float32_runner
from pagemill.engine.check.findings import Finding, at_most, no_room
from pagemill.engine.check.loaded import LoadedModel, ManualScheduler
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.group import Group
from pagemill.engine.distributed.workers import Workers
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import DEFAULT_TOP_LOGPROBS, Logprob, Request
from pagemill.engine.runner.graphs import Capture, capture_on
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import warmup
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels.reference import ReferenceKernels

# These compute each collective's expected result from all ranks' inputs.
WANTED: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "all_reduce": lambda inputs: torch.stack(inputs).sum(0),
    "all_gather": lambda inputs: torch.cat(inputs, 1),
    "broadcast": lambda inputs: inputs[0],
}


def collectives(check: CheckContext) -> Iterator[Finding]:
    """Each collective, in a graph and eagerly"""
    width, sizes = read_config(check.options.folder).hidden_size, check.sizes
    with closing(Workers(check.options.tensor_parallel_size, check.device.type)) as workers:
        for tokens in sizes.gemm_tokens:
            yield from workers.run(collective_findings, (tokens, width), sizes.repeats)


def collective_findings(group: Group, shape: tuple[int, int], repeats: int) -> list[Finding]:
    """Tests and times each collective. Every rank runs this."""
    return [_judged(group, name, shape, repeats, capture_on(group.device)) for name in WANTED]


def _judged(group: Group, name: str, shape: tuple[int, int], repeats: int, capture: Capture) -> Finding:
    given, errors = torch.zeros(shape, dtype=torch.bfloat16, device=group.device), []

    def eager() -> Tensor:
        return getattr(group, name)(given.clone())

    def repeated() -> Tensor:
        return [eager() for _ in range(repeats)][-1]

    replay = capture(repeated)
    # Each run gets new values, so that a stale result is detected.
    for turn, work in enumerate((replay, eager, replay)):
        inputs = [_small_integers(shape, turn * group.shard.size + rank) for rank in range(group.shard.size)]
        given.copy_(inputs[group.shard.rank])
        errors.append(float((work().cpu() - WANTED[name](inputs)).abs().nan_to_num(torch.inf).max()))
    error = max(group.each(max(errors)))
    # This replay synchronises the ranks before the timed one.
    replay()
    stopwatch = Stopwatch(group.device)
    replay()
    stopwatch.stop()
    figures = {"error": error, "us": 1e6 * stopwatch.wait() / repeats}
    return Finding(f"{name}, {shape[0]} x {shape[1]}", "FAILED" if error else "ok", figures)


def _small_integers(shape: tuple[int, int], seed: int) -> Tensor:
    """Returns values whose sums are exact in bfloat16, in any order."""
    return torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(seed)).float()


def split_model(check: CheckContext) -> Iterator[Finding]:
    """The engine over all ranks, with its graphs and drafts, against the whole model in float32"""
    sizes, vocabulary = check.sizes, read_config(check.options.folder).vocab_size
    prompts = [[(length + 7919 * at) % vocabulary for at in range(length)] for length in sizes.prompts]
    engine = Engine(check.options)
    yield Finding("start", "FAILED" if engine.info.fallbacks else "ok", note=" ".join(engine.info.warnings))
    replies, logprobs = _answers(engine, prompts, sizes.reply + 1)
    engine.close()
    try:
        whole = LoadedModel(replace(check.options, tensor_parallel_size=1), check.device)
    except (StartupError, torch.OutOfMemoryError):
        yield no_room("the whole model on one card")
        return
    replies = [reply[:-1] for reply in replies]
    lengths = [len(prompt + reply) for prompt, reply in zip(prompts, replies)]
    tokens = torch.tensor([each.top_tokens for each in logprobs])
    found = torch.tensor([each.top_values for each in logprobs])

    def expected(runner: Runner) -> Tensor:
        return ManualScheduler(runner).logprobs(prompts, replies, sizes.chunk).gather(1, tokens)

    exact, rounded = expected(float32_runner(whole, lengths)), expected(whole.runner(ReferenceKernels()))
    # A row has only a few values here, so the mean error over all rows is compared with the reference's worst row.
    error, rounding = (found - exact).abs().mean(), (rounded - exact).abs().mean(1).max()
    yield at_most("logprobs against float32", float(error), SLACK * float(rounding))


def _answers(engine: Engine, prompts: list[list[int]], count: int) -> tuple[list[list[int]], list[Logprob]]:
    """Returns each prompt's reply, and the logprobs of all the replies' tokens in the same order."""
    replies: list[list[int]] = [[] for _ in prompts]
    logprobs: list[list[Logprob]] = [[] for _ in prompts]
    for index, prompt in enumerate(prompts):
        engine.add(Request(index, prompt, count, warmup.GREEDY, logprobs=DEFAULT_TOP_LOGPROBS))
    while engine.busy:
        for output in engine.step():
            if output.error:
                raise RuntimeError(output.error)
            replies[output.id] += output.tokens
            logprobs[output.id] += output.logprobs or []
    return replies, [each for own in logprobs for each in own]
