"""The correctness checks: each kernel, the whole model, drafts, a long context and golden logprobs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from pagemill.engine import memory
from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.findings import Finding, at_most, no_room
from pagemill.engine.check.golden import Golden
from pagemill.engine.check.loaded import LoadedModel, ManualScheduler
from pagemill.engine.lora.slots import LoraSlots
from pagemill.engine.lora.targets import EXTRAS
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import warmup
from pagemill.engine.tuning.candidates import gemm_candidates, with_candidates
from pagemill.engine.tuning.selftest.cases import RowCase, attention_inputs, copied, make_block_matrix, make_matrix
from pagemill.engine.tuning.selftest.comparison import LIMITS, Errors, KernelTest, compare, worst
from pagemill.engine.tuning.selftest.expert_tests import expert_gemm_tests
from pagemill.engine.tuning.selftest.gemms import uses_of
from pagemill.engine.tuning.selftest.graphs import graph_errors, graph_token_counts
from pagemill.engine.tuning.selftest.lora_tests import MOST_SLOTS, lora_tests
from pagemill.engine.tuning.selftest.model_tests import embed_test, full_size_tests, linear_tests, model_tests
from pagemill.engine.tuning.selftest.rounding import RoundingReference
from pagemill.engine.tuning.selftest.verify import judge, prepare
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES
from pagemill.kernels.blocks import nvfp4_layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.long_context import Unsupported
from pagemill.kernels.triton.tuning import CHOICES, Tuning, for_device
from pagemill.kernels.weights import RANK_STEP, Matrix, MatrixFormat

# A whole forward pass may show this many times the reference's own rounding error.
SLACK = 2.0
# These are the kernels that deterministic mode changes.
FIXED_ORDER = ("linear", "attention", "route", "experts")
# This share of drafts must match the reference's, among those whose earlier drafts did. Rounding flips only near ties.
LEAST_AGREEMENT = 0.6
# Each entry has arguments for `make_matrix` or a function that gives the block layout, and then the activations' dtype.
# AWQ and GPTQ use int4 with zeros.
FORMATS: dict[str, tuple[dict[str, Any], torch.dtype]] = {
    "int8": ({"format": MatrixFormat.INT8, "group": 32}, torch.bfloat16),
    "int4": ({"format": MatrixFormat.INT4, "group": 32}, torch.bfloat16),
    "int4 with zeros, float16": ({"format": MatrixFormat.INT4, "group": 128, "zeros": True}, torch.float16),
    "FP8 in blocks": ({"format": MatrixFormat.FP8, "group": 128, "block_rows": 128}, torch.bfloat16),
    "FP8 by rows": ({"format": MatrixFormat.FP8}, torch.bfloat16),
    "Q4_K": ({"layout": BLOCK_TYPES["Q4_K"].layout}, torch.bfloat16),
    "Q6_K, float16": ({"layout": BLOCK_TYPES["Q6_K"].layout}, torch.float16),
    "NVFP4": ({"layout": nvfp4_layout}, torch.bfloat16),
}


def kernels(check: CheckContext) -> Iterator[Finding]:
    """Each kernel against its reference"""
    loaded, device = check.loaded, check.device
    plain = for_device(device)
    candidates = with_candidates(plain, *loaded.setup)
    for name, tuning, dtype, only in (
        ("bfloat16", loaded.kernels.tuning, torch.bfloat16, None),
        ("float16", loaded.kernels.tuning, torch.float16, None),
        ("deterministic", replace(plain, deterministic=True), torch.bfloat16, FIXED_ORDER),
        ("candidates", candidates, loaded.dtype if loaded.dtype.itemsize == 2 else torch.bfloat16, CHOICES),
    ):
        tests = list(model_tests(*loaded.setup, tuning, dtype))
        if dtype == loaded.dtype:
            tests += full_size_tests(*loaded.setup, tuning)
        yield from _judge_all(name, [test for test in tests if not only or test.kernel in only], tuning, dtype, device)
    if not loaded.layout.fp8_kv:
        with_fp8_kv = loaded.model, replace(loaded.layout, fp8_kv=True), loaded.limits, candidates
        every = chain(model_tests(*with_fp8_kv, loaded.dtype), full_size_tests(*with_fp8_kv))
        of_attention = [each for each in every if each.kernel.startswith("attention")]
        yield from _judge_all("FP8 KV", of_attention, candidates, loaded.dtype, device)
    if device.type == "cuda":
        for tokens in graph_token_counts(loaded.model, loaded.limits):
            errors = graph_errors(*loaded.setup, tokens, TritonKernels(device, tuning=candidates))
            yield _within(f"candidates: a graph of {tokens} tokens", errors, loaded.dtype)

    fused = [use for use in uses_of(loaded.model, loaded.limits) if use.role != "plain"]
    for name, (form, dtype) in FORMATS.items():
        in_format = partial(_in_format, form=form)
        uses = [use._replace(matrix=in_format(use.matrix)) for use in fused if use.matrix.columns % 32 == 0]
        linear = list(linear_tests(uses, dtype))
        experts = expert_gemm_tests(loaded.model, loaded.limits, dtype, in_format)
        yield from _judge_all(name, [embed_test(uses[0].matrix, dtype), *linear, *experts], plain, dtype, device)
        gemms = {key: tiles[0] for key, tiles, _ in gemm_candidates(uses, dtype, plain)}
        yield from _judge_all(f"{name}, candidates", linear, replace(plain, gemms=gemms), dtype, device)

    # The tests take only shapes from these slots.
    lora_slots = LoraSlots(loaded.config, MOST_SLOTS, 2 * RANK_STEP, torch.bfloat16, torch.device("meta"), EXTRAS)
    tests = list(lora_tests(lora_slots, loaded.limits.max_step_tokens, torch.bfloat16))
    yield from _judge_all("adapters", tests, candidates, torch.bfloat16, device)


def _in_format(matrix: Matrix, form: dict[str, Any]) -> Matrix:
    columns = matrix.columns
    if "layout" in form:
        return make_block_matrix(32, form["layout"](columns))
    form = {"group": columns} | form
    if columns % form["group"]:
        form |= {"group": 32, "block_rows": 1}
    return make_matrix(2 * form.get("block_rows", 16), columns, torch.float32, **form)


def _judge_all(
    setup: str, tests: list[KernelTest], tuning: Tuning, dtype: torch.dtype, device: torch.device
) -> Iterator[Finding]:
    kernels, passed = TritonKernels(device, tuning=tuning), dict[str, list[Errors]]()
    prepare(tests, kernels, device)
    for test in tests:
        errors, fault = judge(test.subject, partial(test.errors, kernels, device), device, dtype)
        if fault or not errors:
            status: Literal["skipped", "FAILED"] = "skipped" if Unsupported.__name__ in str(fault) else "FAILED"
            yield Finding(f"{setup}: {test.kernel}", status, note=f"{test.label}: {fault}".lstrip(": "))
        else:
            passed.setdefault(test.kernel, []).append(errors)
    yield from (_within(f"{setup}: {name}", worst(errors), dtype) for name, errors in passed.items())


def _within(subject: str, errors: Errors, dtype: torch.dtype) -> Finding:
    limits = LIMITS[dtype]
    figures = {"error": errors.largest, "limit": limits.largest, "rms": errors.rms, "rms_limit": limits.rms}
    return Finding(subject, "ok" if errors.within(limits) else "FAILED", figures)


def model(check: CheckContext) -> Iterator[Finding]:
    """The whole model against float32, graphs against eager, and high block addresses against low ones"""
    loaded, sizes = check.loaded, check.sizes
    prompts = [loaded.random_tokens(length, length) for length in sizes.prompts]
    replies = [loaded.random_tokens(sizes.reply, -length) for length in sizes.prompts]
    lengths = [length + sizes.reply for length in sizes.prompts]
    if not loaded.holds(lengths):
        yield no_room("the whole model")
        return

    def logprobs(runner: Runner, high: bool = False) -> Tensor:
        return ManualScheduler(runner, high=high).logprobs(prompts, replies, sizes.chunk)

    exact = logprobs(float32_runner(loaded, lengths))
    rounding = _distance(logprobs(loaded.runner(RoundingReference(loaded.kernels.tuning))), exact)
    eager = logprobs(loaded.eager)
    yield at_most("logprobs against float32", _distance(eager, exact), SLACK * rounding)
    if loaded.kernels.tuning.fp8_arithmetic and any(matrix.fp8 for matrix in loaded.model.matrices):
        # FP8 arithmetic has so much rounding error that the limit above would hide a fault in another kernel.
        upcasting = TritonKernels(check.device, tuning=replace(loaded.kernels.tuning, fp8_arithmetic=False))
        found, usual = (_distance(logprobs(loaded.runner(each)), exact) for each in (upcasting, ReferenceKernels()))
        yield at_most("the same without FP8 arithmetic", found, SLACK * usual)
    if (len(loaded.pool.data) - loaded.blocks_for(lengths)) * loaded.pool.data.shape[1] >= sizes.high_offset:
        yield at_most("blocks past element 2**31 of the pool", _distance(logprobs(loaded.eager, high=True), eager), 0)
    else:
        yield no_room("blocks past element 2**31 of the pool")
    # A graph's padding changes how cuBLAS and attention split their sums, so the results need not be bitwise equal.
    yield at_most("graphs against eager", _distance(logprobs(loaded.graphed), eager), SLACK * rounding)


def float32_runner(loaded: LoadedModel, lengths: list[int]) -> Runner:
    """Returns a float32 runner for sequences of those lengths. The reference upcasts the weights a slab at a time."""
    layout = replace(loaded.layout, item_bytes=4, fp8_kv=False)
    blocks = loaded.blocks_for(lengths) + len(lengths) * max(layout.state_blocks - loaded.layout.state_blocks, 0)
    pool = memory.make_pool(layout, blocks, torch.float32, loaded.device)
    model = replace(loaded.model, decoder=replace(loaded.model.decoder, dtype=torch.float32))
    return model.runner(ReferenceKernels(), pool, loaded.limits, 1)


def _distance(found: Tensor, wanted: Tensor) -> float:
    """Returns the mean absolute difference in the worst row."""
    return float((found - wanted).abs().mean(1).max())


def drafts(check: CheckContext) -> Iterator[Finding]:
    """The main drafter's drafts, in graphs and eager, against the reference's"""
    loaded, rows = check.loaded, min(32, max(check.sizes.sequences))
    while rows and not loaded.holds([8] * rows):
        rows //= 2
    if not loaded.model.drafters or not rows:
        yield Finding("drafts", "skipped", note="no drafter, or no room")
        return

    def drafted(runner: Runner) -> Tensor:
        scheduler = ManualScheduler(runner)
        sequences = [scheduler.slot(loaded.random_tokens(8, seed)) for seed in range(rows)]
        # Each step has too few tokens for FP8 arithmetic, whose rounding would change many drafts.
        for first in range(0, rows, 8):
            warmup.run(runner, scheduler.step([], [(sequence, 7) for sequence in sequences[first : first + 8]]))
        for sequence in sequences:
            sequence.computed = 7
        launched = runner.forward(scheduler.step([(sequence, 1 + loaded.limits.max_drafts) for sequence in sequences]))
        runner.sample(launched, {})
        return launched.upload.batch.token[: rows * (1 + loaded.limits.max_drafts)].view(rows, -1)[:, 1:].cpu().clone()

    wanted = drafted(loaded.runner(ReferenceKernels()))
    for name, runner in (("eager", loaded.eager), ("graphs", loaded.graphed)):
        still_equal = (drafted(runner) == wanted).cumprod(1).sum(0).tolist()
        # One is added to both counts, so that one near tie among a few rows does not fail the check.
        counts = list(zip([rows, *still_equal], still_equal))
        if loaded.model.drafts.block_drafter:
            # One pass makes all of a block's drafts, and few rows agree to its end, so its positions are pooled.
            counts = [(sum(before for before, _ in counts), sum(still_equal))]
        agreed = min((now + 1) / (before + 1) for before, now in counts)
        yield Finding(name, "ok" if agreed >= LEAST_AGREEMENT else "FAILED", {"least_agreement": agreed})


def long_context(check: CheckContext) -> Iterator[Finding]:
    """Attention for one very long sequence among short ones"""
    loaded, sizes, subject = check.loaded, check.sizes, f"{check.sizes.long_context} tokens"
    starts = [5, sizes.long_context, sizes.context]
    if not loaded.holds([start + 4 for start in starts]):
        yield no_room(subject)
        return
    for kind, count in (("decode", 1), ("prompt", 4)):
        rows = [RowCase(start, count) for start in starts]
        inputs = attention_inputs(loaded.model, loaded.layout, *((rows, []) if kind == "decode" else ([], rows)))
        found, wanted = (copied(each.attention(*inputs), "cpu") for each in (loaded.kernels, ReferenceKernels()))
        # Tokens are compared one by one, because a long sequence's output is small beside a short one's.
        yield _within(f"{subject}, {kind} rows", worst(list(map(compare, found, wanted))), loaded.dtype)


def golden(check: CheckContext) -> Iterator[Finding]:
    """Logprobs against stored ones"""
    assert check.golden is not None
    loaded, stored = check.loaded, Golden.read(check.golden)
    if not all(loaded.holds([len(prompt + reply)]) for prompt, reply in zip(stored.prompts, stored.replies)):
        yield no_room("stored logprobs")
        return
    chunk = min(loaded.limits.max_step_tokens, 2048)
    rows = [ManualScheduler(loaded.eager).logprobs([p], [r], chunk) for p, r in zip(stored.prompts, stored.replies)]
    errors = (torch.stack(rows).gather(2, stored.tokens) - stored.logprobs).abs()
    yield at_most("mean difference", float(errors.mean()), stored.mean_limit)
    yield at_most("99th percentile", float(errors.quantile(0.99)), stored.p99_limit)
