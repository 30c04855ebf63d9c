"""The flags that `pagemill plan` adds to those of `serve`, and the report that it prints."""

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import replace

from pagemill.benchmarks.arguments import count, positive
from pagemill.benchmarks.planner import hardware
from pagemill.benchmarks.planner.capacity import Capacity, capacity_of, fitter_for
from pagemill.benchmarks.planner.family import AGENT_CONTEXT, choices_for
from pagemill.benchmarks.planner.links import link_of
from pagemill.benchmarks.planner.simulation import KNEE_SLOWDOWN, Outcome
from pagemill.benchmarks.units import duration, number
from pagemill.engine import sizing
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import check_quantization
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.errors import StartupError
from pagemill.engine.fitting import USEFUL_CONTEXT, as_flags
from pagemill.engine.options import EngineOptions
from pagemill.engine.start.preflight import nvidia_present
from pagemill.scheduler.cost import Load

# A simulated run has this many requests for each slot.
WAVES = 4
# This caps the output tokens of a simulated run, so that a plan takes only seconds.
MOST_TOKENS = 500_000
DRAFTERS = {"dflash": "the block drafter", "mtp": "the MTP head"}
ASSUMED = f"assumed: {hardware.BANDWIDTH_SHARE:.0%} and {hardware.MATRIX_SHARE:.0%} of the card's peaks"


def parse_flags(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns the planner's own flags, and the remaining arguments for the parser of `serve`."""
    parser = argparse.ArgumentParser(
        "pagemill plan",
        "%(prog)s [MODEL] [flags]",
        "Predict a model's memory, slots and speed. Needs its config.json, and no weights. "
        "With no MODEL, list the sizes and formats of Qwen3.5 that fit the card.",
        "The other flags are those of pagemill serve --help, such as --quantization and --config.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--gpu", type=hardware.key_of, choices=hardware.GPUS, metavar="NAME", help="%(choices)s (default: this machine)"
    )
    add("--prompt-tokens", type=count(2**20), default=256, metavar="N", help="default: %(default)s")
    add("--output-tokens", type=count(2**14), default=128, metavar="N", help="default: %(default)s")
    add = parser.add_argument_group("another card", "Give all three, or change some of a --gpu's.").add_argument
    add("--gpu-memory", type=count(2**44), metavar="BYTES", help="such as 48GiB")
    add("--gpu-bandwidth", type=positive, metavar="GB/S", help="the maker's peak")
    add("--gpu-tflops", type=positive, metavar="TFLOP/S", help="the maker's peak: dense, 16 bits with 32-bit sums")
    flags, rest = parser.parse_known_args(argv)
    flags.card = _card(flags, parser)
    return flags, rest


def print_plan(model: str, options: EngineOptions, flags: argparse.Namespace) -> None:
    config = read_config(options.folder, options.hf_overrides)
    check_quantization(config.quantization)
    config = replace(config, vision=read_vision(replace(options, load_format="dummy"), print))
    device, basis = (flags.card, ASSUMED) if flags.card else _measured(options)
    capacity = capacity_of(config, options, device)
    lines = list(_describe(capacity, flags.prompt_tokens, flags.output_tokens, _advice(capacity, options)))
    print(f"Predictions for {model} on {device.name}. The model has not been run.")
    print(f"Rates: {device.bandwidth / 1e9:,.0f} GB/s and {number(device.flops / 1e12)} TFLOP/s ({basis}).")
    if (ranks := options.tensor_parallel_size) > 1:
        link = link_of(device.name, device.is_gpu)
        print(
            f"{ranks} ranks, joined by {link.name} (assumed: {link.bandwidth / 1e9:g} GB/s, and "
            f"{link.latency * 1e6:g} µs for a collective). Memory is that of each."
        )
    print(*lines, sep="\n")


def print_family(options: EngineOptions, flags: argparse.Namespace, given: list[str]) -> None:
    """Prints what fits the card. `given` has the flags of `serve`, which every command repeats."""
    device, basis = flags.card or hardware.local_gpu(), f"assumed: {hardware.BANDWIDTH_SHARE:.0%} of the peaks"
    if not device:
        if not nvidia_present():
            raise StartupError("No NVIDIA GPU was found. Name one with --gpu, or name a model to plan for this CPU.")
        device, basis = _measured(replace(options, device="cuda"))[0], "the first measured, and the second assumed"
    if not flags.card:
        device = hardware.on_this_machine(device)
    rows = [("Size", "Format", "Context", "Tokens/s", "Host memory", "Command")]
    for choice in choices_for(options, device):
        capacity = choice.capacity
        speed = 1 / capacity.step_seconds(Load(decode_rows=1, context=flags.prompt_tokens))
        host = f"{capacity.ranks * capacity.placement.nbytes / sizing.GIB:.1f} GiB" if capacity.placement.nbytes else ""
        command = f"{shlex.join(['pagemill', 'serve', choice.form.model, *given])} {as_flags(choice.flags)}".strip()
        rows.append((choice.size, choice.form.name, f"{capacity.limits.max_length:,}", f"{speed:,.0f}", host, command))
    if len(rows) == 1:
        raise StartupError(f"No size of Qwen3.5 fits {device.name} with these flags. Name a model to see why.")
    host_memory = f"{device.host_memory / sizing.GIB:.0f} GiB of host memory"
    print(f"Predictions for {device.name}, with {_gib(device.memory)}, and {host_memory}. No model has been run.")
    print(f"Rates: {device.bandwidth / 1e9:,.0f} GB/s, and {device.link_bandwidth / 1e9:.0f} from the host ({basis}).")
    print("Tokens/s is for one request, with no gain from drafts. Host memory is what the weights pin there.\n")
    for row in rows:
        print("{:<11}{:<12}{:>8}{:>10}{:>13}  {}".format(*row))


def _measured(options: EngineOptions) -> tuple[hardware.Hardware, str]:
    # This import is deferred, because it loads torch.
    from pagemill.benchmarks.planner.probe import measure

    return measure(options), "measured just now, on a synthetic model"


def _advice(capacity: Capacity, options: EngineOptions) -> str | None:
    """Says how to reach the context that was asked for, or else the next one that is worth having."""
    if not capacity.hardware.is_gpu or options.kv_cache_memory_bytes:
        return None
    fitter = fitter_for(capacity.config, capacity.hardware, ranks=capacity.ranks)
    most = sizing.wanted_length(capacity.config, options)
    for tokens in [most] if options.max_model_len else [USEFUL_CONTEXT, AGENT_CONTEXT]:
        if capacity.limits.max_length < min(tokens, most):
            return fitter.remedy(options, min(tokens, most))
    return None


def _card(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> hardware.Hardware | None:
    if flags.gpu_memory and flags.gpu_memory < 2**28:
        parser.error(f"argument --gpu-memory: that is {flags.gpu_memory:,} bytes. Give a unit, as in 48GiB")
    given = (flags.gpu_memory and flags.gpu_memory / sizing.GIB, flags.gpu_bandwidth, flags.gpu_tflops)
    if not any(given):
        return flags.gpu and hardware.named_gpu(flags.gpu)
    if not flags.gpu and not all(given):
        parser.error("a card needs --gpu-memory, --gpu-bandwidth and --gpu-tflops, or a --gpu to take the rest from")
    *listed, link = hardware.GPUS.get(flags.gpu, (*given, hardware.PCIE_4))
    gib, gigabytes, teraflops = (own or other for own, other in zip(given, listed))
    name = f"a card of {gib:g} GiB, {gigabytes:,g} GB/s and {teraflops:,g} TFLOP/s"
    return hardware.gpu(name, gib, gigabytes, teraflops, link)


def _describe(capacity: Capacity, prompt: int, output: int, advice: str | None) -> Iterator[str]:
    layout, limits, simulation = capacity.layout, capacity.limits, capacity.simulation(prompt, output)
    pool, length = limits.blocks * layout.block_bytes, prompt + output
    yield f"\nPredicted memory, of {_gib(capacity.hardware.memory)}{'' if capacity.hardware.is_gpu else ' free'}"
    drafters = " and ".join(DRAFTERS[source.name] for source in limits.draft_sources if source.name in DRAFTERS)
    yield _line("weights", _gib(capacity.weights) + (f", with {drafters}" if drafters else ""))
    if capacity.scratch:
        yield _line("steps and graphs", _gib(capacity.scratch))
    yield _line("pool", f"{_gib(pool)}: {limits.blocks:,} blocks of {layout.block_bytes / 2**20:.2f} MiB")
    yield _line("unused", _gib(capacity.hardware.memory - capacity.weights - capacity.scratch - pool))
    if capacity.placement.nbytes:
        yield _line("in host memory", f"{_gib(capacity.placement.nbytes)} more: {capacity.placement}")
    if capacity.changes:
        yield _line("the start chooses", as_flags(capacity.changes))

    slots = sizing.slots_at(layout, limits.blocks, length)
    yield "\nPredicted slots"
    yield _line("a sequence", f"{layout.state_blocks} blocks of state, and one of KV for each 64 tokens")
    capped = f"; --max-num-seqs allows {limits.slots:,}" if limits.slots < slots else ""
    yield _line(f"of {length:,} tokens", f"{slots:,}{capped}")
    yield _line("longest context", f"{limits.max_length:,} tokens" + (f". {advice}" if advice else ""))

    requests = max(8, min(max(WAVES * min(slots, limits.slots), 200), MOST_TOKENS // output))
    alone, offline = simulation.run(1), simulation.run(requests)
    rate, at_knee = simulation.knee(requests, alone, offline)
    floor = capacity.model.work(Load()).seconds(capacity.hardware)
    served = offline.requests_per_second
    yield f"\nPredicted speed, for {prompt:,} tokens in and {output:,} out, with no gain from drafts or shared prefixes"
    yield _line("TPOT floor", f"{duration(floor)}, to read its weights once: {number(1 / floor)} tokens/s")
    yield _line("one request", _latencies(alone, output))
    yield _line("knee", f"{number(rate)} requests/s, past which a request takes over {KNEE_SLOWDOWN} times as long")
    yield _line("at the knee", _latencies(at_knee, output))
    yield _line(
        "offline throughput",
        f"{number(served)} requests/s, {number(served * output)} tokens/s, in batches of {offline.largest_batch:,}",
    )


def _latencies(outcome: Outcome, output: int) -> str:
    text = f"TTFT {duration(outcome.ttft)}"
    if output > 1:
        text += f", TPOT {duration((outcome.e2e - outcome.ttft) / (output - 1))}"
    return text


def _line(name: str, value: str) -> str:
    return f"  {name:<20}{value}"


def _gib(size: int) -> str:
    return f"{size / sizing.GIB:.2f} GiB"
