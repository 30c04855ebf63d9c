"""What the models ask for their parameters."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from pagemill.engine.checkpoint.files import check_quantization
from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.weights.dummy import dummy_vector, fill_dummy
from pagemill.engine.weights.formats import Source, find_source
from pagemill.engine.weights.layout import Scheme, Slice, row_view, rows_of
from pagemill.engine.weights.leftovers import leftovers
from pagemill.engine.weights.rounding import GROUP, rounded_format
from pagemill.engine.weights.shards import Shards
from pagemill.kernels.weights import FP8_BLOCK, Matrix, MatrixFormat

TARGETS = {None: MatrixFormat.DENSE, "int8": MatrixFormat.INT8, "int4": MatrixFormat.INT4, "fp8": MatrixFormat.FP8}
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
GATES = ("in_proj_a", "in_proj_b")  # DeltaNet's, which quantised checkpoints leave in 16 bits
# As in the published checkpoints: E4M3 has three bits of mantissa, and these are where its error would count most.
SPARED_BY_FP8 = (*GATES, "embed_tokens", "lm_head", "mtp.fc")


class Weights:
    """Parameters by their text-only names, such as `layers.3.self_attn.q_proj`. Without shards they are random."""

    def __init__(
        self,
        shards: Shards | None,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        target: MatrixFormat,
        shard: Shard = WHOLE,
    ) -> None:
        self._shards, self.config, self.shard = shards, config, shard
        self._device, self._dtype, self._target = device, dtype, target

    @property
    def nbytes(self) -> int:
        """About what the whole model will take, on all ranks together, known before any of it is read."""

        def each(module: str) -> float:
            target = self._target_of(module)
            scales = 4 / self.config.hidden_size if target is MatrixFormat.FP8 else 2 / GROUP
            return target.bits / 8 + scales if target.bits else self._dtype.itemsize

        if self._shards is None:
            config = self.config
            embeddings = (2 - config.tied_head) * config.vocab_size * config.hidden_size
            layers = config.layer_parameters + config.unchosen_parameters + config.mtp_parameters
            return int(layers * each("layers") + embeddings * each("lm_head"))
        return sum(
            int(math.prod(stored.shape) * each(name.removesuffix(".weight")))
            if name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype in FLOATS
            else stored.nbytes
            for name, stored in self._shards.tensors.items()
            if not (self.config.tied_head and name.startswith("lm_head.") and self.has("embed_tokens"))
        )

    def has(self, name: str) -> bool:
        """Whether the checkpoint holds this tensor or module."""
        return self._shards is None or any(f"{stored}.".startswith(f"{name}.") for stored in self._shards.tensors)

    def vector(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A small tensor, in float32."""
        if self._shards is None:
            return dummy_vector(name, shape).to(self._device)
        return self._shards.read(self._shards.find(name, shape)).float()

    def matrices(
        self,
        parts: dict[str, int],
        columns: int,
        *,
        bias: torch.dtype | None = None,
        cuts: dict[str, Slice] | None = None,
    ) -> list[Matrix]:
        """The modules in `parts`, each with its number of rows, stacked: one matrix for each run of one format.

        Gates that do not stack with the quantised modules before them stay in 16 bits, as that matrix's tail.
        `cuts` has the part of each module that is loaded, if not all.
        """
        cuts = cuts or {module: Slice.whole(rows, columns) for module, rows in parts.items()}
        sources = {module: self.source(module, rows, columns, cuts[module]) for module, rows in parts.items()}
        if len({source.scheme for source in sources.values()}) > 1:
            gates = [module for module in parts if module.endswith(GATES)]
            sources |= {
                module: self.unrounded().source(module, parts[module], columns, cuts[module]) for module in gates
            }
        matrices: list[Matrix] = []
        for stacked, run in groupby(parts, lambda module: sources[module].scheme):
            modules = list(run)
            matrix = self.stacked(stacked, [sources[module] for module in modules])
            if bias is not None:
                biases = [self._bias(module, parts[module], cuts[module]) for module in modules]
                matrix = replace(matrix, bias=torch.cat(biases).to(bias))
            if matrices and not matrix.bits and bias is None and all(module.endswith(GATES) for module in modules):
                matrix = replace(matrices.pop(), tail=matrix)
            matrices.append(matrix)
        return matrices

    def stacked(self, scheme: Scheme, sources: list[Source]) -> Matrix:
        """Sources without zeros may lie in a scheme with them."""
        matrix = self.allocate(scheme, sum(source.cut.height for source in sources), len(sources[0].cut.columns))
        if matrix.zeros is not None:
            matrix.zeros.fill_(matrix.middle)
        start = 0
        for source in sources:
            source.fill(row_view(matrix, slice(start, start + source.cut.height)))
            start += source.cut.height
        return matrix

    def passed_over(self, fp8_kv: bool) -> list[str]:
        """Once the model is built: warnings about what the checkpoint holds and it does not."""
        return leftovers(self._shards, self._target.bits, fp8_kv) if self._shards else []

    def unrounded(self) -> "Weights":
        """The same weights, which `--quantization` leaves alone."""
        return Weights(self._shards, self.config, self._device, self._dtype, MatrixFormat.DENSE, self.shard)

    def allocate(self, scheme: Scheme, rows: int, columns: int) -> Matrix:
        return scheme.allocate(rows, columns, self._dtype, self._device)

    def _target_of(self, module: str) -> MatrixFormat:
        spared = self._target is MatrixFormat.FP8 and module.endswith(SPARED_BY_FP8)
        return MatrixFormat.DENSE if spared else self._target

    def _bias(self, module: str, rows: int, cut: Slice) -> Tensor:
        """Products over the runs of columns are added up, so only the first has the bias."""
        return rows_of(self.vector(f"{module}.bias", (rows,)), cut.rows) * (cut.columns.start == 0)

    def source(self, module: str, rows: int, columns: int, cut: Slice) -> Source:
        target = rounded_format(self._target_of(module), len(cut.columns))
        if self._shards is None:
            in_blocks = target.format is MatrixFormat.FP8 and (self.config.quantization or {}).get("weight_block_size")
            if in_blocks and cut.height % FP8_BLOCK == len(cut.columns) % FP8_BLOCK == 0:
                target = Scheme(MatrixFormat.FP8, FP8_BLOCK, block_rows=FP8_BLOCK)
            return Source(target, cut, partial(fill_dummy, module, (rows, columns), cut))
        if module == "embed_tokens" and self.config.tied_head and not self.has(module) and self.has("lm_head"):
            module = "lm_head"  # an export keeps either of two tied tensors
        return find_source(self._shards, self.config.quantization or {}, module, rows, columns, target, cut)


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
    """Check every shard's header, and keep the files open. `quantization` applies to what is not yet quantised."""
    check_quantization(config.quantization)
    device = torch.device(device)
    if dummy and (config.quantization or {}).get("quant_method") == "fp8":
        quantization = quantization or "fp8"
    with ExitStack() as resources:
        shards = None if dummy else Shards(Path(folder), device, resources, shard)
        if shards and config.tied_head and _has_own_head(shards):
            config = replace(config, tied_head=False)
        yield Weights(shards, config, device, dtype, TARGETS[quantization], shard)


def _has_own_head(shards: Shards) -> bool:
    """A merged adapter may have trained one, and left the config as it was. A mere copy of the embedding is not one."""
    head, embedding = (
        {name.partition(".")[2]: stored for name, stored in shards.tensors.items() if name.startswith(module)}
        for module in ("lm_head.", "embed_tokens.")
    )
    if not head or not embedding:
        return False
    return head.keys() != embedding.keys() or not all(shards.equal(embedding[key], head[key]) for key in head)
