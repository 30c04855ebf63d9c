"""Gives the model builder its parameters, from a checkpoint or at random."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal, Protocol

import torch
from torch import Tensor

from pagemill.engine.checkpoint.files import check_quantization, is_gguf
from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.models.sizes import Precision, WeightSizes, predicted_sizes, stored_sizes
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.weights.dummy import dummy_vector, fill_dummy
from pagemill.engine.weights.formats import Source, find_source
from pagemill.engine.weights.gguf_shards import GgufShards
from pagemill.engine.weights.layout import Scheme, Slice, row_view, rows_of
from pagemill.engine.weights.leftovers import leftovers, unused_tensors
from pagemill.engine.weights.rounding import GROUP, target_scheme
from pagemill.engine.weights.shards import Shards, Stored
from pagemill.kernels.weights import FP8_BLOCK, MOST_CHAINED, Matrix, MatrixFormat, chained

TARGETS = {None: MatrixFormat.DENSE, "int8": MatrixFormat.INT8, "int4": MatrixFormat.INT4, "fp8": MatrixFormat.FP8}
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# These are DeltaNet's gate projections, which quantised checkpoints leave in 16 bits.
GATES = ("in_proj_a", "in_proj_b")
# These stay in 16 bits, as in the published FP8 checkpoints, since E4M3's 3-bit mantissa would hurt them most.
NOT_IN_FP8 = (*GATES, "embed_tokens", "lm_head", "mtp.fc")


class Overlay(Protocol):
    """Changes some of a checkpoint's parameters while they load. `lora.merger.Merger` is the implementation."""

    def tensor(self, name: str, stored: Tensor) -> Tensor: ...

    def source(self, module: str, rows: int, columns: int, target: Scheme, tp_slice: Slice) -> Source | None:
        """Returns None if the module is unchanged."""


@dataclass(frozen=True)
class Weights:
    """Parameters by their names without a prefix, such as `layers.3.self_attn.q_proj`.

    Without shards they are random.
    """

    _shards: Shards | None
    config: ModelConfig
    _device: torch.device
    _dtype: torch.dtype
    _target: MatrixFormat
    shard: Shard = WHOLE
    overlay: Overlay | None = None

    @property
    def sizes(self) -> WeightSizes:
        """Estimates the size of each part on this rank, without reading any weights."""
        if self._shards is None:
            quantization = next(name for name, target in TARGETS.items() if target is self._target)
            return predicted_sizes(self.config, Precision.of(quantization, self._dtype.itemsize), self.shard.size)

        def loaded_bytes(name: str, stored: Stored) -> int:
            if not (name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype in FLOATS):
                return stored.nbytes
            target = self._target_of(name.removesuffix(".weight"))
            scales = 4 / self.config.hidden_size if target is MatrixFormat.FP8 else 2 / GROUP
            return int(math.prod(stored.shape) * (target.bits / 8 + scales if target.bits else self._dtype.itemsize))

        tensors = {
            name: loaded_bytes(name, stored)
            for name, stored in self._shards.tensors.items()
            if not (self.config.tied_head and name.startswith("lm_head.") and self.has("embed_tokens"))
        }
        return stored_sizes(tensors, self.config.tied_head, self.shard.size)

    def has(self, name: str) -> bool:
        """Returns whether the checkpoint holds this tensor or module."""
        return self._shards is None or any(f"{stored}.".startswith(f"{name}.") for stored in self._shards.tensors)

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Loads a small tensor, as float32."""
        if self._shards is None:
            stored = dummy_vector(name, shape).to(self._device)
        else:
            stored = self._shards.read_floats(self._shards.find(name, shape))
        return self.overlay.tensor(name, stored) if self.overlay else stored

    def floats(self, module: str, rows: int, columns: int, run: range) -> Tensor:
        """Loads a run of a matrix's rows as float32, from any format, and without `--quantization`."""
        exact = replace(self.unquantised(), _dtype=torch.float32)
        source = exact.source(module, rows, columns, Slice([run], range(columns)))
        return exact.stacked(source.scheme, [source]).dense()

    def skip(self, module: str) -> None:
        """Notes that a module has been replaced, so that its tensors are not reported as unused."""
        if shards := self._shards:
            shards.used.update(stored.name for name, stored in shards.tensors.items() if name.startswith(f"{module}."))

    def table(self, name: str, shape: tuple[int, int]) -> Matrix:
        """Loads a tensor whose rows are looked up. It is never quantised."""
        table = self.allocate(Scheme(), *shape)
        if self._shards is None:
            fill_dummy(name, shape, Slice.whole(*shape), table)
        else:
            table.data.copy_(self.vector(name, shape))
        return table

    def matrices(
        self,
        parts: dict[str, int],
        columns: int,
        bias: torch.dtype | None = None,
        slices: dict[str, Slice] | None = None,
    ) -> list[Matrix]:
        """Loads `parts`, which maps modules to their rows. Consecutive modules of one format become one matrix.

        Modules in the block format that differ in layout are chained through `Matrix.tail`. DeltaNet gates that cannot
        be stacked with the quantised modules before them stay in 16 bits, in that matrix's `tail`. `slices` gives the
        slice of each module to load, and defaults to all of it.
        """
        slices = slices or {module: Slice.whole(rows, columns) for module, rows in parts.items()}
        sources = {module: self.source(module, rows, columns, slices[module]) for module, rows in parts.items()}
        if len({source.scheme for source in sources.values()}) > 1:
            for module in parts:
                if module.endswith(GATES):
                    sources[module] = self.unquantised().source(module, parts[module], columns, slices[module])
        matrices: list[Matrix] = []
        for stacked, run in groupby(parts, lambda module: sources[module].scheme):
            modules = list(run)
            matrix = self.stacked(stacked, [sources[module] for module in modules])
            if bias is not None:
                biases = [self._bias(module, parts[module], slices[module]) for module in modules]
                matrix = replace(matrix, bias=torch.cat(biases).to(bias))
            if matrices and bias is None and _can_follow(matrices[-1].chain, matrix, modules):
                matrix = chained([*matrices.pop().chain, matrix])
            matrices.append(matrix)
        return matrices

    def stacked(self, scheme: Scheme, sources: list[Source]) -> Matrix:
        """Concatenates `sources` by rows. If `scheme` has zero points, symmetric sources get the middle value."""
        rows = sum(source.tp_slice.height for source in sources)
        matrix = self.allocate(scheme, rows, len(sources[0].tp_slice.columns))
        if matrix.zeros is not None:
            matrix.zeros.fill_(matrix.middle)
        start = 0
        for source in sources:
            source.fill(row_view(matrix, slice(start, start + source.tp_slice.height)))
            start += source.tp_slice.height
        return matrix

    def unused_warnings(self, fp8_kv: bool) -> list[str]:
        """Returns warnings about the unused parts of the checkpoint. Call it after building the model."""
        return leftovers(self._shards, self._target.bits, fp8_kv) if self._shards else []

    def unused(self) -> list[str]:
        """Returns the names of the tensors that have not been read yet."""
        return unused_tensors(self._shards) if self._shards else []

    @contextmanager
    def beside(self, folder: str, config: ModelConfig) -> Iterator["Weights"]:
        """Opens a second checkpoint with the same options."""
        check_quantization(config.quantization)
        with ExitStack() as resources:
            reader = GgufShards if is_gguf(folder) else Shards
            shards = None if self._shards is None else reader(Path(folder), self._device, resources, self.shard)
            yield Weights(shards, config, self._device, self._dtype, self._target, self.shard)

    def unquantised(self) -> "Weights":
        """Returns the same weights without `--quantization`."""
        return replace(self, _target=MatrixFormat.DENSE)

    def quantised(self, quantization: str | None) -> "Weights":
        """Returns the same weights with another value of `--quantization`."""
        return replace(self, _target=TARGETS[quantization])

    def allocate(self, scheme: Scheme, rows: int, columns: int) -> Matrix:
        return scheme.allocate(rows, columns, self._dtype, self._device)

    def _target_of(self, module: str) -> MatrixFormat:
        spared = self._target is MatrixFormat.FP8 and module.endswith(NOT_IN_FP8)
        return MatrixFormat.DENSE if spared else self._target

    def _bias(self, module: str, rows: int, tp_slice: Slice) -> Tensor:
        """Loads this rank's part of a bias.

        The ranks' partial results are summed, so only the rank with the first columns gets a nonzero bias.
        """
        bias = rows_of(self.vector(f"{module}.bias", (rows,)), tp_slice.rows)
        return bias if tp_slice.columns.start == 0 else torch.zeros_like(bias)

    def source(self, module: str, rows: int, columns: int, tp_slice: Slice) -> Source:
        target = target_scheme(self._target_of(module), len(tp_slice.columns))
        if self.overlay and (changed := self.overlay.source(module, rows, columns, target, tp_slice)):
            return changed
        if self._shards is None:
            in_blocks = target.format is MatrixFormat.FP8 and (self.config.quantization or {}).get("weight_block_size")
            if in_blocks and tp_slice.height % FP8_BLOCK == len(tp_slice.columns) % FP8_BLOCK == 0:
                target = Scheme(MatrixFormat.FP8, FP8_BLOCK, block_rows=FP8_BLOCK)
            return Source(target, tp_slice, partial(fill_dummy, module, (rows, columns), tp_slice))
        if module == "embed_tokens" and self.config.tied_head and not self.has(module) and self.has("lm_head"):
            # An exported checkpoint may keep either of two tied tensors.
            module = "lm_head"
        if isinstance(self._shards, GgufShards):
            return self._shards.source(module, rows, columns, target, tp_slice)
        return find_source(self._shards, self.config.quantization or {}, module, rows, columns, target, tp_slice)


@contextmanager
def open_weights(
    folder: str | Path,
    config: ModelConfig,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
    quantization: Literal["int8", "int4", "fp8"] | None = None,
    dummy: bool = False,
    shard: Shard = WHOLE,
) -> Iterator[Weights]:
    """Checks every file's header, and keeps the files open. `quantization` applies to modules not yet quantised."""
    check_quantization(config.quantization)
    device = torch.device(device)
    if dummy and (config.quantization or {}).get("quant_method") == "fp8":
        quantization = quantization or "fp8"
    with ExitStack() as resources:
        reader = GgufShards if is_gguf(folder) else Shards
        shards = None if dummy else reader(Path(folder), device, resources, shard)
        if shards and config.tied_head and _has_own_head(shards):
            config = replace(config, tied_head=False)
        if shards and config.experts and (router := shards.tensors.get("mtp.layers.0.mlp.gate.weight")):
            # Pruning with REAP lowers the config's number of experts, but leaves all those of the MTP head.
            config = replace(config, mtp_blocks=(config.attention, replace(config.experts, count=router.shape[0])))
        yield Weights(shards, config, device, dtype, TARGETS[quantization], shard)


def _can_follow(chain: Sequence[Matrix], tail: Matrix, modules: list[str]) -> bool:
    """Returns whether `tail`, which holds `modules`, can be the tail of the chain's last matrix."""
    last = chain[-1]
    if tail.quantised:
        return last.format is tail.format is MatrixFormat.BLOCKS and len(chain) < MOST_CHAINED
    return last.quantised and all(module.endswith(GATES) for module in modules)


def _has_own_head(shards: Shards) -> bool:
    """Detects an `lm_head` that differs from the embedding, which a merged adapter can leave in a "tied" model."""
    head, embedding = (
        {name.partition(".")[2]: stored for name, stored in shards.tensors.items() if name.startswith(module)}
        for module in ("lm_head.", "embed_tokens.")
    )
    if not head or not embedding:
        return False
    return head.keys() != embedding.keys() or not all(shards.equal(embedding[key], head[key]) for key in head)
