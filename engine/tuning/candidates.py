"""The autotuning cases: which kernels and tiles are candidates, and the work on which they are timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from pagemill.engine.model import Model
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.models.spec import input_rows
from pagemill.engine.tuning.selftest.cases import RowCase, bulk_case, copied, device_noise, make_deltanet, make_norm
from pagemill.engine.tuning.selftest.gemms import GemmUse, uses_of
from pagemill.engine.tuning.selftest.model_tests import attention_inputs
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton.deltanet_replay import can_replay
from pagemill.kernels.triton.fp8_gemm import has_scaled_mm
from pagemill.kernels.triton.linear import takes_fp8_arithmetic
from pagemill.kernels.triton.tuning import (
    GEMM_STEPS,
    LEAST_PDL_TOKENS,
    LEAST_TOKENS,
    MEASURED,
    PDL_STEPS,
    AttentionTile,
    DequantGemm,
    Fp8Tile,
    Gemm,
    GemmKey,
    GemmTile,
    ScaledMm,
    Tuning,
    WeightOnlyTile,
    gemm_key,
    pdl_range,
)

Change = dict[str, Any]  # for `Tuning.changed`
Workload = Callable[[Kernels], object]

LAYERS = 6  # whose matrices are multiplied in turn, so that none stays in L2
CONTEXT = 320
DELTANET_ROWS = (1, 16, 128)
MOST_TOKENS = dict(zip(LEAST_TOKENS, (*GEMM_STEPS, 2048)))  # a product is timed at both ends of its range
# For 16-bit weights, by the least tokens. From 64 tokens, no tile gained more than 2% on cuBLAS on an H100.
TILES: dict[int, list[Gemm]] = {
    1: [GemmTile(8, 16, 128, 4, 4, 4), GemmTile(8, 32, 128, 4, 4, 3), GemmTile(8, 16, 64, 8, 8, 4)],
    9: [GemmTile(16, 16, 128, 4, 4, 4), GemmTile(16, 64, 128, 1, 4, 4), GemmTile(16, 32, 64, 4, 4, 4)],
    17: [GemmTile(32, 64, 128, 1, 4, 4), GemmTile(32, 32, 64, 4, 4, 3)],
}
MANY_TOKEN_TILES = [GemmTile(64, 64, 128, 1, 4, 3), GemmTile(128, 128, 64, 1, 8, 3)]
FP8_TILES = [Fp8Tile(128, 128, 8, 3), Fp8Tile(64, 128, 4, 4), Fp8Tile(64, 32, 4, 4)]
DECODE_ATTENTION = [AttentionTile(32, 64, 4, 3, 2), AttentionTile(32, 16, 4, 5, 8)]
PREFILL_ATTENTION = [AttentionTile(128, 32, 8, 5, 2), AttentionTile(128, 32, 8, 7, 2), AttentionTile(64, 32, 4, 5, 2)]
CUDNN_QUERIES, CUDNN_KEYS = 2048, 8192
PDL_TOKENS = dict(zip(LEAST_PDL_TOKENS, ((1, 16), (64, 256), (512, 2048))))  # Each range is timed at these sizes.


@dataclass(frozen=True)
class TuningCase:
    name: str  # The winner is cached under this name, so it has every size that the result depends on.
    candidates: list[Change]
    at_start: int  # A start times this many of the candidates. `pagemill check --tune` times them all.
    workloads: Callable[[], list[Workload]]  # They are made only when they are needed, since they hold memory.
    in_graph: bool = True

    @property
    def title(self) -> str:
        return self.name.partition(":")[0]


def described(change: Change) -> str:
    parts: list[str] = []
    for name, value in change.items():
        if name == "gemms":
            parts += dict.fromkeys(str(gemm or "the default GEMM") for gemm in value.values())
        elif name == "pdl_ranges":
            parts.append("PDL")
        else:
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def measured(tuning: Tuning, model: Model) -> Tuning:
    """Adds the table's choices, if the card has any. Its tiles were measured with PDL, and for certain sizes."""
    table = MEASURED.get((tuning.capability, tuning.sms))
    if table is None or not tuning.has_pdl:
        return tuning
    gemms = table.gemms if _covered(tuning, model) else {}
    return tuning.changed({"pdl_ranges": table.pdl_ranges, "gemms": gemms})


def rounds_for(model: Model, layout: Layout, limits: Capacity, tuning: Tuning) -> list[list[TuningCase]]:
    """What matters most comes first. A round's winners change what the next has to compile."""
    state = (
        f"state {layout.value_heads} x {layout.state_dim} in {layout.state_item_bytes} bytes, log {layout.max_updates}"
    )
    heads = f"heads {model.config.attention.heads}/{layout.kv_heads} x {layout.head_dim}{' in FP8' * layout.fp8_kv}"
    shape = f"{heads}, {state}, drafts {layout.max_drafts}"
    gemms = list(_gemm_cases(model, limits, tuning))
    few = [case for least, case in gemms if least == 1]
    many = [case for least, case in gemms if least > 1]
    kernels = [*few, *_mixer_cases(model, layout, limits, tuning, shape), *many]
    if not tuning.has_pdl:
        return [kernels]

    _, *uses = uses_of(replace(model, drafter=None), limits)  # The first is the output head, which these steps lack.
    step = f"{uses[-1]}, {shape}{', with adapters' if model.lora_slots else ''}"

    def pdl_case(least: int, title: str, candidates: list[Change]) -> TuningCase:
        counts = sorted({min(tokens, limits.max_step_tokens) for tokens in PDL_TOKENS[least]})
        name = f"steps from {least} tokens{title}: {step}, {counts}"
        return TuningCase(name, candidates, len(candidates), partial(_steps, model, layout, limits, counts))

    # PDL overlaps our own GEMMs and not cuBLAS's, so the two may win together where neither wins alone.
    first = []
    if 1 not in tuning.pdl_ranges:
        gemms = {key: tiles[0] for key, tiles, _ in gemm_candidates(uses, model.dtype, tuning)}
        small = {key: gemm for key, gemm in gemms.items() if pdl_range(key[3]) == 1}
        first.append(pdl_case(1, "", [{"pdl_ranges": (1,), "gemms": small}, {"pdl_ranges": (1,)}]))
    ranges = [least for least in LEAST_PDL_TOKENS if least <= limits.max_step_tokens]
    last = [pdl_case(least, " with the chosen GEMMs", [{"pdl_ranges": (least,)}]) for least in ranges]
    return [first, kernels, last]


def with_candidates(tuning: Tuning, model: Model, layout: Layout, limits: Capacity) -> Tuning:
    """Takes the likeliest candidate of each case that a start times, to check what a start may choose.

    PDL stays off for the largest steps, so that kernels are met both with and without it.
    """
    tuning = measured(tuning, model)
    for cases in rounds_for(model, layout, limits, tuning):
        for case in cases:
            if case.at_start:
                tuning = tuning.changed(case.candidates[0])
    return replace(tuning, pdl_ranges=tuning.pdl_ranges - {LEAST_PDL_TOKENS[-1]})


def _covered(tuning: Tuning, model: Model) -> bool:
    table = MEASURED.get((tuning.capability, tuning.sms))
    if table is None or not tuning.has_pdl:
        return False
    return set(table.columns) <= {matrix.columns for matrix in model.matrices}


def _steps(model: Model, layout: Layout, limits: Capacity, counts: list[int]) -> list[Workload]:
    """Returns a forward pass for each number of tokens. Small ones decode, and large ones are mostly a prompt."""
    abridged = model.abridged()

    def workload(tokens: int) -> Workload:
        rows = min(tokens if tokens <= PDL_STEPS[0] else 4, limits.slots)  # Each row holds a whole state.
        prompt = min(tokens - rows, limits.max_length)
        decode, prompts = [RowCase(1, 1)] * rows, [RowCase(0, prompt)] if prompt else []
        case = bulk_case(layout, model.dtype, decode, prompts, model.device, tokens - rows - prompt)
        case.batch.token.remainder_(model.decoder.embedding.rows)
        return lambda kernels: abridged(ForwardContext(kernels, *case.parts))

    return [workload(tokens) for tokens in counts]


def gemm_candidates(
    uses: list[GemmUse], dtype: torch.dtype, tuning: Tuning
) -> Iterator[tuple[GemmKey, list[Gemm], list[GemmUse]]]:
    """For each key that has any, with the uses that share the key."""
    for least, most in MOST_TOKENS.items():
        sharing: dict[GemmKey, list[GemmUse]] = {}
        for use in uses:
            if least <= use.most_tokens:
                sharing.setdefault(gemm_key(use.matrix.bits, use.role, use.matrix.columns, least), []).append(use)
        for key, shared in sharing.items():
            if all(takes_fp8_arithmetic(use.matrix, least, dtype, tuning) for use in shared):
                torchs = all(has_scaled_mm(use.matrix, dtype, tuning) for use in shared)
                yield key, [*[ScaledMm()] * torchs, DequantGemm(), *FP8_TILES], shared
            elif tiles := _quantised_gemms(shared[0], most, tuning) if key[0] else TILES.get(least):
                yield key, tiles, shared


def _gemm_cases(model: Model, limits: Capacity, tuning: Tuning) -> Iterator[tuple[int, TuningCase]]:
    """Each with its least tokens."""
    for key, tiles, uses in gemm_candidates(uses_of(model, limits), model.dtype, tuning):
        bits, _, _, least = key
        if bits:
            likeliest = 1
        elif _covered(tuning, model):
            likeliest = 0
        else:
            likeliest = 2 if least == 9 else 1
        work = partial(_gemm_workloads, model, uses[:LAYERS], (least, min(MOST_TOKENS[least], uses[0].most_tokens)))
        changes: list[Change] = [{"gemms": {key: tile}} for tile in tiles]
        # The default GEMM is a candidate too, since a tile may have come in together with PDL.
        changes.insert(likeliest, {"gemms": {key: None}})
        at_start = likeliest + 1 if likeliest else 0
        yield least, TuningCase(f"{uses[0]}, from {least} tokens", changes, at_start, work)


def _quantised_gemms(use: GemmUse, most: int, tuning: Tuning) -> list[Gemm]:
    """For up to `most` tokens. The likeliest comes first."""
    if most > 64:
        return [DequantGemm(), *MANY_TOKEN_TILES]
    if most > 32:
        return [MANY_TOKEN_TILES[0], DequantGemm()]
    # Tall tiles share each token's load among more rows, if that leaves programs for every multiprocessor.
    tall = use.matrix.rows >= 64 * tuning.sms and (use.matrix.zeros is None or use.matrix.group > 32)
    depths = (512, 256, 1024) if most == 8 else (256, 512)
    sizes = product((32, 16, 64) if tall else (16, 32), depths, (4, 3))
    return [WeightOnlyTile(most, rows, depth, 4, stages) for rows, depth, stages in sizes]


def _gemm_workloads(model: Model, uses: list[GemmUse], counts: tuple[int, int]) -> list[Workload]:
    device, first = model.device, uses[0]
    norm = copied(make_norm(first.matrix.columns), device)

    def workload(tokens: int) -> Workload:
        x = device_noise(tokens, first.matrix.columns, dtype=model.dtype, device=device)
        named = first.fused(norm, x.new_zeros(tokens, model.decoder.head.columns))
        return lambda kernels: [kernels.linear(x, use.matrix, **named).shape for use in uses]

    return [workload(tokens) for tokens in counts]


def _mixer_cases(model: Model, layout: Layout, limits: Capacity, tuning: Tuning, shape: str) -> Iterator[TuningCase]:
    def attention(*batches: tuple[list[RowCase], list[RowCase]]) -> Callable[[], list[Workload]]:
        return lambda: [partial(_call, "attention", [attention_inputs(model, layout, *rows)]) for rows in batches]

    if layout.state_layers:
        deltanet = partial(_deltanet_steps, model, layout, limits.slots)
        rows = min(limits.slots, DELTANET_ROWS[-1])
        if can_replay(layout, tuning):
            most = rows * (1 + layout.max_drafts)
            changes: list[Change] = [{"replay_from": tokens} for tokens in (1, 33, 257) if tokens <= most]
            yield TuningCase(f"DeltaNet on the tensor cores: {shape}, {rows} rows", changes, len(changes), deltanet)
        yield TuningCase(f"DeltaNet's warps: {shape}, {rows} rows", [{"recurrence_warps": 8}], 0, deltanet)
    chunk, rows = min(limits.max_step_tokens, CUDNN_QUERIES), min(limits.slots, 32)
    decode = attention(([RowCase(CONTEXT, 1)] * rows, []), ([RowCase(limits.max_length // 8, 1)], []))
    prefill = attention(([], [RowCase(0, chunk)]), ([], [RowCase(limits.max_length // 32, chunk)]))
    for name, tiles, work in (("decode", DECODE_ATTENTION, decode), ("prefill", PREFILL_ATTENTION, prefill)):
        yield TuningCase(f"{name} attention's tile: {shape}", [{f"{name}_attention": tile} for tile in tiles], 0, work)
    if chunk == CUDNN_QUERIES and limits.max_length >= CUDNN_KEYS + CUDNN_QUERIES:
        changes = [{"long_context": (CUDNN_QUERIES, keys)} for keys in (CUDNN_KEYS, CUDNN_KEYS // 2)]
        work = attention(([], [RowCase(3 * CUDNN_KEYS, CUDNN_QUERIES)]))
        yield TuningCase(f"cuDNN for a far context: {shape}", changes, 1, work, in_graph=False)


def _deltanet_steps(model: Model, layout: Layout, slots: int) -> list[Workload]:
    """With a log that is half full: one token is appended to it, and a row with drafts writes its state back."""
    device, workloads = model.device, list[Workload]()
    layer = copied(make_deltanet(layout), device)
    for rows, count in product({min(rows, slots) for rows in DELTANET_ROWS}, {1, 1 + layout.max_drafts}):
        layers = min(layout.state_layers, DELTANET_ROWS[-1] // rows)  # enough that the states do not stay in L2
        case = bulk_case(
            replace(layout, state_layers=layers),
            model.dtype,
            [RowCase(3, count, layout.max_updates // 2)] * rows,
            [],
            device,
        )
        mixed = device_noise(case.batch.tokens, input_rows(model.config.deltanet), dtype=model.dtype, device=device)
        workloads.append(
            partial(_call, "deltanet", [(mixed, replace(layer, layer=at), *case.parts) for at in range(layers)])
        )
    return workloads


def _call(kernel: str, calls: list[tuple[Any, ...]], kernels: Kernels) -> None:
    for args in calls:
        getattr(kernels, kernel)(*args)
