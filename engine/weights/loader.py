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
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.weights.dummy import dummy_vector, fill_dummy
from pagemill.engine.weights.formats import Source, find_source
from pagemill.engine.weights.layout import Scheme, row_view
from pagemill.engine.weights.leftovers import leftovers
from pagemill.engine.weights.rounding import GROUP, rounded_format
from pagemill.engine.weights.shards import Shards
from pagemill.kernels.weights import Matrix

BITS = {None: 0, "int8": 8, "int4": 4}


class Weights:
    """Parameters by their text-only names, such as `layers.3.self_attn.q_proj`. Without shards they are random."""

    def __init__(
        self, shards: Shards | None, config: ModelConfig, device: torch.device, dtype: torch.dtype, bits: int
    ) -> None:
        self._shards, self.config = shards, config
        self._device, self._dtype, self._bits = device, dtype, bits

    @property
    def nbytes(self) -> int:
        """About what the whole model will take on the device, known before any of it is read."""
        each = self._bits / 8 + 2 / GROUP if self._bits else self._dtype.itemsize
        if self._shards is None:
            config = self.config
            embeddings = (2 - config.tied_head) * config.vocab_size * config.width
            return int(
                (config.layer_parameters + config.unchosen_parameters + config.mtp_parameters + embeddings) * each
            )
        return sum(
            int(math.prod(stored.shape) * each)
            if name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype.is_floating_point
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

    def matrices(self, parts: dict[str, int], columns: int, *, bias: torch.dtype | None = None) -> list[Matrix]:
        """The modules in `parts`, each with its number of rows, stacked: one matrix for each run of one format."""
        sources = {module: self.source(module, rows, columns) for module, rows in parts.items()}
        matrices = []
        for stacked, run in groupby(parts, lambda module: sources[module].scheme):
            modules = list(run)
            matrix = stacked.allocate(sum(parts[module] for module in modules), columns, self._dtype, self._device)
            start = 0
            for module in modules:
                sources[module].fill(row_view(matrix, slice(start, start + parts[module])))
                start += parts[module]
            if bias is not None:
                biases = [self.vector(f"{module}.bias", (parts[module],)) for module in modules]
                matrix = replace(matrix, bias=torch.cat(biases).to(bias))
            matrices.append(matrix)
        return matrices

    def passed_over(self) -> list[str]:
        """Once the model is built: warnings about what the checkpoint holds and it does not."""
        return leftovers(self._shards, self._bits) if self._shards else []

    def unrounded(self) -> "Weights":
        """The same weights, which `--quantization` leaves alone."""
        return Weights(self._shards, self.config, self._device, self._dtype, BITS[None])

    def allocate(self, scheme: Scheme, rows: int, columns: int) -> Matrix:
        return scheme.allocate(rows, columns, self._dtype, self._device)

    def source(self, module: str, rows: int, columns: int) -> Source:
        target = rounded_format(self._bits, columns)
        if self._shards is None:
            return Source(target, partial(fill_dummy, module))
        if module == "embed_tokens" and self.config.tied_head and not self.has(module) and self.has("lm_head"):
            module = "lm_head"  # an export keeps either of two tied tensors
        return find_source(self._shards, self.config.quantization or {}, module, rows, columns, target)


@contextmanager
def open_weights(
    folder: str | Path,
    config: ModelConfig,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
    quantization: Literal["int8", "int4"] | None = None,
    dummy: bool = False,
) -> Iterator[Weights]:
    """Check every shard's header, and keep the files open. `quantization` applies to what is not yet quantised."""
    check_quantization(config.quantization)
    device = torch.device(device)
    with ExitStack() as resources:
        shards = None if dummy else Shards(Path(folder), device, resources)
        if shards and config.tied_head and _has_own_head(shards):
            config = replace(config, tied_head=False)
        yield Weights(shards, config, device, dtype, BITS[quantization])


def _has_own_head(shards: Shards) -> bool:
    """A merged adapter may have trained one, and left the config as it was. A mere copy of the embedding is not one."""
    head, embedding = (
        {name.partition(".")[2]: stored for name, stored in shards.tensors.items() if name.startswith(module)}
        for module in ("lm_head.", "embed_tokens.")
    )
    if not head or not embedding:
        return False
    return head.keys() != embedding.keys() or not all(shards.equal(embedding[key], head[key]) for key in head)
