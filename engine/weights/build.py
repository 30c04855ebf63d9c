"""Builds a `Decoder` from a checkpoint's tensors. Tensor names are here, and the experts' are in `experts.py`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import AttentionBlock, Block, DeltaNetBlock, ExpertsBlock, Linear, MlpBlock
from pagemill.engine.models.spec import AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig
from pagemill.engine.weights import Weights
from pagemill.engine.weights.experts import load_experts, load_router
from pagemill.engine.weights.layout import Slice, rows_of
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import CONV_WIDTH
from pagemill.kernels.weights import Attention, DeltaNet, Experts, Matrix, Norm, Router


class Placer:
    """Loads the parts that need not stay on the device. This one leaves them there, and `HostWeights` moves some."""

    def embedding(self, load: Callable[[], Matrix]) -> Matrix:
        return load()

    def experts(self, layer: str, load: Callable[[], list[Experts]]) -> list[Experts]:
        return load()


class Builder:
    """Takes the whole model's specs, and builds the shard that `weights` were opened for."""

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, dtype: torch.dtype, rotary: Tensor
    ) -> None:
        self.config, self.weights, self.kernels, self.rotary = config, weights, kernels, rotary
        self.dtype, self.shard = kernels.activations(dtype), weights.shard
        self.matrices: list[Matrix] = []
        self.placer = Placer()

    @cached_property
    def unpacked_head(self) -> Matrix:
        """`decoder` packs the output head in place, so a drafter has to copy it before that."""
        return self.vocabulary("embed_tokens" if self.config.tied_head else "lm_head")

    def decoder(self) -> Decoder:
        config, head = self.config, self.packed(self.unpacked_head)
        # Packing makes a padded copy of a resized vocabulary, so this frees the original.
        del self.unpacked_head
        embedding = head
        if not config.tied_head:
            embedding = self.packed(self.placer.embedding(partial(self.vocabulary, "embed_tokens")))
        layers_from = len(self.matrices)
        blocks = [
            self.block(f"layers.{index // 2}", spec, config.blocks[:index].count(spec))
            for index, spec in enumerate(config.blocks)
        ]
        unchosen = sum(block.unchosen_bytes for block in blocks if isinstance(block, ExpertsBlock))
        step_bytes = sum(matrix.nbytes for matrix in self.matrices[layers_from:]) - unchosen + head.nbytes
        norm = self.norm("norm")
        return Decoder(self.shard.config(config), embedding, blocks, norm, head, self.dtype, step_bytes, unchosen)

    def block(self, layer: str, spec: BlockSpec, index: int) -> Block:
        """Builds the block that `spec` describes.

        `index` counts the earlier blocks of the same kind, which makes it the block's layer index in the pool.
        """
        match spec:
            case AttentionSpec():
                return self.attention(layer, spec, index)
            case DeltaNetSpec():
                return self.deltanet(layer, spec, index)
            case MlpSpec():
                return self.mlp(layer, spec)
            case ExpertsSpec():
                return self.experts(layer, spec)

    def attention(self, layer: str, spec: AttentionSpec, index: int, qkv: Linear | None = None) -> AttentionBlock:
        name = f"{layer}.self_attn"
        query_norm, key_norm = (self.norm(f"{name}.{x}_norm", spec.head_dim) if spec.qk_norm else None for x in "qk")
        return AttentionBlock(
            self.norm(f"{layer}.input_layernorm"),
            qkv or self.inputs(name, spec, spec.qkv_bias),
            Attention(index, spec.heads // self.shard.size, spec.gated, query_norm, key_norm, self.rotary),
            self.output(f"{name}.o_proj", spec.intermediate_size, spec.out_bias),
        )

    def deltanet(self, layer: str, spec: DeltaNetSpec, index: int) -> DeltaNetBlock:
        name, vector, heads = f"{layer}.linear_attn", self.weights.vector, spec.value_heads
        conv = vector(f"{name}.conv1d.weight", (spec.inputs["in_proj_qkv"], 1, CONV_WIDTH))[:, 0]
        own = self.shard.rows(spec)
        deltanet = DeltaNet(
            index,
            conv=rows_of(conv, own["in_proj_qkv"]).T.contiguous(),
            rate=-rows_of(vector(f"{name}.A_log", (heads,)), own["in_proj_a"]).exp(),
            dt_bias=rows_of(vector(f"{name}.dt_bias", (heads,)), own["in_proj_a"]),
            # Unlike the model's other norms, this one has no `norm_offset`.
            norm=Norm(vector(f"{name}.norm.weight", (spec.head_dim,)), self.config.eps),
        )
        norm, project = self.norm(f"{layer}.input_layernorm"), self.inputs(name, spec)
        return DeltaNetBlock(norm, project, deltanet, self.output(f"{name}.out_proj", spec.intermediate_size))

    def mlp(self, layer: str, spec: MlpSpec) -> MlpBlock:
        return MlpBlock(
            self.norm(f"{layer}.post_attention_layernorm"),
            self.inputs(f"{layer}.mlp", spec, spec.bias),
            self.output(f"{layer}.mlp.down_proj", spec.intermediate_size, spec.bias),
        )

    def experts(self, layer: str, spec: ExpertsSpec) -> ExpertsBlock:
        where = self.weights, f"{layer}.mlp", spec, self.config.hidden_size
        stacks = tuple(
            replace(stack, gate_up=self.packed(stack.gate_up), down=self.packed(stack.down))
            for stack in self.placer.experts(layer, partial(load_experts, *where))
        )
        norm = self.norm(f"{layer}.post_attention_layernorm")
        return ExpertsBlock(Router(norm, self.packed(load_router(*where)), spec.top_k), stacks)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", (width or self.config.hidden_size,))
        return Norm(self.config.norm_offset + weight, self.config.eps)

    def vocabulary(self, module: str) -> Matrix:
        """Loads this rank's rows of the embedding or the output head, without packing them."""
        rows, width = self.config.vocab_size, self.config.hidden_size
        tp_slice = Slice([self.shard.of(rows)], range(width))
        return self.weights.matrices({module: rows}, width, slices={module: tp_slice})[0]

    def inputs(
        self, module: str, spec: AttentionSpec | DeltaNetSpec | MlpSpec, bias: bool = False, only: Iterable[str] = ()
    ) -> Linear:
        """Loads a block's input projections, or `only` some of them, stacked."""
        names, own, width = list(only or spec.inputs), self.shard.rows(spec), self.config.hidden_size
        slices = {f"{module}.{name}": Slice(own[name], range(width)) for name in names}
        return self.linear({f"{module}.{name}": spec.inputs[name] for name in names}, width, bias, slices)

    def output(self, module: str, intermediate_size: int, bias: bool = False) -> Linear:
        """Loads a block's output projection."""
        width = self.config.hidden_size
        tp_slice = Slice([range(width)], self.shard.of(intermediate_size))
        return self.linear({module: width}, intermediate_size, bias, {module: tp_slice})

    def linear(
        self, rows: dict[str, int], columns: int, bias: bool = False, slices: dict[str, Slice] | None = None
    ) -> Linear:
        parts = self.weights.matrices(rows, columns, bias=self.dtype if bias else None, slices=slices)
        return Linear([self.packed(part) for part in parts])

    def packed(self, matrix: Matrix) -> Matrix:
        self.matrices.append(self.kernels.pack(matrix))
        return self.matrices[-1]
