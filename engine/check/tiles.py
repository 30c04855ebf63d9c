"""Times each kernel against its roofline, and runs every autotuning case for `--tune`.

A kernel is timed over several layers in turn, as a step runs it, so that its weights or state do not stay in L2.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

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
from pagemill.engine.tuning.candidates import LAYERS, Change, described, gemm_candidates
from pagemill.engine.tuning.selftest.compiling import compile_ahead, recorded
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.engine.tuning.watchdog import cause
from pagemill.engine.weights import quantize
from pagemill.engine.weights.loader import TARGETS
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import for_device
from pagemill.kernels.weights import MatrixFormat

T = TypeVar("T")
# Each of these callables runs a kernel for one layer.
Call = Callable[[TritonKernels, Any], object]
SAMPLING = {
    "greedy": Sampling(temperature=0),
    "top_k 20 and a penalty": Sampling(top_k=20, top_p=0.95, presence_penalty=1.5),
    "top_p alone": Sampling(top_p=0.9),
}


def _blocks(check: CheckContext, kind: type[T]) -> list[T]:
    return [block for block in check.loaded.model.decoder.blocks if isinstance(block, kind)]


def tune(check: CheckContext) -> Iterator[Finding]:
    """Every candidate against the present choice; the winners are kept for later starts"""
    loaded = LoadedModel(check.options, check.device)
    for result in Autotuner(*loaded.setup, for_device(check.device)).widely():
        notes = [described(result.winner) if result.winner else "the present choice stays", *result.failures]
        yield Finding(result.case.title, "timed", {"speedup": result.speedup}, "; ".join(notes))


def gemms(check: CheckContext) -> Iterator[Finding]:
    """The MLP's two GEMMs with their norm and SwiGLU, in each weight format"""
    loaded, blocks = check.loaded, _blocks(check, MlpBlock)[:LAYERS]
    if not blocks:
        return
    own = blocks[0].down.parts[0].format
    for format in TARGETS.values() if own is MatrixFormat.DENSE else (own,):
        layers = [replace(b, gate_up=_quantised(b.gate_up, format), down=_quantised(b.down, format)) for b in blocks]
        matrices = layers[0].gate_up.parts + layers[0].down.parts
        moved, weights = sum(m.nbytes for m in matrices), sum(m.outputs * m.columns for m in matrices)
        for tokens in check.sizes.gemm_tokens:
            uses = [GemmUse(matrices[0], "swiglu", tokens), GemmUse(layers[0].down.parts[0], "add", tokens)]
            likeliest = {key: tiles[0] for key, tiles, _ in gemm_candidates(uses, loaded.dtype, loaded.kernels.tuning)}
            changes: list[Change] = [{"gemms": {}}, {"gemms": likeliest}]
            if format is MatrixFormat.DENSE:
                changes.append({"gemms": {}, "deterministic": True})
            elif format is MatrixFormat.FP8:
                changes.append({"gemms": {}, "fp8_arithmetic": False})
            x, total = torch.randn((2, tokens, loaded.config.hidden_size), dtype=loaded.dtype, device=check.device)
            subject = f"{'16 bits' if format is MatrixFormat.DENSE else format.value}, {tokens} tokens"
            yield from _timed(check, subject, partial(_mlp, x, total), layers, moved, 2 * tokens * weights, changes)


def _quantised(linear: Linear, format: MatrixFormat) -> Linear:
    if format is MatrixFormat.DENSE:
        return linear
    return Linear([part if part.quantised else quantize(part, format) for part in linear.parts])


def _mlp(x: Tensor, total: Tensor, kernels: TritonKernels, block: MlpBlock) -> None:
    """Adds to `total` and not to `x`. While launches are only recorded, cuBLAS runs on garbage, which would put NaN in
    `x`, and a GEMM of NaN runs unrealistically fast."""
    step = ForwardContext(kernels, *[cast(Any, None)] * 3)  # A GEMM needs no batch.
    block.down(step, block.gate_up(step, x, block.norm, swiglu=True), add_to=total)


def experts(check: CheckContext) -> Iterator[Finding]:
    """A mixture of experts with its router, for one layer"""
    config, blocks = check.loaded.config, _blocks(check, ExpertsBlock)[:LAYERS]
    if not blocks:
        return
    for tokens in check.sizes.gemm_tokens:
        block, rows = blocks[0], torch.zeros(tokens, dtype=torch.int32, device=check.device)
        moved = sum(matrix.nbytes for matrix in (block.router.matrix, *block.matrices))
        unread = block.unchosen_bytes * (1 - config.sparsity.reached(tokens))
        x, total = torch.randn((2, tokens, config.hidden_size), dtype=check.loaded.dtype, device=check.device)
        subject = f"{block.matrices[0].kind}, {tokens} tokens"
        flops = 6 * tokens * config.intermediate_size * config.hidden_size
        yield from _timed(check, subject, partial(_experts, x, rows, total), blocks, moved - unread, flops)


def _experts(x: Tensor, rows: Tensor, total: Tensor, kernels: TritonKernels, block: ExpertsBlock) -> None:
    kernels.experts(*kernels.route(x, block.router, rows), block.stacks, total)


def mixers(check: CheckContext) -> Iterator[Finding]:
    """Attention and DeltaNet, for one layer"""
    loaded, sizes = check.loaded, check.sizes
    prefill = min(sizes.prefill, loaded.limits.max_step_tokens)
    work = [([sizes.context] * count, 1) for count in sizes.sequences[::2]]
    for starts, count in [*work, ([sizes.long_context // 8], 1), ([0], prefill)]:
        if loaded.holds([start + count for start in starts]):
            size = f"{len(starts)} x {starts[0]}" if starts[0] else f"prompt of {count}"
            yield from _time_mixers(check, _step(check, starts, count), sum(starts), size)


def _time_mixers(check: CheckContext, step: ForwardContext, context: int, size: str) -> Iterator[Finding]:
    loaded, layout, (_, batch, slots, pool) = check.loaded, check.loaded.layout, step
    residual = torch.randn((batch.tokens, loaded.config.hidden_size), dtype=loaded.dtype, device=check.device)
    attentions, deltanets = _blocks(check, AttentionBlock), _blocks(check, DeltaNetBlock)
    layers, qkv = [block.attention for block in attentions], attentions[0].qkv(step, residual)
    queries = loaded.kernels.attention_prologue(qkv, layers[0], batch, slots, pool)

    def prologue(kernels: TritonKernels, layer: Any) -> Tensor:
        return kernels.attention_prologue(qkv, layer, batch, slots, pool)

    def attention(kernels: TritonKernels, layer: Any) -> Tensor:
        return kernels.attention(queries, qkv, layer, batch, slots, pool)

    def deltanet(kernels: TritonKernels, block: DeltaNetBlock) -> Tensor:
        return kernels.deltanet(mixed, block.deltanet, batch, slots, pool)

    yield from _timed(check, f"attention_prologue, {size}", prologue, layers, qkv.nbytes)
    moved = (context + batch.tokens) * sizing.sequence_bytes(layout)[1] / layout.kv_layers + 3 * queries.nbytes
    flops = 0 if context else 2 * batch.tokens * queries.numel()
    yield from _timed(check, f"attention, {size}", attention, layers, moved, flops, [{"deterministic": True}])

    if deltanets:
        # No `end_step` follows, so the update buffer never fills, and a decode row only reads its state.
        mixed = deltanets[0].project(step, residual)
        moved = batch.rows * layout.value_heads * layout.matrix_words * 4 + mixed.nbytes
        changes: list[Change] = [{"replay_from": None}, {"replay_from": 1}] if context else []
        yield from _timed(check, f"deltanet, {size}", deltanet, deltanets, moved, changes=changes)


def small_kernels(check: CheckContext) -> Iterator[Finding]:
    """Sampling, and the kernels around a step"""
    loaded, sequences = check.loaded, check.sizes.sequences
    repeats = [None] * min(LAYERS, check.sizes.repeats)
    for count in sorted({sequences[0], max((n for n in sequences if loaded.holds([2] * n)), default=1)}):
        for name, sampling in SAMPLING.items():
            calls = _small_calls(loaded, _step(check, [1] * count, 1, sampling), name)
            # Only the first call, the sampler, depends on the sampling parameters.
            for subject, call, moved in calls if name == "greedy" else calls[:1]:
                yield from _timed(check, f"{subject}, {count} rows", call, repeats, moved)


def _small_calls(loaded: LoadedModel, step: ForwardContext, sampling: str) -> list[tuple[str, Call, float]]:
    """Returns each kernel's subject, a call of it, and the bytes that it moves."""
    model, (kernels, batch, slots, pool) = loaded.model.decoder, step
    x, vocab = model.embed(step), model.head.rows
    logits = 3 * torch.randn((batch.rows, vocab), dtype=x.dtype, device=x.device)
    sampled = kernels.sample(logits, batch.offset, batch, slots, vocab)
    pairs = torch.stack((slots.kv_blocks[batch.slot, 0], torch.zeros_like(batch.slot)), 1)
    calls: list[tuple[str, Call, float]] = [
        (f"sample ({sampling})", lambda k, _: k.sample(logits, batch.offset, batch, slots, vocab), logits.nbytes),
        ("embed", lambda k, _: k.embed(batch.token, model.embedding, x.dtype), 2 * x.nbytes),
        ("norm", lambda k, _: k.norm(x, model.norm), 2 * x.nbytes),
        ("begin_step", lambda k, _: k.begin_step(batch, slots), 8 * batch.token.nbytes),
        ("end_step", lambda k, _: k.end_step(sampled, x, batch, slots, pool), 3 * x.nbytes),
        ("copy_blocks", lambda k, _: k.copy_blocks(pairs, pool), batch.rows * pool.layout.block_bytes),
    ]
    if isinstance(mtp := loaded.model.drafters.get("mtp"), MtpDrafter):
        calls.append(("mtp_input", lambda k, _: k.mtp_input(x, x, mtp.input_norms, batch, slots, pool), 5 * x.nbytes))
    if draft_head := loaded.model.draft_head.matrices:
        read = sum(matrix.nbytes for matrix in draft_head) + logits.nbytes
        calls.append(("the draft head", lambda k, _: [k.linear(x, matrix) for matrix in draft_head], read))
    return calls


def _step(check: CheckContext, starts: list[int], count: int, sampling: Sampling = warmup.GREEDY) -> ForwardContext:
    """Runs a forward pass, and returns its batch on the device. Rows that start at position 0 are prefill rows."""
    runner = check.loaded.eager
    scheduler = ManualScheduler(runner, fill=0)
    rows = [(scheduler.slot([0] * (start + count), start, sampling), count) for start in starts]
    batch = runner.forward(scheduler.step(rows) if starts[0] else scheduler.step([], rows)).upload.batch
    runner.tables.slots.num_updates.zero_()
    return ForwardContext(runner.kernels, batch, runner.tables.slots, runner.pool)


def _timed(
    check: CheckContext, subject: str, call: Call, layers: list[Any], moved: float, flops: float = 0,
    changes: Iterable[Change] = (),
) -> Iterator[Finding]:  # fmt: skip
    """Times one call with the tuning chosen at startup, and then with each change. One call moves `moved` bytes."""
    tuning, changes = check.loaded.kernels.tuning, [{}, *changes]
    sets = [TritonKernels(check.device, tuning=replace(tuning, **change)) for change in changes]
    if check.device.type == "cuda":
        with suppress(Exception):  # The timing below will meet the same error, and report it.
            launches = [recorded(partial(call, kernels, layers[0])) for kernels in sets]
            compile_ahead((launch for each in launches for launch in each), tuning.capability)
    for change, kernels in zip(changes, sets):
        note = described(change) or "the start's choice"
        try:
            seconds = check.device_seconds(partial(_each_layer, call, layers, kernels)) / len(layers)
        except Exception as error:  # A candidate may need more shared memory than this card has.
            unfit = bool(change) and isinstance(error, OutOfResources)
            yield Finding(subject, "skipped" if unfit else "FAILED", note=f"{note}: {cause(error)}")
        else:
            yield replace(check.timed(subject, seconds, moved, flops), note=note)


def _each_layer(call: Call, layers: list[Any], kernels: TritonKernels) -> Tensor:
    for layer in layers:
        call(kernels, layer)
    return torch.empty(0)
