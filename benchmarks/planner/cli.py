"""The command line of `pagemill plan`, and what it prints."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace

from pagemill.benchmarks.arguments import count, positive
from pagemill.benchmarks.planner import hardware
from pagemill.benchmarks.planner.capacity import Capacity, capacity_of
from pagemill.benchmarks.planner.links import link_of
from pagemill.benchmarks.planner.simulation import KNEE_SLOWDOWN, Outcome
from pagemill.engine import sizing
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import check_quantization
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.cost import Load

WAVES = 4  # times that a simulated run fills the seats
MOST_TOKENS = 500_000  # of output in a simulated run, so that a plan takes seconds


def main(argv: list[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    card = _card(flags, parser)
    folder = hub.fetch(flags.model, weights=False)
    config = read_config(folder, flags.hf_overrides)
    check_quantization(config.quantization)
    options = EngineOptions(
        str(folder),
        quantization=flags.quantization,
        kv_cache_dtype=flags.kv_cache_dtype,
        mamba_ssm_cache_dtype=flags.mamba_ssm_cache_dtype,
        speculation=flags.speculation,
        max_model_len=flags.max_model_len,
        max_num_seqs=flags.max_num_seqs,
        tensor_parallel_size=flags.tensor_parallel_size,
        gpu_memory_utilization=flags.gpu_memory_utilization,
        language_model_only=flags.language_model_only,
        hf_overrides=flags.hf_overrides or {},
    )
    config = replace(config, vision=read_vision(replace(options, load_format="dummy"), print))
    if card:
        device = card
        basis = f"assumed: {hardware.BANDWIDTH_SHARE:.0%} and {hardware.MATRIX_SHARE:.0%} of the card's peaks"
    else:
        from pagemill.benchmarks.planner.probe import measure  # imports torch

        device, basis = measure(options), "measured just now, on a made-up model"
    lines = list(_describe(capacity_of(config, options, device), flags.prompt_tokens, flags.output_tokens))
    print(f"Predictions for {flags.model} on {device.name}. The model has not been run.")
    print(f"Rates: {device.bandwidth / 1e9:,.0f} GB/s and {_number(device.flops / 1e12)} TFLOP/s ({basis}).")
    if (ranks := options.tensor_parallel_size) > 1:
        link = link_of(device.name, device.is_gpu)
        print(
            f"{ranks} ranks, joined by {link.name} (assumed: {link.bandwidth / 1e9:g} GB/s, and "
            f"{link.latency * 1e6:g} µs for a collective). Memory is that of each."
        )
    print(*lines, sep="\n")
    return 0


def _card(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> hardware.Hardware | None:
    if flags.gpu_memory and flags.gpu_memory < 2**28:
        parser.error(f"argument --gpu-memory: that is {flags.gpu_memory:,} bytes. Give a unit, as in 48GiB")
    given = (flags.gpu_memory and flags.gpu_memory / sizing.GIB, flags.gpu_bandwidth, flags.gpu_tflops)
    if not any(given):
        return flags.gpu and hardware.named_gpu(flags.gpu)
    if not flags.gpu and not all(given):
        parser.error("a card needs --gpu-memory, --gpu-bandwidth and --gpu-tflops, or a --gpu to take the rest from")
    figures = [own or listed for own, listed in zip(given, hardware.GPUS.get(flags.gpu, given))]
    return hardware.gpu("a card of {:g} GiB, {:,g} GB/s and {:,g} TFLOP/s".format(*figures), *figures)


def _describe(capacity: Capacity, prompt: int, output: int) -> Iterator[str]:
    layout, limits, simulation = capacity.layout, capacity.limits, capacity.simulation(prompt, output)
    pool, length = limits.blocks * layout.block_bytes, prompt + output
    yield f"\nPredicted memory, of {_gib(capacity.hardware.memory)}{'' if capacity.hardware.is_gpu else ' free'}"
    yield _line("weights", _gib(capacity.weights) + (", with the MTP head" if limits.drafts == "mtp" else ""))
    if capacity.scratch:
        yield _line("steps and graphs", _gib(capacity.scratch))
    yield _line("pool", f"{_gib(pool)}: {limits.blocks:,} blocks of {layout.block_bytes / 2**20:.2f} MiB")
    yield _line("left alone", _gib(capacity.hardware.memory - capacity.weights - capacity.scratch - pool))

    seats = sizing.slots_at(layout, limits.blocks, length)
    yield "\nPredicted seats"
    yield _line("a sequence", f"{layout.state_blocks} blocks of state, and one of KV for each 64 tokens")
    capped = f"; --max-num-seqs allows {limits.slots:,}" if limits.slots < seats else ""
    yield _line(f"of {length:,} tokens", f"{seats:,}{capped}")
    yield _line("longest context", f"{limits.max_length:,} tokens")

    requests = max(8, min(max(WAVES * min(seats, limits.slots), 200), MOST_TOKENS // output))
    alone, flood = simulation.run(1), simulation.run(requests)
    rate, at_knee = simulation.knee(requests, alone, flood)
    floor = capacity.model.work(Load()).seconds(capacity.hardware)
    served = flood.requests_per_second
    yield f"\nPredicted speed, for {prompt:,} tokens in and {output:,} out, with no gain from drafts or shared prefixes"
    yield _line("floor for a token", f"{_time(floor)}, to read its weights once: {_number(1 / floor)} tokens/s")
    yield _line("one request", _latencies(alone, output))
    yield _line("knee", f"{_number(rate)} requests/s, past which a request takes over {KNEE_SLOWDOWN} times as long")
    yield _line("at the knee", _latencies(at_knee, output))
    yield _line(
        "flood",
        f"{_number(served)} requests/s, {_number(served * output)} tokens/s, in batches of {flood.largest_batch:,}",
    )


def _latencies(outcome: Outcome, output: int) -> str:
    later = f", then {_time((outcome.total - outcome.first_token) / (output - 1))} a token" if output > 1 else ""
    return f"first token in {_time(outcome.first_token)}{later}"


def _line(name: str, value: str) -> str:
    return f"  {name:<20}{value}"


def _gib(size: int) -> str:
    return f"{size / sizing.GIB:.2f} GiB"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time(seconds: float) -> str:
    return f"{_number(seconds)} s" if seconds >= 1 else f"{_number(seconds * 1000)} ms"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pagemill plan",
        description="Predict a model's memory, seats and speed. Needs its config.json, and no weights.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--gpu", type=str.lower, choices=hardware.GPUS, metavar="NAME", help="%(choices)s (default: this machine)")
    add("--prompt-tokens", type=count(2**20), default=256, metavar="N", help="default: %(default)s")
    add("--output-tokens", type=count(2**14), default=128, metavar="N", help="default: %(default)s")
    add = parser.add_argument_group("another card", "Give all three, or change some of a --gpu's.").add_argument
    add("--gpu-memory", type=count(2**44), metavar="BYTES", help="such as 48GiB")
    add("--gpu-bandwidth", type=positive, metavar="GB/S", help="the maker's peak")
    add("--gpu-tflops", type=positive, metavar="TFLOP/S", help="the maker's peak: dense, 16 bits with 32-bit sums")
    add = parser.add_argument_group("as for pagemill serve").add_argument
    add("--quantization", choices=("int8", "int4", "fp8"))
    add("--kv-cache-dtype", choices=("auto", "fp8"), default=EngineOptions.kv_cache_dtype)
    add("--mamba-ssm-cache-dtype", choices=("auto", "float32", "float16"), default=EngineOptions.mamba_ssm_cache_dtype)
    add("--speculation", choices=("auto", "off", "ngram", "mtp"), default=EngineOptions.speculation)
    add("--language-model-only", action="store_true")
    add("--hf-overrides", type=json.loads, metavar="JSON")
    add("--max-model-len", type=count(2**24), metavar="N")
    add("--max-num-seqs", type=count(2**12), metavar="N")
    add("--tensor-parallel-size", "-tp", type=count(64), default=1, metavar="N")
    add("--gpu-memory-utilization", type=_share, default=EngineOptions.gpu_memory_utilization, metavar="SHARE")
    return parser


def _share(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1")
