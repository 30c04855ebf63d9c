"""Times each kernel against its floor, as a start would choose it, and holds every contest for `--tune`.

A kernel is timed over several layers in turn, as a step runs it, so that its weights or state do not stay in L2.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from pagemill.engine import sizing, warmup
from pagemill.engine.check.bench import Bench
from pagemill.engine.check.choosing import Chooser
from pagemill.engine.check.compiling import compile_ahead, recorded
from pagemill.engine.check.contests import LAYERS, product_candidates
from pagemill.engine.check.findings import Finding
from pagemill.engine.check.products import Use
from pagemill.engine.check.rig import Rig, Script
from pagemill.engine.check.selftest import cause
from pagemill.engine.messages import Sampling
from pagemill.engine.models.layers import AttentionBlock, DeltaNetBlock, Linear, MlpBlock, Step
from pagemill.engine.weights import quantize
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import for_device

SAMPLING = {
    "greedy": Sampling(temperature=0),
    "top_k 20 and a penalty": Sampling(top_k=20, top_p=0.95, presence_penalty=1.5),
    "top_p alone": Sampling(top_p=0.9),
}


@dataclass(frozen=True)
class Timing:
    subject: str
    call: Callable[[TritonKernels, Any], object]  # for one of `layers`
    layers: list[Any]
    moved: float  # bytes, for one call
    flops: float = 0
    candidates: tuple[dict[str, Any], ...] = ()  # changes to the `Tuning`


def tune(bench: Bench) -> Iterator[Finding]:
    """Every candidate against the present choice; the winners are kept for later starts"""
    rig = Rig(bench.options, bench.device)
    for result in Chooser(rig.model, rig.layout, rig.limits, for_device(bench.device)).widely():
        note = _described(result.winner) if result.winner else "the present choice stays"
        yield Finding(result.contest.name.partition(":")[0], "timed", {"speedup": result.speedup}, note)


def _described(change: dict[str, Any]) -> str:
    values = {name: set(value.values()) or "plain" if name == "products" else value for name, value in change.items()}
    return " ".join(f"{name}={value}" for name, value in values.items())


def products(bench: Bench) -> Iterator[Finding]:
    """The MLP's two products with their norm and SwiGLU, in each weight format"""
    rig = bench.rig
    blocks = [block for block in rig.model.blocks if isinstance(block, MlpBlock)][:LAYERS]
    for bits in (0, 8, 4) if not blocks[0].down.parts[0].bits else (blocks[0].down.parts[0].bits,):
        layers = [replace(b, gate_up=_rounded(b.gate_up, bits), down=_rounded(b.down, bits)) for b in blocks]
        matrices = layers[0].gate_up.parts + layers[0].down.parts
        moved, weights = sum(m.nbytes for m in matrices), sum(m.rows * m.columns for m in matrices)
        for tokens in bench.sizes.product_tokens:
            uses = [Use(layers[0].gate_up.parts[0], "swiglu", tokens), Use(layers[0].down.parts[0], "add", tokens)]
            likeliest = {key: tiles[0] for key, tiles, _ in product_candidates(uses, rig.kernels.tuning)}
            candidates: list[dict[str, Any]] = [{"products": {}}, {"products": likeliest}]
            candidates += [{"products": {}, "deterministic": True}] * (not bits)
            x, total = torch.randn((2, tokens, rig.config.width), dtype=rig.dtype, device=bench.device)
            subject = f"{f'int{bits}' if bits else '16 bits'}, {tokens} tokens"
            yield from _timed(
                bench, Timing(subject, partial(_mlp, x, total), layers, moved, 2 * tokens * weights, (*candidates,))
            )


def _rounded(linear: Linear, bits: int) -> Linear:
    return Linear([quantize(part, bits) if bits and not part.bits else part for part in linear.parts])


def _mlp(x: Tensor, total: Tensor, kernels: TritonKernels, block: MlpBlock) -> None:
    """Not added to `x`: cuBLAS runs on garbage while launches are recorded, and a product of NaN is too quick."""
    inner = block.gate_up(kernels, x, block.norm, swiglu=True)
    block.down(kernels, inner, add_to=total)


def mixers(bench: Bench) -> Iterator[Finding]:
    """Attention and DeltaNet, for one layer"""
    rig, sizes = bench.rig, bench.sizes
    prefill = min(sizes.prefill, rig.limits.max_step_tokens)
    work = [([sizes.context] * count, 1) for count in sizes.sequences[::2]]
    for starts, count in [*work, ([sizes.long_context // 8], 1), ([0], prefill)]:
        if rig.holds([start + count for start in starts]):
            subject = f"{len(starts)} x {starts[0]}" if starts[0] else f"prompt of {count}"
            for timing in _mixer_timings(bench, _step(bench, starts, count), sum(starts)):
                yield from _timed(bench, replace(timing, subject=f"{timing.subject}, {subject}"))


def _mixer_timings(bench: Bench, step: Step, context: int) -> Iterator[Timing]:
    rig, layout, (_, batch, seats, pool) = bench.rig, bench.rig.layout, step
    stream = torch.randn((batch.tokens, rig.config.width), dtype=rig.dtype, device=bench.device)
    attentions = [block for block in rig.model.blocks if isinstance(block, AttentionBlock)]
    layers, qkv = [block.attention for block in attentions], attentions[0].qkv(rig.kernels, stream)
    queries = rig.kernels.attention_prologue(qkv, layers[0], batch, seats, pool)
    yield Timing(
        "attention_prologue", lambda k, layer: k.attention_prologue(qkv, layer, batch, seats, pool), layers, qkv.nbytes
    )
    yield Timing(
        "attention",
        lambda kernels, layer: kernels.attention(queries, qkv, layer, batch, seats, pool),
        layers,
        moved=(context + batch.tokens) * sizing.sequence_bytes(layout)[1] / layout.kv_layers + 3 * queries.nbytes,
        flops=0 if context else 2 * batch.tokens * queries.numel(),
        candidates=({"deterministic": True},),
    )
    if deltanets := [block for block in rig.model.blocks if isinstance(block, DeltaNetBlock)]:
        mixed = deltanets[0].project(rig.kernels, stream)
        yield Timing(  # no `end_step` follows, so the log never fills, and a generation row only reads its state
            "deltanet",
            lambda kernels, block: kernels.deltanet(mixed, block.deltanet, batch, seats, pool),
            deltanets,
            moved=batch.rows * layout.value_heads * layout.matrix_words * 4 + mixed.nbytes,
            candidates=({"replay_from": None}, {"replay_from": 1}) if context else (),
        )


def small_kernels(bench: Bench) -> Iterator[Finding]:
    """Sampling, and the kernels around a step"""
    rig, sequences = bench.rig, bench.sizes.sequences
    for count in sorted({sequences[0], max((n for n in sequences if rig.holds([2] * n)), default=1)}):
        for name, sampling in SAMPLING.items():
            step = _step(bench, [1] * count, 1, sampling)
            timings = list(_small_timings(bench, step, name))
            for timing in timings if name == "greedy" else timings[:1]:
                yield from _timed(bench, replace(timing, subject=f"{timing.subject}, {count} rows"))


def _small_timings(bench: Bench, step: Step, sampling: str) -> Iterator[Timing]:
    model, (kernels, batch, seats, pool), again = bench.rig.model, step, [None] * min(LAYERS, bench.sizes.repeats)
    x, vocab = model.embed(step), model.head.rows
    logits = 3 * torch.randn((batch.rows, vocab), dtype=x.dtype, device=x.device)
    sampled = kernels.sample(logits, batch.offset, batch, seats, vocab)
    pairs = torch.stack((seats.kv_blocks[batch.seat, 0], torch.zeros_like(batch.seat)), 1)
    calls: list[tuple[str, Callable[..., object], float]] = [
        (f"sample ({sampling})", lambda k, _: k.sample(logits, batch.offset, batch, seats, vocab), logits.nbytes),
        ("embed", lambda k, _: k.embed(batch.token, model.embedding, x.dtype), 2 * x.nbytes),
        ("norm", lambda k, _: k.norm(x, model.norm), 2 * x.nbytes),
        ("begin_step", lambda k, _: k.begin_step(batch, seats), 8 * batch.token.nbytes),
        ("end_step", lambda k, _: k.end_step(sampled, x, batch, seats, pool), 3 * x.nbytes),
        ("copy_blocks", lambda k, _: k.copy_blocks(pairs, pool), batch.rows * pool.layout.block_bytes),
    ]
    if mtp := model.mtp:
        calls += [
            ("mtp_input", lambda k, _: k.mtp_input(x, x, mtp.input_norms, batch, seats, pool), 5 * x.nbytes),
            ("the draft head", lambda k, _: k.linear(x, mtp.head), mtp.head.nbytes + logits.nbytes),
        ]
    return (Timing(subject, call, again, moved) for subject, call, moved in calls)


def _step(bench: Bench, starts: list[int], count: int, sampling: Sampling = warmup.PLAIN.sampling) -> Step:
    """A batch on the device, after its forward pass. Rows from position 0 are prompt rows."""
    runner = bench.rig.eager
    script, request = Script(runner, fill=0), replace(warmup.PLAIN, sampling=sampling)
    rows = [(script.seat([0] * (start + count), start, request), count) for start in starts]
    batch = runner.forward(script.plan(rows) if starts[0] else script.plan([], rows)).upload.batch
    runner.tables.seats.logged.zero_()
    return Step(runner.kernels, batch, runner.tables.seats, runner.pool)


def _timed(bench: Bench, timing: Timing) -> Iterator[Finding]:
    table = bench.rig.kernels.tuning
    changes = [{}, *timing.candidates]
    sets = [TritonKernels(bench.device, tuning=replace(table, **change)) for change in changes]
    if bench.device.type == "cuda":
        with suppress(Exception):  # the timing below will meet it again, and report it
            launches = [recorded(partial(timing.call, kernels, timing.layers[0])) for kernels in sets]
            compile_ahead((launch for each in launches for launch in each), table.capability)
    for change, kernels in zip(changes, sets):
        note = _described(change) or "the start's choice"
        try:
            seconds = bench.device_seconds(partial(_each_layer, timing, kernels)) / len(timing.layers)
        except Exception as error:  # a candidate may need more shared memory than this card has
            unfit = bool(change) and isinstance(error, OutOfResources)
            yield Finding(timing.subject, "skipped" if unfit else "FAILED", note=f"{note}: {cause(error)}")
        else:
            yield replace(bench.timed(timing.subject, seconds, timing.moved, timing.flops), note=note)


def _each_layer(timing: Timing, kernels: TritonKernels) -> Tensor:
    for layer in timing.layers:
        timing.call(kernels, layer)
    return torch.empty(0)
