"""Speculative decoding. This module says where drafts come from, and needs no torch. `drafter.py` runs them."""

from typing import NamedTuple

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions


class DraftConfig(NamedTuple):
    # This is "off", "ngram" (which the scheduler drafts by itself), or a key of `drafter.DRAFTERS`.
    method: str
    # The drafter has this many layers of KV in the pool.
    kv_layers: int = 0
    hidden_size: int = 0  # Each sequence keeps its last hidden state, of this size, for the drafter.


def choose_drafts(options: EngineOptions, config: ModelConfig, has_mtp: bool) -> DraftConfig:
    method: str = options.speculation
    if method == "auto":
        method = "mtp" if has_mtp else "ngram"
    if method != "mtp":
        return DraftConfig(method)
    if not has_mtp:
        raise StartupError("The checkpoint has no MTP head (mtp.* tensors). Use --speculation auto or ngram.")
    return DraftConfig("mtp", kv_layers=1, hidden_size=config.hidden_size)
