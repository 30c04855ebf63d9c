"""Times each kernel against its floor, as a start would choose it, and holds every contest for `--tune`.

A kernel is timed over several layers in turn, as a step runs it, so that its weights or state do not stay in L2.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from pagemill.engine import sizing
from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.findings import Finding
from pagemill.engine.check.loaded import LoadedModel, ManualScheduler
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.models.layers import AttentionBlock, DeltaNetBlock, ExpertsBlock, ForwardContext, Linear, MlpBlock
from pagemill.engine.spec_decode.mtp import MtpDrafter
from pagemill.engine.start import warmup
from pagemill.engine.tuning.autotuner import Autotuner
from pagemill.engine.tuning.candidates import LAYERS, described, gemm_candidates
from pagemill.engine.tuning.selftest.compiling import compile_ahead, recorded
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.engine.tuning.watchdog import cause
from pagemill.engine.weights import quantize
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import for_device
from pagemill.kernels.weights import MatrixFormat

SAMPLING = {
    "greedy": Sampling(temperature=0),
    "top_k 20 and a penalty": Sampling(top_k=20, top_p=0.95, presence_penalty=1.5),
    "top_p alone": Sampling(top_p=0.9),
}


@dataclass(frozen=True)
class KernelTiming:
    subject: str
    call: Callable[[TritonKernels, Any], object]  # for one of `layers`
    layers: list[Any]
    moved: float  # bytes, for one call
    flops: float = 0
    candidates: tuple[dict[str, Any], ...] = ()  # changes to the `Tuning`


def tune(check: CheckContext) -> Iterator[Finding]:
    """Every candidate against the present choice; the winners are kept for later starts"""
    loaded = LoadedModel(check.options, check.device)
    for result in Autotuner(loaded.model, loaded.layout, loaded.limits, for_device(check.device)).widely():
        notes = [described(result.winner) if result.winner else "the present choice stays", *result.failures]
        yield Finding(result.case.title, "timed", {"speedup": result.speedup}, "; ".join(notes))


def _described(change: dict[str, Any]) -> str:
    values = {name: set(value.values()) or "plain" if name == "gemms" else value for name, value in change.items()}
    return " ".join(f"{name}={value}" for name, value in values.items())


def gemms(check: CheckContext) -> Iterator[Finding]:
    """The MLP's two products with their norm and SwiGLU, in each weight format"""
    loaded = check.loaded
    blocks = [block for block in loaded.model.decoder.blocks if isinstance(block, MlpBlock)][:LAYERS]
    if not blocks:
        return
    own = blocks[0].down.parts[0].format
    for kind in MatrixFormat if own is MatrixFormat.DENSE else (own,):
        layers = [replace(b, gate_up=_rounded(b.gate_up, kind), down=_rounded(b.down, kind)) for b in blocks]
        matrices = layers[0].gate_up.parts + layers[0].down.parts
        moved, weights = sum(m.nbytes for m in matrices), sum(m.rows * m.columns for m in matrices)
        for tokens in check.sizes.gemm_tokens:
            uses = [
                GemmUse(layers[0].gate_up.parts[0], "swiglu", tokens),
                GemmUse(layers[0].down.parts[0], "add", tokens),
            ]
            rivals = gemm_candidates(uses, loaded.dtype, loaded.kernels.tuning)
            likeliest = {key: tiles[0] for key, tiles, _ in rivals}
            candidates: list[dict[str, Any]] = [{"gemms": {}}, {"gemms": likeliest}]
            candidates += [{"gemms": {}, "deterministic": True}] * (not kind.bits)
            candidates += [{"gemms": {}, "fp8_arithmetic": False}] * (kind is MatrixFormat.FP8)
            x, total = torch.randn((2, tokens, loaded.config.hidden_size), dtype=loaded.dtype, device=check.device)
            subject = f"{kind.value if kind.bits else '16 bits'}, {tokens} tokens"
            yield from _timed(
                check,
                KernelTiming(subject, partial(_mlp, x, total), layers, moved, 2 * tokens * weights, (*candidates,)),
            )


def _rounded(linear: Linear, kind: MatrixFormat) -> Linear:
    bits, floating = kind.bits, kind is MatrixFormat.FP8
    return Linear([quantize(part, bits, floating) if bits and not part.bits else part for part in linear.parts])


def _mlp(x: Tensor, total: Tensor, kernels: TritonKernels, block: MlpBlock) -> None:
    """Not added to `x`: cuBLAS runs on garbage while launches are recorded, and a product of NaN is too quick."""
    step = ForwardContext(kernels, *[cast(Any, None)] * 3)  # a product needs no batch
    block.down(step, block.gate_up(step, x, block.norm, swiglu=True), add_to=total)


def experts(check: CheckContext) -> Iterator[Finding]:
    """A mixture of experts with its router, for one layer"""
    loaded, config = check.loaded, check.loaded.config
    blocks = [block for block in loaded.model.decoder.blocks if isinstance(block, ExpertsBlock)][:LAYERS]
    for tokens in check.sizes.gemm_tokens if blocks else ():
        block, rows = blocks[0], torch.zeros(tokens, dtype=torch.int32, device=check.device)
        moved = sum(matrix.nbytes for matrix in (block.router.matrix, *block.matrices))
        unread = block.unchosen_bytes * (1 - config.sparsity.reached(tokens))
        x, total = torch.randn((2, tokens, config.hidden_size), dtype=loaded.dtype, device=check.device)
        subject, flops = (
            f"{block.matrices[0].kind}, {tokens} tokens",
            6 * tokens * config.intermediate_size * config.hidden_size,
        )
        yield from _timed(
            check, KernelTiming(subject, partial(_experts, x, rows, total), blocks, moved - unread, flops)
        )


def _experts(x: Tensor, rows: Tensor, total: Tensor, kernels: TritonKernels, block: ExpertsBlock) -> None:
    kernels.experts(*kernels.route(x, block.router, rows), block.stacks, total)


def mixers(check: CheckContext) -> Iterator[Finding]:
    """Attention and DeltaNet, for one layer"""
    loaded, sizes = check.loaded, check.sizes
    prefill = min(sizes.prefill, loaded.limits.max_step_tokens)
    work = [([sizes.context] * count, 1) for count in sizes.sequences[::2]]
    for starts, count in [*work, ([sizes.long_context // 8], 1), ([0], prefill)]:
        if loaded.holds([start + count for start in starts]):
            subject = f"{len(starts)} x {starts[0]}" if starts[0] else f"prompt of {count}"
            for timing in _mixer_timings(check, _step(check, starts, count), sum(starts)):
                yield from _timed(check, replace(timing, subject=f"{timing.subject}, {subject}"))


def _mixer_timings(check: CheckContext, step: ForwardContext, context: int) -> Iterator[KernelTiming]:
    loaded, layout, (_, batch, slots, pool) = check.loaded, check.loaded.layout, step
    residual = torch.randn((batch.tokens, loaded.config.hidden_size), dtype=loaded.dtype, device=check.device)
    attentions = [block for block in loaded.model.decoder.blocks if isinstance(block, AttentionBlock)]
    layers, qkv = [block.attention for block in attentions], attentions[0].qkv(step, residual)
    queries = loaded.kernels.attention_prologue(qkv, layers[0], batch, slots, pool)
    yield KernelTiming(
        "attention_prologue", lambda k, layer: k.attention_prologue(qkv, layer, batch, slots, pool), layers, qkv.nbytes
    )
    yield KernelTiming(
        "attention",
        lambda kernels, layer: kernels.attention(queries, qkv, layer, batch, slots, pool),
        layers,
        moved=(context + batch.tokens) * sizing.sequence_bytes(layout)[1] / layout.kv_layers + 3 * queries.nbytes,
        flops=0 if context else 2 * batch.tokens * queries.numel(),
        candidates=({"deterministic": True},),
    )
    if deltanets := [block for block in loaded.model.decoder.blocks if isinstance(block, DeltaNetBlock)]:
        mixed = deltanets[0].project(step, residual)
        yield KernelTiming(  # no `end_step` follows, so the log never fills, and a decode row only reads its state
            "deltanet",
            lambda kernels, block: kernels.deltanet(mixed, block.deltanet, batch, slots, pool),
            deltanets,
            moved=batch.rows * layout.value_heads * layout.matrix_words * 4 + mixed.nbytes,
            candidates=({"replay_from": None}, {"replay_from": 1}) if context else (),
        )


def small_kernels(check: CheckContext) -> Iterator[Finding]:
    """Sampling, and the kernels around a step"""
    loaded, sequences = check.loaded, check.sizes.sequences
    for count in sorted({sequences[0], max((n for n in sequences if loaded.holds([2] * n)), default=1)}):
        for name, sampling in SAMPLING.items():
            step = _step(check, [1] * count, 1, sampling)
            timings = list(_small_timings(check, step, name))
            for timing in timings if name == "greedy" else timings[:1]:
                yield from _timed(check, replace(timing, subject=f"{timing.subject}, {count} rows"))


def _small_timings(check: CheckContext, step: ForwardContext, sampling: str) -> Iterator[KernelTiming]:
    model, (kernels, batch, slots, pool), again = (
        check.loaded.model.decoder,
        step,
        [None] * min(LAYERS, check.sizes.repeats),
    )
    x, vocab = model.embed(step), model.head.rows
    logits = 3 * torch.randn((batch.rows, vocab), dtype=x.dtype, device=x.device)
    sampled = kernels.sample(logits, batch.offset, batch, slots, vocab)
    pairs = torch.stack((slots.kv_blocks[batch.slot, 0], torch.zeros_like(batch.slot)), 1)
    calls: list[tuple[str, Callable[..., object], float]] = [
        (f"sample ({sampling})", lambda k, _: k.sample(logits, batch.offset, batch, slots, vocab), logits.nbytes),
        ("embed", lambda k, _: k.embed(batch.token, model.embedding, x.dtype), 2 * x.nbytes),
        ("norm", lambda k, _: k.norm(x, model.norm), 2 * x.nbytes),
        ("begin_step", lambda k, _: k.begin_step(batch, slots), 8 * batch.token.nbytes),
        ("end_step", lambda k, _: k.end_step(sampled, x, batch, slots, pool), 3 * x.nbytes),
        ("copy_blocks", lambda k, _: k.copy_blocks(pairs, pool), batch.rows * pool.layout.block_bytes),
    ]
    if isinstance(mtp := check.loaded.model.drafter, MtpDrafter):
        head = mtp.int4_head or model.head
        calls += [
            ("mtp_input", lambda k, _: k.mtp_input(x, x, mtp.input_norms, batch, slots, pool), 5 * x.nbytes),
            ("the draft head", lambda k, _: k.linear(x, head), head.nbytes + logits.nbytes),
        ]
    return (KernelTiming(subject, call, again, moved) for subject, call, moved in calls)


def _step(check: CheckContext, starts: list[int], count: int, sampling: Sampling = warmup.GREEDY) -> ForwardContext:
    """A batch on the device, after its forward pass. Rows from position 0 are prefill rows."""
    runner = check.loaded.eager
    scheduler = ManualScheduler(runner, fill=0)
    rows = [(scheduler.slot([0] * (start + count), start, sampling), count) for start in starts]
    batch = runner.forward(scheduler.step(rows) if starts[0] else scheduler.step([], rows)).upload.batch
    runner.tables.slots.num_updates.zero_()
    return ForwardContext(runner.kernels, batch, runner.tables.slots, runner.pool)


def _timed(check: CheckContext, timing: KernelTiming) -> Iterator[Finding]:
    table = check.loaded.kernels.tuning
    changes = [{}, *timing.candidates]
    sets = [TritonKernels(check.device, tuning=replace(table, **change)) for change in changes]
    if check.device.type == "cuda":
        with suppress(Exception):  # the timing below will meet it again, and report it
            launches = [recorded(partial(timing.call, kernels, timing.layers[0])) for kernels in sets]
            compile_ahead((launch for each in launches for launch in each), table.capability)
    for change, kernels in zip(changes, sets):
        note = _described(change) or "the start's choice"
        try:
            seconds = check.device_seconds(partial(_each_layer, timing, kernels)) / len(timing.layers)
        except Exception as error:  # a candidate may need more shared memory than this card has
            unfit = bool(change) and isinstance(error, OutOfResources)
            yield Finding(timing.subject, "skipped" if unfit else "FAILED", note=f"{note}: {cause(error)}")
        else:
            yield replace(check.timed(timing.subject, seconds, timing.moved, timing.flops), note=note)


def _each_layer(timing: KernelTiming, kernels: TritonKernels) -> Tensor:
    for layer in timing.layers:
        timing.call(kernels, layer)
    return torch.empty(0)
