"""Which weights answered a line. A run that goes on from an earlier one must have the same."""

import msgspec

from pagemill.engine.options import EngineOptions
from pagemill.server.names import ServedNames


class Weights(msgspec.Struct, frozen=True):
    model: str  # as the reply names it
    checkpoint: str  # the hub commit, or a hash of the files' sizes and times
    adapter: str | None  # its digest
    quantization: str | None
    dtype: str  # It is "auto" only in a check before the engine has chosen one.

    def difference(self, now: "Weights") -> str | None:
        if self.checkpoint != now.checkpoint:
            return "other weights: the model's commit, or the sizes or times of its files, have changed"
        if self.adapter != now.adapter:
            return f"other weights: {self.model!r} is not the adapter that it was"
        if self.quantization != now.quantization:
            return f"--quantization {self.quantization or 'none'}, and this run has {now.quantization or 'none'}"
        if now.dtype not in ("auto", self.dtype):
            return f"--dtype {self.dtype}, and this run has {now.dtype}"
        return None


def weights_of(options: EngineOptions, names: ServedNames, checkpoint: str, dtype: str, model: str) -> Weights:
    served = names.adapters.get(model)
    return Weights(
        model,
        "dummy" if options.load_format == "dummy" else checkpoint,
        served.weights.digest if served else None,
        options.quantization,
        dtype,
    )
