"""The autotuning cases: which kernels and tiles are candidates, and the work on which they are timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch

from pagemill.engine.model import Model
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.models.spec import input_rows
from pagemill.engine.spec_decode.head import DraftHead
from pagemill.engine.tuning.selftest import cases
from pagemill.engine.tuning.selftest.cases import RowCase, attention_inputs, bulk_case, copied, device_noise
from pagemill.engine.tuning.selftest.gemms import GemmUse, uses_of
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton.deltanet_replay import NARROW_TOKENS, replay_obstacle
from pagemill.kernels.triton.fp8_gemm import has_scaled_mm
from pagemill.kernels.triton.linear import takes_fp8_arithmetic
from pagemill.kernels.triton.tiles import AttentionTile, DequantGemm, Fp8Tile, Gemm, GemmTile, ScaledMm, WeightOnlyTile
from pagemill.kernels.triton.token_ranges import GEMM_STEPS, LEAST_PDL_TOKENS, LEAST_TOKENS, PDL_STEPS, pdl_range
from pagemill.kernels.triton.tuning import MEASURED, USUAL_ROW_TOKENS, GemmKey, Tuning, gemm_key

# A change is an argument for `Tuning.changed`.
Change = dict[str, Any]
Workload = Callable[[Kernels], object]

# A timing cycles through the matrices of this many layers, so that none stays in L2.
LAYERS = 6
CONTEXT = 320
# Tiles for long drafts are candidates for batches of up to these numbers of tokens. Each ends a range of GEMM_STEPS.
WIDE_UNTIL = (32, 256)
WIDE_CONTEXT = 4096
DELTANET_ROWS = (1, 16, 128)
# This maps the lowest token count of each range to its highest. A GEMM is timed at both.
MOST_TOKENS = dict(zip(LEAST_TOKENS, (*GEMM_STEPS, 2048)))
# These are for 16-bit weights, keyed by the lowest token count of each range. From 64 tokens, no tile beat cuBLAS by
# over 2% on an H100.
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
# Each range of token counts is timed at these sizes.
PDL_TOKENS = dict(zip(LEAST_PDL_TOKENS, ((1, 16), (64, 256), (512, 2048))))


@dataclass(frozen=True)
class TuningCase:
    name: str  # The winner is cached under this name, so it has every size that the result depends on.
    candidates: list[Change]
    at_start: int  # Startup times this many of the candidates. `pagemill check --tune` times them all.
    # The workloads are built only when they are needed, since they hold memory.
    workloads: Callable[[], list[Workload]]
    in_graph: bool = True

    @property
    def title(self) -> str:
        return self.name.partition(":")[0]


def described(change: Change) -> str:
    parts: list[str] = []
    for name, value in change.items():
        if name == "gemms":
            parts += dict.fromkeys(str(gemm or "the default GEMM") for gemm in value.values() or [None])
        elif name == "pdl_ranges":
            parts.append("PDL")
        else:
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def measured(tuning: Tuning, model: Model) -> Tuning:
    """Applies the GPU's entry in `MEASURED`, if any. Its tiles are valid only with PDL, and for the measured shapes."""
    table = MEASURED.get((tuning.capability, tuning.sms))
    if table is None or not tuning.has_pdl:
        return tuning
    gemms = table.gemms if _covered(tuning, model) else {}
    return tuning.changed({"pdl_ranges": table.pdl_ranges, "gemms": gemms})


def rounds_for(model: Model, layout: Layout, limits: Capacity, tuning: Tuning) -> list[list[TuningCase]]:
    """Groups the cases into rounds, most important first. A round's winners change what the next has to compile."""
    state = f"state {layout.value_heads} x {layout.state_dim} in {layout.state_item_bytes} bytes"
    heads = f"heads {model.config.attention.heads}/{layout.kv_heads} x {layout.head_dim}, FP8 KV {layout.fp8_kv}"
    shape = f"{heads}, {state}, updates {layout.max_updates}, drafts {layout.max_drafts}"
    gemms = list(_gemm_cases(model, limits, tuning))
    # The GEMMs of one stream, with its drafts, come first.
    few = [case for least, case in gemms if least <= 1 + layout.max_drafts]
    many = [case for least, case in gemms if least > 1 + layout.max_drafts]
    kernels = [*few, *_mixer_cases(model, layout, limits, tuning, shape), *many]
    if not tuning.has_pdl:
        return [kernels]

    # The first GEMM is the output head's, which the forward passes timed below do not run.
    _, *uses = uses_of(replace(model, drafters={}, draft_head=DraftHead()), limits)
    step = f"{uses[-1]}, {shape}{', with adapters' if model.lora_slots else ''}"

    def pdl_case(least: int, title: str, candidates: list[Change]) -> TuningCase:
        counts = sorted({min(tokens, limits.max_step_tokens) for tokens in PDL_TOKENS[least]})
        name = f"steps from {least} tokens{title}: {step}, {counts}"
        return TuningCase(name, candidates, len(candidates), partial(_steps, model, layout, limits, counts))

    # PDL applies to our own GEMMs but not to cuBLAS's, so a tile and PDL may be faster together even if neither is
    # faster alone.
    first = []
    if 1 not in tuning.pdl_ranges:
        likeliest = {key: tiles[0] for key, tiles, _ in gemm_candidates(uses, model.dtype, tuning)}
        small = {key: gemm for key, gemm in likeliest.items() if pdl_range(key[3]) == 1}
        first.append(pdl_case(1, "", [{"pdl_ranges": (1,), "gemms": small}, {"pdl_ranges": (1,)}]))
    ranges = [least for least in LEAST_PDL_TOKENS if least <= limits.max_step_tokens]
    last = [pdl_case(least, " with the chosen GEMMs", [{"pdl_ranges": (least,)}]) for least in ranges]
    return [first, kernels, last]


def with_candidates(tuning: Tuning, model: Model, layout: Layout, limits: Capacity) -> Tuning:
    """Applies the likeliest candidate of each case that startup times, so that checks cover what it may choose.

    PDL stays off for the largest steps, so that kernels are met both with and without it.
    """
    tuning = measured(tuning, model)
    for case in chain.from_iterable(rounds_for(model, layout, limits, tuning)):
        if case.at_start:
            tuning = tuning.changed(case.candidates[0])
    return replace(tuning, pdl_ranges=tuning.pdl_ranges - {LEAST_PDL_TOKENS[-1]})


def _covered(tuning: Tuning, model: Model) -> bool:
    """Returns whether `MEASURED` has tiles for this card and this model's shapes."""
    table, columns = MEASURED.get((tuning.capability, tuning.sms)), {matrix.columns for matrix in model.matrices}
    return table is not None and tuning.has_pdl and set(table.columns) <= columns


def _steps(model: Model, layout: Layout, limits: Capacity, counts: list[int]) -> list[Workload]:
    """Returns a forward pass for each number of tokens. Small ones decode, and large ones are mostly a prompt."""
    abridged = model.abridged()

    def workload(tokens: int) -> Workload:
        # Each row needs the memory of a whole recurrent state.
        rows = min(tokens if tokens <= PDL_STEPS[0] else 4, limits.slots)
        prompt = min(tokens - rows, limits.max_length)
        decode, prompts = [RowCase(1, 1)] * rows, [RowCase(0, prompt)] if prompt else []
        case = bulk_case(layout, model.dtype, decode, prompts, model.device, tokens - rows - prompt)
        case.batch.token.remainder_(model.decoder.embedding.rows)
        return lambda kernels: abridged(ForwardContext(kernels, *case.parts))

    return [workload(tokens) for tokens in counts]


def gemm_candidates(
    uses: list[GemmUse], dtype: torch.dtype, tuning: Tuning
) -> Iterator[tuple[GemmKey, list[Gemm], list[GemmUse]]]:
    """Yields each key that has candidates, its candidates with the likeliest first, and the uses that share it."""
    for least, most in MOST_TOKENS.items():
        sharing: dict[GemmKey, list[GemmUse]] = {}
        for use in uses:
            if least <= use.most_tokens:
                sharing.setdefault(gemm_key(use.matrix.format, use.role, use.matrix.columns, least), []).append(use)
        for key, shared in sharing.items():
            if all(takes_fp8_arithmetic(use.matrix, least, dtype, tuning) for use in shared):
                scaled_mm = [ScaledMm()] if all(has_scaled_mm(use.matrix, dtype, tuning) for use in shared) else []
                yield key, [*scaled_mm, DequantGemm(), *FP8_TILES], shared
            elif shared[0].matrix.layout:
                yield key, _block_gemms(shared[0], most, tuning), shared
            elif shared[0].matrix.quantised:
                yield key, _quantised_gemms(shared[0], most, tuning), shared
            elif least in TILES:
                yield key, TILES[least], shared


def _gemm_cases(model: Model, limits: Capacity, tuning: Tuning) -> Iterator[tuple[int, TuningCase]]:
    """Yields each GEMM's autotuning case, with the lowest token count of the range that it covers."""
    for key, tiles, uses in gemm_candidates(uses_of(model, limits), model.dtype, tuning):
        least = key[3]
        # `likeliest` is the number of tiles that are timed at startup.
        if uses[0].matrix.quantised:
            likeliest = 1
        elif _covered(tuning, model) and key[2] in MEASURED[tuning.capability, tuning.sms].columns:
            likeliest = 0
        else:
            likeliest = 2 if least == 9 else 1
        work = partial(_gemm_workloads, model, uses[:LAYERS], (least, min(MOST_TOKENS[least], uses[0].most_tokens)))
        changes: list[Change] = [{"gemms": {key: tile}} for tile in tiles]
        # The default GEMM is a candidate too, since an earlier round may have chosen a tile together with PDL.
        changes.insert(likeliest, {"gemms": {key: None}})
        at_start = likeliest + 1 if likeliest else 0
        yield least, TuningCase(f"{uses[0]}, from {least} tokens", changes, at_start, work)


def _block_gemms(use: GemmUse, most: int, tuning: Tuning) -> list[Gemm]:
    """Returns the block format's candidates besides its default. A winner serves every layout, so all of them fit."""
    default = tuning.block_gemm(most, 2, use.role == "add")
    gemms: list[Gemm] = [DequantGemm(), *MANY_TOKEN_TILES[::-1]]
    if isinstance(default, WeightOnlyTile):
        sizes = product((16, 32) if default.rows == 32 else (32, 16), (512, 256) if most == 8 else (256,), (3, 4))
        gemms = [replace(default, rows=rows, depth=depth, stages=stages) for rows, depth, stages in sizes]
    elif most <= 64:
        gemms = [GemmTile(64, 32, 128, 1, 4, 3), MANY_TOKEN_TILES[0]]
    return [gemm for gemm in gemms if gemm != default]


def _quantised_gemms(use: GemmUse, most: int, tuning: Tuning) -> list[Gemm]:
    """Returns the candidates for up to `most` tokens, with the likeliest first."""
    if most > 64:
        return [DequantGemm(), *MANY_TOKEN_TILES]
    if most > 32:
        return [MANY_TOKEN_TILES[0], DequantGemm()]
    # A tile of more rows reuses each loaded token more, but is faster only if every SM still gets a program.
    tall = use.matrix.rows >= 64 * tuning.sms and (use.matrix.zeros is None or use.matrix.group > 32)
    depths = (512, 256, 1024) if most == 8 else (256, 512)
    sizes = product((32, 16, 64) if tall else (16, 32), depths, (4, 3))
    return [WeightOnlyTile(most, rows, depth, 4, stages) for rows, depth, stages in sizes]


def _gemm_workloads(model: Model, uses: list[GemmUse], counts: tuple[int, int]) -> list[Workload]:
    device, first = model.device, uses[0]
    norm = copied(cases.make_norm(first.matrix.columns), device)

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
        if not replay_obstacle(layout, tuning):
            most = rows * (1 + layout.max_drafts)
            changes: list[Change] = [{"replay_from": tokens} for tokens in (1, 33, 257) if tokens <= most]
            yield TuningCase(f"DeltaNet on the tensor cores: {shape}, {rows} rows", changes, len(changes), deltanet)
            if layout.max_drafts >= NARROW_TOKENS:
                few = partial(_deltanet_steps, model, layout, min(limits.slots, 2))
                yield TuningCase(f"DeltaNet for long drafts: {shape}", [{"wide_replay_until": WIDE_UNTIL[0]}], 1, few)
        yield TuningCase(f"DeltaNet's warps: {shape}, {rows} rows", [{"recurrence_warps": 8}], 0, deltanet)
    if layout.max_drafts >= USUAL_ROW_TOKENS:
        context, full = min(limits.max_length // 2, WIDE_CONTEXT), 1 + layout.max_drafts
        sizes = product({1, min(limits.slots, 8)}, (1, full))
        work = attention(*(([RowCase(context, count)] * rows, []) for rows, count in sizes))
        changes = [{"wide_attention_until": tokens} for tokens in WIDE_UNTIL]
        yield TuningCase(f"attention for long drafts: {shape}", changes, len(changes), work)
    chunk, rows = min(limits.max_step_tokens, CUDNN_QUERIES), min(limits.slots, 32)
    decode = attention(([RowCase(CONTEXT, 1)] * rows, []), ([RowCase(limits.max_length // 8, 1)], []))
    prefill = attention(([], [RowCase(0, chunk)]), ([], [RowCase(limits.max_length // 32, chunk)]))
    for name, tiles, work in (("decode", DECODE_ATTENTION, decode), ("prefill", PREFILL_ATTENTION, prefill)):
        yield TuningCase(f"{name} attention's tile: {shape}", [{f"{name}_attention": tile} for tile in tiles], 0, work)
    if chunk == CUDNN_QUERIES and limits.max_length >= CUDNN_KEYS + CUDNN_QUERIES:
        changes = [{"long_context": (CUDNN_QUERIES, keys)} for keys in (CUDNN_KEYS, CUDNN_KEYS // 2)]
        work = attention(([], [RowCase(3 * CUDNN_KEYS, CUDNN_QUERIES)]))
        yield TuningCase(f"cuDNN for a long context: {shape}", changes, 1, work, in_graph=False)


def _deltanet_steps(model: Model, layout: Layout, slots: int) -> list[Workload]:
    """Builds the workloads on which DeltaNet's decode kernels are timed.

    The update buffer starts half full, so one token is appended to it, and a row with drafts writes back.
    """
    device, workloads = model.device, list[Workload]()
    layer = copied(cases.make_deltanet(layout), device)
    for rows, count in product({min(rows, slots) for rows in DELTANET_ROWS}, {1, 1 + layout.max_drafts}):
        # There are enough layers that the states do not stay in L2.
        layers = min(layout.state_layers, DELTANET_ROWS[-1] // rows)
        decode = [RowCase(3, count, layout.max_updates // 2)] * rows
        case = bulk_case(replace(layout, state_layers=layers), model.dtype, decode, [], device)
        mixed = device_noise(case.batch.tokens, input_rows(model.config.deltanet), dtype=model.dtype, device=device)
        calls = [(mixed, replace(layer, layer=at), *case.parts) for at in range(layers)]
        workloads.append(partial(_call, "deltanet", calls))
    return workloads


def _call(kernel: str, calls: list[tuple[Any, ...]], kernels: Kernels) -> None:
    for args in calls:
        getattr(kernels, kernel)(*args)
