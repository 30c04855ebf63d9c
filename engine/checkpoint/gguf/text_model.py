"""Finds each tensor of the language model in a GGUF file. The results have a safetensors checkpoint's names."""

from collections.abc import Iterator
from dataclasses import replace

from pagemill.engine.checkpoint.gguf.header import Header
from pagemill.engine.checkpoint.gguf.tensors import GgufTensor, Shape, Swap, TensorTable
from pagemill.engine.models.spec import AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig
from pagemill.kernels.layout import CONV_WIDTH

Named = Iterator[tuple[str, GgufTensor]]

# These tables map a checkpoint's modules to the file's.
ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"}
MTP_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def has_mtp(header: Header) -> bool:
    return any(name == "mtp.fc.weight" or name.endswith(".nextn.eh_proj.weight") for name in header.tensors)


class TextModel:
    def __init__(self, table: TensorTable, config: ModelConfig) -> None:
        self._table, self._config, self._width = table, config, config.hidden_size
        # The converter adds the offset of Qwen3.5's norms to their weights.
        self._offset_added = config.norm_offset == 1

    def decoder(self) -> Named:
        config = self._config
        yield "embed_tokens.weight", self._table.take("token_embd.weight", (config.vocab_size, self._width))
        if not config.tied_head:
            yield "lm_head.weight", self._table.take("output.weight", (config.vocab_size, self._width))
        yield from self.layers()

    def layers(self) -> Named:
        """Yields the tensors of the layers, and of the norm after them."""
        yield "norm.weight", self._norm("output_norm")
        for index, spec in enumerate(self._config.blocks):
            for name, tensor in self._block(f"blk.{index // 2}", spec):
                yield f"layers.{index // 2}.{name}", tensor

    def mtp(self) -> Named:
        """llama.cpp stores the MTP head as one more layer. Ollama's own files keep most of the checkpoint's names."""
        layer = f"blk.{len(self._config.blocks) // 2}"
        fc, norms = f"{layer}.nextn.eh_proj", {name: f"{layer}.nextn.{stored}" for name, stored in MTP_NORMS.items()}
        ollama = "mtp.fc.weight" in self._table
        if ollama:
            layer, fc, norms = "mtp.layers.0", "mtp.fc", {name: f"mtp.{name}" for name in MTP_NORMS}
        tensors = {f"{name}.weight": self._norm(stored) for name, stored in norms.items()}
        tensors["fc.weight"] = self._table.take(f"{fc}.weight", (self._width, 2 * self._width))
        for spec in self._config.mtp_blocks:
            if isinstance(spec, ExpertsSpec):
                # In a pruned model, this head has more experts than the metadata says.
                spec = replace(spec, count=self._table.rows(f"{layer}.ffn_gate_inp.weight"))
            tensors |= {f"layers.0.{name}": tensor for name, tensor in self._block(layer, spec)}
        for name, tensor in tensors.items():
            # Ollama's converter added nothing to this head's norms.
            yield f"mtp.{name}", replace(tensor, stored_as="x") if ollama else tensor

    def _block(self, layer: str, spec: BlockSpec) -> Named:
        match spec:
            case AttentionSpec():
                module, tensors = "self_attn", self._attention(layer, spec)
            case DeltaNetSpec():
                module, tensors = "linear_attn", self._deltanet(layer, spec)
            case MlpSpec():
                module, tensors = "mlp", self._mlp(layer, spec)
            case ExpertsSpec():
                module, tensors = "mlp", self._experts(layer, spec)
        if module == "mlp":
            norm = "post_attention_norm" if f"{layer}.post_attention_norm.weight" in self._table else "ffn_norm"
            yield "post_attention_layernorm.weight", self._norm(f"{layer}.{norm}")
        else:
            yield "input_layernorm.weight", self._norm(f"{layer}.attn_norm")
        yield from ((f"{module}.{name}", tensor) for name, tensor in tensors)

    def _attention(self, layer: str, spec: AttentionSpec) -> Named:
        # In a Llama's file, the two dimensions of each rotary pair are neighbours.
        is_llama = self._table.header.metadata["general.architecture"] == "llama"
        rotary = Swap(spec.head_dim // 2, 2, 1) if is_llama else None
        for suffix in ("weight", "bias") if spec.qkv_bias else ("weight",):
            columns = (self._width,) if suffix == "weight" else ()
            shapes = {f"{layer}.{ATTENTION[name]}.{suffix}": (rows, *columns) for name, rows in spec.inputs.items()}
            queries, keys, values = self._fused_or_apart(f"{layer}.attn_qkv.{suffix}", shapes)
            yield f"q_proj.{suffix}", _with_first_axis(queries, rotary)
            yield f"k_proj.{suffix}", _with_first_axis(keys, rotary)
            yield f"v_proj.{suffix}", values
        yield from self._linear("o_proj", f"{layer}.attn_output", self._width, spec.intermediate_size, spec.out_bias)
        if spec.qk_norm:
            yield "q_norm.weight", self._norm(f"{layer}.attn_q_norm", spec.head_dim)
            yield "k_norm.weight", self._norm(f"{layer}.attn_k_norm", spec.head_dim)

    def _deltanet(self, layer: str, spec: DeltaNetSpec) -> Named:
        """A checkpoint groups the value heads by their key head. In the file, value head t uses key head t % K."""
        table, width, heads, channels = self._table, self._width, spec.value_heads, spec.inputs["in_proj_qkv"]
        by_head = by_value = after_keys = None
        if heads != spec.key_heads:
            by_head = Swap(heads // spec.key_heads, spec.key_heads, 1)
            by_value = by_head._replace(unit=spec.head_dim)
            after_keys = by_value._replace(start=channels - spec.intermediate_size)

        shapes: dict[str, Shape] = {f"{layer}.attn_qkv.weight": (channels, width)}
        shapes[f"{layer}.attn_gate.weight"] = (spec.intermediate_size, width)
        qkv, z = self._fused_or_apart(f"{layer}.attn_qkv_gate.weight", shapes)
        shapes = {f"{layer}.ssm_{gate}.weight": (heads, width) for gate in ("beta", "alpha")}
        beta, alpha = self._fused_or_apart(f"{layer}.ssm_beta_alpha.weight", shapes)
        conv = table.take(f"{layer}.ssm_conv1d.weight", (channels, 1, CONV_WIDTH))
        rate = table.take(f"{layer}.ssm_a", (heads,))
        dt_bias = table.take(table.first_of(f"{layer}.ssm_dt.bias", f"{layer}.ssm_dt"), (heads,))
        out = table.take(f"{layer}.ssm_out.weight", (width, spec.intermediate_size))

        yield "in_proj_qkv.weight", _with_first_axis(qkv, after_keys)
        yield "in_proj_z.weight", _with_first_axis(z, by_value)
        yield "in_proj_b.weight", _with_first_axis(beta, by_head)
        yield "in_proj_a.weight", _with_first_axis(alpha, by_head)
        yield "conv1d.weight", _with_first_axis(conv, after_keys)
        yield "A_log", replace(_with_first_axis(rate, by_head), stored_as="-exp(x)")
        yield "dt_bias", _with_first_axis(dt_bias, by_head)
        yield "norm.weight", table.take(f"{layer}.ssm_norm.weight", (spec.head_dim,))
        yield "out_proj.weight", replace(out, column_swap=by_value)

    def _mlp(self, layer: str, spec: MlpSpec) -> Named:
        for name, (rows, columns) in self._projections(spec.intermediate_size).items():
            yield from self._linear(f"{name}_proj", f"{layer}.ffn_{name}", rows, columns, spec.bias)

    def _experts(self, layer: str, spec: ExpertsSpec) -> Named:
        table, width, size, count = self._table, self._width, spec.routed_size, spec.count
        yield "gate.weight", table.take(f"{layer}.ffn_gate_inp.weight", (count, width))
        yield "shared_expert_gate.weight", table.take(f"{layer}.ffn_gate_inp_shexp.weight", (1, width))
        for kind in ("exps", "shexp"):
            table.check_both_or_neither_quantised(f"{layer}.ffn_gate_{kind}.weight", f"{layer}.ffn_up_{kind}.weight")
        for name, shape in self._projections(spec.shared_size).items():
            yield f"shared_expert.{name}_proj.weight", table.take(f"{layer}.ffn_{name}_shexp.weight", shape)

        gate, up, down, gate_up = (f"{layer}.ffn_{name}_exps.weight" for name in ("gate", "up", "down", "gate_up"))
        if down not in table and f"{layer}.mlp.experts.0.down_proj.weight" in table:
            # Ollama's own files keep the experts of the MTP head apart.
            for name, shape in self._projections(size).items():
                for module in (f"experts.{index}.{name}_proj.weight" for index in range(count)):
                    yield module, table.take(f"{layer}.mlp.{module}", shape)
        elif gate_up in table:
            yield "experts.gate_up_proj.weight", table.take(gate_up, (2 * count * size, width))
            yield "experts.down_proj.weight", table.take(down, (count * width, size))
        elif len({table.take(name, (count, size, width)).type for name in (gate, up)}) == 1:
            joined = table.joined([gate, up], (2 * count * size, width))
            yield "experts.gate_up_proj.weight", replace(joined, row_swap=Swap(2, count, size))
            yield "experts.down_proj.weight", table.take(down, (count * width, size))
        else:
            # One tensor cannot have two types, so each expert becomes a module of its own.
            for name, shape in self._projections(size).items():
                for index, tensor in enumerate(table.split(f"{layer}.ffn_{name}_exps.weight", [shape] * count)):
                    yield f"experts.{index}.{name}_proj.weight", tensor

    def _projections(self, size: int) -> dict[str, tuple[int, int]]:
        """Returns the shapes of the matrices in an MLP of this intermediate size."""
        return {"gate": (size, self._width), "up": (size, self._width), "down": (self._width, size)}

    def _fused_or_apart(self, fused: str, shapes: dict[str, Shape]) -> list[GgufTensor]:
        if fused in self._table:
            return self._table.split(fused, list(shapes.values()))
        return [self._table.take(name, shape) for name, shape in shapes.items()]

    def _linear(self, module: str, stored: str, rows: int, columns: int, bias: bool) -> Named:
        yield f"{module}.weight", self._table.take(f"{stored}.weight", (rows, columns))
        if bias:
            yield f"{module}.bias", self._table.take(f"{stored}.bias", (rows,))

    def _norm(self, stored: str, width: int | None = None) -> GgufTensor:
        tensor = self._table.take(f"{stored}.weight", (width or self._width,))
        return replace(tensor, stored_as="x + 1") if self._offset_added else tensor


def _with_first_axis(tensor: GgufTensor, swap: Swap | None) -> GgufTensor:
    """Reorders the rows of a matrix, or the entries of a vector, which counts as one row."""
    return replace(tensor, row_swap=swap) if len(tensor.shape) > 1 else replace(tensor, column_swap=swap)
