"""The part of a model that one rank holds under tensor parallelism. It imports no torch, so the planner can use it.

A block's input projections are split by rows (output features), and its output projection by columns. A rank's shard of
a block is then a smaller block of the same kind, and the ranks' results add up to the whole block's.
"""

from dataclasses import dataclass, replace

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def of(self, length: int, heads: int | None = None, start: int = 0) -> range:
        """Returns this rank's range of `length` rows or columns. With fewer `heads` than ranks, heads repeat."""
        parts = min(self.size, heads or self.size)
        first = start + self.rank * parts // self.size * (length // parts)
        return range(first, first + length // parts)

    def rows(self, spec: AttentionSpec | DeltaNetSpec | MlpSpec) -> dict[str, list[range]]:
        """Returns this rank's rows of each projection in `spec.inputs`."""
        rows = {name: [self.of(count)] for name, count in spec.inputs.items()}
        if isinstance(spec, AttentionSpec):
            rows["k_proj"] = rows["v_proj"] = [self.of(spec.kv_heads * spec.head_dim, spec.kv_heads)]
        elif isinstance(spec, DeltaNetSpec):
            keys = spec.key_heads * spec.head_dim
            rows["in_proj_qkv"] = [self.of(keys, spec.key_heads, start) for start in (0, keys)]
            rows["in_proj_qkv"].append(self.of(spec.intermediate_size, start=2 * keys))
        return rows

    def config(self, whole: ModelConfig) -> ModelConfig:
        """Returns the config of this rank's shard. `vocab_size` stays, since logits are gathered before sampling."""
        if self.size == 1:
            return whole
        if fault := _indivisible(whole, self.size):
            sizes = [str(size) for size in range(1, whole.attention.heads + 1) if not _indivisible(whole, size)]
            raise StartupError(
                f"--tensor-parallel-size {self.size} does not divide the model's {fault}. These do: {', '.join(sizes)}."
            )
        blocks, mtp_blocks = (tuple(map(self._block, specs)) for specs in (whole.blocks, whole.mtp_blocks))
        return replace(whole, blocks=blocks, mtp_blocks=mtp_blocks)

    def _block(self, spec: BlockSpec) -> BlockSpec:
        size = self.size
        match spec:
            case AttentionSpec():
                return replace(spec, heads=spec.heads // size, kv_heads=max(spec.kv_heads // size, 1))
            case DeltaNetSpec():
                return replace(spec, key_heads=max(spec.key_heads // size, 1), value_heads=spec.value_heads // size)
            case MlpSpec():
                return replace(spec, intermediate_size=spec.intermediate_size // size)
            # Each rank has a part of every expert, so the ranks have equal work whatever the router chooses.
            case ExpertsSpec():
                return replace(spec, routed_size=spec.routed_size // size, shared_size=spec.shared_size // size)


WHOLE = Shard()


def _indivisible(config: ModelConfig, size: int) -> str | None:
    """Names a dimension that cannot be split over `size` ranks, if there is one."""
    attention, deltanet, experts = config.attention, config.deltanet, config.experts
    mlp_sizes = (experts.routed_size, experts.shared_size) if experts else (config.intermediate_size,)
    split = [(attention.heads, "attention heads"), (deltanet.value_heads, "DeltaNet value heads")]
    split += [*((channels, "channels of an MLP") for channels in mlp_sizes), (config.vocab_size, "tokens")]
    # These heads are replicated instead of split if the number of ranks is a multiple of theirs.
    replicable = [(attention.kv_heads, "KV heads"), (deltanet.key_heads, "DeltaNet key heads")]
    split += [(count, name) for count, name in replicable if count and size % count]
    return next((f"{count} {name}" for count, name in split if count % size), None)
