"""Logs the configuration and sizes that the engine chose at startup."""

import logging
import math
from collections.abc import Collection
from importlib.metadata import version
from typing import Any

from pagemill.engine.ipc.messages import EngineInfo, Sampling
from pagemill.server.text import Text

log = logging.getLogger("pagemill")


def announce(info: EngineInfo, text: Text, adapters: Collection[str] = ()) -> None:
    length = min(1024, info.max_model_len)
    slots = min(info.max_num_seqs, info.pool_blocks // (info.state_blocks + math.ceil(length / info.block_tokens)))
    pool = f"{_size(info.pool_blocks * info.block_bytes)} in {info.pool_blocks:,} blocks of {info.block_tokens} tokens"
    speculation = f"auto ({info.speculation})" if info.adaptive_drafts else info.speculation
    cap = f"; a reply is cut at {text.max_output_tokens:,}" if text.max_output_tokens else ""
    log.info(f"Version  pagemill {version('pagemill')}")
    log.info(f"Device   {info.device_name}, {info.dtype}, {info.kernels} kernels, speculation {speculation}")
    if info.ranks > 1:
        log.info(f"Ranks    {info.ranks}; the sizes below are those of each")
    log.info(f"Weights  {_size(info.weight_bytes)}" + (f" in {info.quantization}" if info.quantization else ""))
    if info.host_weight_bytes:
        log.info(f"Host     {_size(info.host_weight_bytes)} of the weights, at {info.link_bandwidth / 1e9:.1f} GB/s")
    log.info(f"Pool     {pool}" + (f"; a sequence's state takes {info.state_blocks}" if info.state_blocks else ""))
    tiers = {"in host memory": info.host_cache_bytes, "on disk": info.disk_cache_bytes}
    if any(tiers.values()):
        log.info("Offload  up to " + " and ".join(f"{_size(size)} {place}" for place, size in tiers.items() if size))
    log.info(f"Slots    {slots:,} at {length:,} tokens each, {info.max_num_seqs:,} at most")
    log.info(f"Context  {info.max_model_len:,} tokens at most{cap}")
    if text.images:
        text.images.limit_to(info)
        side = math.isqrt(text.images.default_pixels)
        log.info(f"Images   {text.images.most_images:,} in a request, each of at most the area of {side:,} by {side:,}")
    if adapters:
        log.info(f"Adapters {', '.join(adapters)}")
    for line in _sampling_lines(text):
        log.info(f"Sampling {line}")
    for line in info.autotuning:
        log.info(f"Tuning   {line}")
    log.info("Start    " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in info.phases.items()))
    if (default := text.defaults.get("max_new_tokens")) and not text.max_output_tokens:
        log.warning(
            f"max_new_tokens ({default:,}) is a default, which a request can raise. "
            f"For a cap on every request, as in vLLM, add --max-output-tokens {default}."
        )
    for warning in info.warnings:
        log.warning("*** %s ***", warning)


def _sampling_lines(text: Text) -> list[str]:
    def describe(defaults: dict[str, Any]) -> str:
        return ", ".join(
            f"{name} {value}" for name, value in ({"temperature": Sampling().temperature} | defaults).items()
        )

    kinds = {
        "chat with thinking": describe(text.chat_defaults[True]),
        "chat without thinking": describe(text.chat_defaults[False]),
        "completions": describe(text.defaults),
    }
    if len(set(kinds.values())) == 1:
        return [kinds["completions"]]
    return [f"{kind}: {defaults}" for kind, defaults in kinds.items()]


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
