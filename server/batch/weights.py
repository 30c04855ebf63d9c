"""Identifies the weights that answered a line. A resumed run must use the same weights."""

import msgspec

from pagemill.engine.options import EngineOptions
from pagemill.server.names import ServedNames


class Weights(msgspec.Struct, frozen=True):
    # This is the model's name in the reply.
    model: str
    # This is the hub commit, or a hash of the files' sizes and modification times.
    checkpoint: str
    # This is the digest of the LoRA adapter, if one was used.
    adapter: str | None
    quantization: str | None
    # The dtype is "auto" only in a check before the engine has chosen one.
    dtype: str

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
    adapter = served.weights.digest if served else None
    if options.load_format == "dummy":
        checkpoint = "dummy"
    return Weights(model, checkpoint, adapter, options.quantization, dtype)
