"""Checks that the answers are right."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine import memory, warmup
from pagemill.engine.check.bench import Bench
from pagemill.engine.check.cases import copied
from pagemill.engine.check.findings import Finding, at_most, no_room
from pagemill.engine.check.golden import Golden
from pagemill.engine.check.rig import Script
from pagemill.engine.check.selftest import judge, prepare
from pagemill.engine.check.trials import (
    TOLERANCE,
    Trial,
    embed_trial,
    linear_trials,
    model_trials,
    relative_error,
    uses_of,
)
from pagemill.engine.models.layers import AttentionBlock
from pagemill.engine.runner import Runner
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels

SLACK = 2.0  # how many times the reference's own rounding error a whole pass may show
FIXED_ORDER = ("linear", "attention")  # the kernels that `deterministic` changes


def kernels(bench: Bench) -> Iterator[Finding]:
    """Each kernel against its reference"""
    rig, bf16, fp16 = bench.rig, torch.bfloat16, torch.float16
    own, uses = rig.kernels, uses_of(rig.model, rig.limits)

    def whole(kernels: TritonKernels, dtype: torch.dtype) -> list[Trial]:
        return list(model_trials(rig.model, rig.layout, rig.limits, kernels.row_counts, dtype))

    def quantised(bits: int, zeros: bool, dtype: torch.dtype) -> list[Trial]:
        """With zeros, in groups of 128 as AWQ and GPTQ have them."""
        groups = {use: 128 if zeros and use.columns % 128 == 0 else 32 for use in uses if use.columns % 32 == 0}
        rounded = {replace(use, bits=bits, group=group, zeros=zeros): uses[use] for use, group in groups.items()}
        return [embed_trial(next(iter(rounded)), dtype), *linear_trials(rounded, own.row_counts, dtype)]

    fixed = TritonKernels(bench.device, deterministic=True)
    fused = TritonKernels(bench.device, tuning=replace(own.tuning, matvec_tokens=2))
    for setup, chosen, dtype, trials in (
        ("bfloat16", own, bf16, whole(own, bf16)),
        ("float16", own, fp16, whole(own, fp16)),
        ("deterministic", fixed, bf16, [trial for trial in whole(fixed, bf16) if trial.kernel in FIXED_ORDER]),
        ("matrix-vector", fused, bf16, list(linear_trials(uses, (2,), bf16))),
        ("int8", own, bf16, quantised(8, False, bf16)),
        ("int4", own, bf16, quantised(4, False, bf16)),
        ("int4 with zeros, float16", own, fp16, quantised(4, True, fp16)),
    ):
        prepare(trials, chosen, bench.device)
        worst: dict[str, float] = {}
        for trial in trials:
            error, fault = judge(trial, chosen, bench.device, dtype)
            if fault:
                yield Finding(f"{setup}: {trial.kernel}", "FAILED", note=f"{trial.label}: {fault}".lstrip(": "))
            else:
                worst[trial.kernel] = max(worst.get(trial.kernel, 0), error or 0)
        yield from (at_most(f"{setup}: {name}", error, TOLERANCE[dtype]) for name, error in worst.items())


def model(bench: Bench) -> Iterator[Finding]:
    """The whole model against float32, graphs against eager, and far blocks against near ones"""
    rig, sizes = bench.rig, bench.sizes
    prompts = [rig.random_tokens(length, length) for length in sizes.prompts]
    replies = [rig.random_tokens(sizes.reply, -length) for length in sizes.prompts]
    lengths = [length + sizes.reply for length in sizes.prompts]
    if not rig.holds(lengths):
        yield no_room("the whole model")
        return

    def logprobs(runner: Runner, high: bool = False) -> Tensor:
        return Script(runner, high=high).logprobs(prompts, replies, sizes.chunk)

    # The reference widens the weights a slab at a time, so float32 needs no second copy of them.
    wide = replace(rig.layout, item_bytes=4)
    blocks = rig.blocks_for(lengths) + len(lengths) * max(wide.state_blocks - rig.layout.state_blocks, 0)
    pool, limits = memory.make_pool(wide, blocks, torch.float32, bench.device), rig.limits
    exact = logprobs(Runner(replace(rig.model, dtype=torch.float32), ReferenceKernels(), pool, limits, 1))
    del pool
    rounding = _distance(logprobs(rig.runner(ReferenceKernels())), exact)
    eager = logprobs(rig.eager)
    yield at_most("logprobs against float32", _distance(eager, exact), SLACK * rounding)
    if (len(rig.pool.data) - rig.blocks_for(lengths)) * rig.pool.data.shape[1] >= sizes.far_item:
        yield at_most("blocks past element 2**31 of the pool", _distance(logprobs(rig.eager, high=True), eager), 0)
    else:
        yield no_room("blocks past element 2**31 of the pool")
    # Padding makes cuBLAS and attention split their sums otherwise, so the bits may differ.
    yield at_most("graphs against eager", _distance(logprobs(rig.graphed), eager), SLACK * rounding)


def _distance(found: Tensor, wanted: Tensor) -> float:
    """The mean difference, in the worst row."""
    return float((found - wanted).abs().mean(1).max())


def drafts(bench: Bench) -> Iterator[Finding]:
    """The MTP head's drafts, in graphs and eager, against the reference's"""
    rig, rows = bench.rig, min(16, max(bench.sizes.sequences))
    while rows and not rig.holds([8] * rows):
        rows //= 2
    if not rig.model.mtp or not rows:
        yield Finding("drafts", "skipped", note="no MTP head, or no room")
        return

    def drafted(runner: Runner) -> Tensor:
        script = Script(runner)
        jobs = [script.seat(rig.random_tokens(8, seed)) for seed in range(rows)]
        warmup.run(runner, script.plan([], [(job, 7) for job in jobs]))
        for job in jobs:
            job.computed = 7
        launched = runner.forward(script.plan([(job, 1 + rig.limits.max_depth) for job in jobs]))
        runner.sample(launched, {})
        return launched.upload.batch.token[: rows * (1 + rig.limits.max_depth)].view(rows, -1)[:, 1:].cpu().clone()

    wanted = drafted(rig.runner(ReferenceKernels()))
    for name, runner in (("eager", rig.eager), ("graphs", rig.graphed)):
        # Rounding changes a near tie and every draft after it. A fault leaves none of a depth's drafts right.
        agreed = float((drafted(runner) == wanted).float().mean(0).min())
        yield Finding(name, "ok" if agreed > 0 else "FAILED", {"least_agreement": agreed})


def long_context(bench: Bench) -> Iterator[Finding]:
    """Attention for one very long sequence among short ones"""
    rig, sizes, subject = bench.rig, bench.sizes, f"{bench.sizes.long_context} tokens"
    starts = [5, sizes.long_context, sizes.context]
    if not rig.holds([start + 4 for start in starts]):
        yield no_room(subject)
        return
    layer = next(block.attention for block in rig.model.blocks if isinstance(block, AttentionBlock))
    runner, script, layout = rig.eager, Script(rig.eager, fill=0), rig.layout
    jobs = [script.seat([0] * (start + 4), computed=start) for start in starts]
    last = max(jobs[-1].blocks)
    for kind, rows in (("generation", ([(job, 1) for job in jobs], [])), ("prompt", ([], [(job, 4) for job in jobs]))):
        batch = runner.forward(script.plan(*rows)).upload.batch
        rig.pool.kv[1 : last + 1, layer.layer].normal_()
        columns = ((1 + layer.gated) * layer.heads + 2 * layout.kv_heads) * layout.head_dim
        qkv = torch.randn((batch.tokens, columns), dtype=rig.dtype, device=bench.device)
        queries = 2 * qkv[:, : layer.heads * layout.head_dim].unflatten(1, (layer.heads, -1)).contiguous()
        arguments = (queries, qkv, layer, batch, runner.tables.seats, rig.pool)
        found, wanted = (copied(each.attention(*arguments), "cpu") for each in (rig.kernels, ReferenceKernels()))
        # Token by token: a long sequence's mean of values is small beside a short one's.
        yield at_most(f"{subject}, {kind} rows", max(map(relative_error, found, wanted)), TOLERANCE[rig.dtype])


def golden(bench: Bench) -> Iterator[Finding]:
    """Logprobs against stored ones"""
    assert bench.golden is not None
    rig, stored = bench.rig, Golden.read(bench.golden)
    if not all(rig.holds([len(prompt + reply)]) for prompt, reply in zip(stored.prompts, stored.replies)):
        yield no_room("stored logprobs")
        return
    chunk = min(rig.limits.max_step_tokens, 2048)
    rows = [Script(rig.eager).logprobs([p], [r], chunk) for p, r in zip(stored.prompts, stored.replies)]
    errors = (torch.stack(rows).gather(2, stored.tokens) - stored.logprobs).abs()
    yield at_most("mean difference", float(errors.mean()), stored.mean_limit)
    yield at_most("99th percentile", float(errors.quantile(0.99)), stored.p99_limit)
