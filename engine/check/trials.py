"""One small call of each kernel, in the very variants that a model launches, to be compared with the reference.

The inputs are seeded noise, not the model's weights, so a trial's error is nearly the same on every machine.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.check.cases import (
    Case,
    RowCase,
    copied,
    make_attention,
    make_case,
    make_deltanet,
    make_matrix,
    make_norm,
    noise,
)
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import AttentionBlock, Block, DeltaNetBlock, Linear, MlpBlock
from pagemill.kernels.batch import FROM_SEAT
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.reference.deltanet import State
from pagemill.kernels.reference.rows import real_rows, saved_hidden
from pagemill.kernels.weights import Attention, Matrix
from pagemill.scheduler.plan import SchedulerConfig

CPU = torch.device("cpu")
# Of a value's own size plus the typical size: about five times what right kernels show with a GPU's rounding.
TOLERANCE = {torch.bfloat16: 0.12, torch.float16: 0.03, torch.float32: 1e-3}
# Temperature, top_p, min_p, three penalties, and top_k: between them, every branch of the sampling kernels.
SETTINGS = [(0, 1, 0, 0, 0, 1, 0), (1, 0.95, 0, 1.5, 0.1, 1.1, 20), (0.8, 0.5, 0.01, 0, 0, 1, 0)]


@dataclass(frozen=True)
class Trial:
    kernel: str  # a method of `Kernels`
    label: str
    args: tuple[Any, ...]  # on the CPU
    named: dict[str, Any] = field(default_factory=dict)
    effects: Callable[..., list[Tensor]] = lambda result, *args: [result]  # what to compare after the call

    def call(self, kernels: Kernels, device: torch.device) -> tuple[Any, ...]:
        args, named = copied(self.args, device), {name: copied(value, device) for name, value in self.named.items()}
        return getattr(kernels, self.kernel)(*args, **named), *args

    def error(self, kernels: Kernels, device: torch.device) -> float:
        found = self.effects(*copied(self.call(kernels, device), CPU))
        wanted = self.effects(*self.call(ReferenceKernels(), CPU))
        return max(relative_error(*pair) for pair in zip(found, wanted, strict=True))


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """Integers must be equal. A NaN, which is what a pool holds where nothing was written, must stay one."""
    if not wanted.is_floating_point():
        return 0.0 if torch.equal(found, wanted) else math.inf
    if found.shape != wanted.shape or not torch.equal(found.isnan(), wanted.isnan()):
        return math.inf
    written = ~wanted.isnan()
    found, wanted = found[written].float(), wanted[written].float()
    errors = (found - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt() + 1e-30)
    return float(errors.max()) if len(errors) else 0.0


@dataclass(frozen=True)
class Use:
    """What picks the variant of a product, apart from the number of tokens."""

    rows: int  # a few, which divide by 16 as the real ones do
    columns: int
    bits: int
    group: int
    zeros: bool
    bias: bool
    role: str  # "plain", "norm", "swiglu" (after a norm) or "add"

    @staticmethod
    def of(matrix: Matrix, role: str) -> "Use":
        zeros, bias = matrix.zeros is not None, matrix.bias is not None
        return Use(32 + matrix.rows % 32, matrix.columns, matrix.bits, matrix.group, zeros, bias, role)

    def matrix(self, dtype: torch.dtype) -> Matrix:
        return make_matrix(self.rows, self.columns, dtype, self.bits, self.group, self.zeros, self.bias)

    def __str__(self) -> str:
        return f"{f'int{self.bits}' if self.bits else 'unquantised'}, {self.columns} columns, {self.role}"


def uses_of(model: Decoder, limits: SchedulerConfig) -> dict[Use, int]:
    """With the most tokens that each can meet."""
    linears, mtp = [], model.mtp
    blocks: list[Block] = [*model.blocks, mtp.attention, mtp.mlp] if mtp else model.blocks
    for block in blocks:
        if isinstance(block, MlpBlock):
            linears += [(block.gate_up, "swiglu"), (block.down, "add")]
        else:
            linears += [(block.project if isinstance(block, DeltaNetBlock) else block.qkv, "norm"), (block.out, "add")]
    linears += [(Linear([model.head]), "plain"), *([(mtp.fc, "plain"), (mtp.kv, "norm")] if mtp else [])]
    uses = {Use.of(mtp.head, "plain"): limits.seats} if mtp else {}
    for linear, role in linears:
        for part in linear.parts:
            uses[Use.of(part, role if len(linear.parts) == 1 else "norm")] = limits.max_step_tokens
    return uses


def linear_trials(uses: dict[Use, int], row_counts: tuple[int, ...], dtype: torch.dtype) -> Iterator[Trial]:
    for use, most in uses.items():
        matrix, norm = use.matrix(dtype), make_norm(use.columns)
        counts = [tokens for tokens in row_counts if tokens <= most]
        x = noise(max(counts), use.columns, dtype=dtype)
        for tokens in counts:
            named: dict[str, dict[str, Any]] = {
                "plain": {},
                "norm": {"norm": norm},
                "swiglu": {"norm": norm, "swiglu": True},
                "add": {"add_to": noise(tokens, use.rows, seed=1, dtype=dtype)},
            }
            yield Trial("linear", f"{use}, {tokens} tokens", (x[:tokens], matrix), named[use.role])


def embed_trial(use: Use, dtype: torch.dtype) -> Trial:
    return Trial("embed", str(use), (torch.tensor([31, 0, 7], dtype=torch.int32), use.matrix(dtype), dtype))


def model_trials(
    model: Decoder, layout: Layout, limits: SchedulerConfig, row_counts: tuple[int, ...], dtype: torch.dtype
) -> Iterator[Trial]:
    width = model.embedding.columns
    yield embed_trial(Use.of(model.embedding, "plain"), dtype)
    yield Trial("norm", "", (noise(3, width, dtype=dtype), make_norm(width)))
    yield from linear_trials(uses_of(model, limits), row_counts, dtype)

    # No variant depends on the number of DeltaNet layers, and one layer's state is quick to make.
    layout = replace(layout, state_layers=min(layout.state_layers, 1))
    generation = [RowCase(140, 1 + layout.max_drafts, layout.log), RowCase(0, 0), RowCase(2, 1)]
    case = make_case(layout, dtype, generation, [RowCase(0, 67), RowCase(60, 5)], padding=2, vocab=model.head.rows)
    for seat, (*knobs, top_k) in zip(case.batch.seat[[2, 3, 4]].tolist(), SETTINGS):
        case.seats.knobs[seat], case.seats.top_k[seat] = torch.tensor(knobs), top_k
    attention = next(block.attention for block in model.blocks if isinstance(block, AttentionBlock))
    yield from _attention_trials(attention, case)
    if model.mtp:
        yield from _attention_trials(model.mtp.kv_only, case)
        hidden, norms = noise(2, case.batch.tokens, width, dtype=dtype), (make_norm(width), make_norm(width, 1))
        yield Trial("mtp_input", "", (*hidden, norms, *_parts(case)), effects=_real_tokens)
    if layout.state_layers:
        columns = 2 * (layout.key_heads + layout.value_heads) * layout.state_dim + 2 * layout.value_heads
        mixed = noise(case.batch.tokens, columns, dtype=dtype)
        yield Trial("deltanet", "", (mixed, make_deltanet(layout), *_parts(case)), effects=_outputs_and_states)
    yield from _step_trials(case, width)


def _attention_trials(like: Attention, case: Case) -> Iterator[Trial]:
    layout = case.pool.layout
    layer = make_attention(layout, like.heads, like.rotary.shape[2], like.gated, like.key_norm is not None)
    columns = ((1 + like.gated) * like.heads + 2 * layout.kv_heads) * layout.head_dim
    qkv = noise(case.batch.tokens, columns, dtype=case.pool.data.dtype)
    prologue = Trial("attention_prologue", f"{like.heads} heads", (qkv, layer, *_parts(case)), effects=_outputs_and_kv)
    yield prologue
    if like.heads:
        yield Trial("attention", "", prologue.call(ReferenceKernels(), CPU), effects=_real_tokens)


def _step_trials(case: Case, width: int) -> Iterator[Trial]:
    batch, seats, pool = _parts(case)
    unknown = copied(batch)
    unknown.start[0] = unknown.token[0] = FROM_SEAT
    unknown.position.fill_(7)
    yield Trial("begin_step", "", (unknown, seats), effects=lambda _, b, __: [b.start, b.token, b.position])

    vocab = seats.seen.shape[1]
    picks = torch.cat(((batch.offset + batch.count - 1)[2:], torch.tensor([-1], dtype=torch.int32)))
    logits = (3 * noise(len(picks), vocab)).to(pool.data.dtype)
    yield Trial("sample", "", (logits, picks, batch, seats, max(vocab - 3, 1)))

    sampled = batch.token[1 : int(batch.pick[-1]) + 2].clone()  # every draft is right, but for the second
    sampled[1] += 1
    hidden = noise(batch.tokens, width, dtype=pool.data.dtype)
    yield Trial("end_step", "", (sampled, hidden, *_parts(case)), effects=_seats_after)
    pairs = seats.kv_blocks[int(batch.seat[0]), :2].clone()[None]
    yield Trial("copy_blocks", "", (pairs, pool), effects=lambda _, __, after: [after.data.view(torch.int32)])


def _parts(case: Case) -> tuple[Any, ...]:
    return case.batch, case.seats, case.pool


def _real_tokens(result: Tensor, *args: Any) -> list[Tensor]:
    return [result[args[-3].row >= 0]]


def _outputs_and_kv(result: Tensor, *args: Any) -> list[Tensor]:
    layer, _, seats, pool = args[-4:]
    return [*_real_tokens(result, *args), pool.kv[:, layer.layer][seats.kv_blocks.unique()]]


def _outputs_and_states(result: Tensor, *args: Any) -> list[Tensor]:
    batch, seats, pool = args[-3:]
    states = [State(0, row.seat, seats, pool) for row in real_rows(batch)]
    parts = [part for state in states for part in (state.matrix, state.ring, state.log, state.decays)]
    return _real_tokens(result, *args) + parts


def _seats_after(_: None, sampled: Tensor, __: Tensor, batch: Any, seats: Any, pool: Any) -> list[Tensor]:
    hidden = [saved_hidden(row.seat, seats, pool) for row in real_rows(batch) if pool.layout.hidden]
    return [sampled, seats.length, seats.token, seats.logged, seats.seen, *hidden]
