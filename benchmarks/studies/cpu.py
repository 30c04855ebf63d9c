"""pagemill on a CPU, over HTTP, against the machine's limits and against llama.cpp with the same weights and threads.

    python -m pagemill.benchmarks.studies.cpu MODEL --work stream prompt streams
    python -m pagemill.benchmarks.studies.cpu MODEL --llama-server PATH --weights int4=MODEL.q4_0.gguf

Both servers stay up and take each piece of work in turn, with the limits measured in between, so that a noisy machine
treats them alike. Each figure is the median of its rounds. Neither server speculates or reuses a prompt.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from statistics import median

import torch

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, launch, serve
from pagemill.benchmarks.load import run
from pagemill.benchmarks.planner.hardware import weight_bytes
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.models.spec import ModelConfig
from pagemill.kernels.cpu import CpuKernels, read_bandwidth

QUANTIZATION = {"bfloat16": None, "int8": "int8", "int4": "int4"}
STREAMS = 16


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    output: int
    decode_only: bool = False  # timed from the moment when every request has its first token

    def __str__(self) -> str:
        if self.decode_only:
            return "one stream" if self.requests == 1 else f"{self.requests} streams"
        if self.output == 1:
            return f"a {self.prompt}-token prompt"
        return f"{self.requests} requests, {self.prompt} in and {self.output} out"


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second


def tokens_per_second(server: Server, work: Work) -> float:
    """Of the prompt if that is all the work, and else of the output."""
    records = run(server.url, token_calls(work.requests, work.prompt, work.output)).records
    for record in records:
        if record.error or (record.prompt_tokens, record.output_tokens) != (work.prompt, work.output):
            cause = record.error or f"{record.prompt_tokens} tokens went in and {record.output_tokens} came out"
            raise BenchError(f"{work} failed at {server.url}: {cause}")
    start, end = min(record.sent for record in records), max(record.chunks[-1][0] for record in records)
    if work.output == 1:
        return work.prompt / (end - start)
    if work.decode_only:
        start = max(record.chunks[0][0] for record in records)
    return sum(at > start for record in records for at in record.token_times) / (end - start)


def share_of_limit(rate: float, work: Work, config: ModelConfig, weights: str, limits: Limits) -> tuple[float, str]:
    """Against the time that the matrices alone need, with a step bound by the slower of bandwidth and arithmetic."""
    layers = 2 * config.layer_parameters / limits.arithmetic
    if work.output == 1:
        return rate * layers, "arithmetic"
    reading = weight_bytes(config, QUANTIZATION[weights])[1] / limits.bandwidth
    multiplying = work.requests * (layers + 2 * config.vocab_size * config.width / limits.arithmetic)
    token = max(reading, multiplying) / work.requests + (0 if work.decode_only else layers * work.prompt / work.output)
    return rate * token, "arithmetic" if multiplying > reading else "bandwidth" if work.decode_only else "both"


def matrix_rate(config: ModelConfig, weights: str) -> float:
    """torch's best on one of the model's MLP matrices: in float32 or bfloat16, or in int8 too for quantised weights."""
    best, shape = 0.0, (256, config.width, config.mlp_width)
    for dtype in (torch.float32, torch.bfloat16, *([torch.int8] if QUANTIZATION[weights] else [])):
        x, matrix = torch.randn(shape[:2]).to(dtype), torch.randn(shape[2], shape[1]).to(dtype).T
        multiply, until = torch._int_mm if dtype == torch.int8 else torch.mm, time.perf_counter() + 0.25
        while (start := time.perf_counter()) < until:
            multiply(x, matrix)
            best = max(best, 2 * torch.Size(shape).numel() / (time.perf_counter() - start))
    return best


def start_llama(program: str, gguf: str, threads: int) -> AbstractContextManager[Server]:
    flags = f"-np {STREAMS} -c 16384 -kvu -t {threads} --cache-ram 0 --host 127.0.0.1 --port {{port}}"
    return launch([program, "-m", gguf, *flags.split()])


def compare(servers: list[Server], works: list[Work], rounds: int, config: ModelConfig, weights: str) -> Iterator[str]:
    for server in servers:  # the first use of memory is slow
        tokens_per_second(server, Work(max(work.requests for work in works), 2, 2))
    for work in works:
        rates, limits = [], []
        for _ in range(rounds):
            limits.append((read_bandwidth(1.0), matrix_rate(config, weights)))
            rates.append([tokens_per_second(server, work) for server in servers])
        ours, *theirs = map(median, zip(*rates))
        limit = Limits(*map(median, zip(*limits)))
        share, bound = share_of_limit(ours, work, config, weights, limit)
        peer = "| "
        if theirs:
            ratios = [mine / other for mine, other in rates]
            peer = f"{theirs[0]:.1f} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield (
            f"| {weights} | {work} | {ours:.1f} | {peer} | {share:.0%} of {bound} | "
            f"{limit.bandwidth / 1e9:.0f} GB/s, {limit.arithmetic / 1e9:.0f} GOP/s |"
        )


def main() -> None:
    works = {
        "stream": Work(1, 8, 32, decode_only=True),
        "prompt": Work(1, 512, 1),
        "streams": Work(STREAMS, 2, 32, decode_only=True),
        "flood": Work(STREAMS, 256, 128),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a name on the hub")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument(
        "--weights", nargs="+", default=["bfloat16"], metavar="KIND[=GGUF]", help=", ".join(QUANTIZATION)
    )
    parser.add_argument("--work", nargs="+", choices=works, default=["stream", "prompt", "flood"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shorten", type=int, default=1, choices=(1, 2, 4, 8), help="divides the requests' lengths")
    arguments = parser.parse_args()
    kinds = [each.partition("=")[::2] for each in arguments.weights]
    if any(kind not in QUANTIZATION or bool(gguf) != bool(arguments.llama_server) for kind, gguf in kinds):
        parser.error(f"--weights takes {', '.join(QUANTIZATION)}, each with =GGUF exactly if --llama-server is given")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = [
        replace(work, prompt=max(2, work.prompt // arguments.shorten), output=max(1, work.output // arguments.shorten))
        for work in map(works.__getitem__, arguments.work)
    ]

    folder, kernels = fetch(arguments.model), CpuKernels()
    torch.set_num_threads(kernels.threads)
    print(f"{kernels.threads} threads, {kernels.path} kernels, in tokens a second.\n")
    print("| weights | work | pagemill | llama.cpp | ratio (range) | pagemill's share | limits |\n" + "|---" * 7 + "|")
    for kind, gguf in kinds:
        flags = ["--device", "cpu", "--dtype", "bfloat16", "--speculation", "off", "--no-enable-prefix-caching"]
        flags += ["--quantization", kind] if QUANTIZATION[kind] else []
        with ExitStack() as stack:
            servers = [stack.enter_context(serve(str(folder), *flags))]
            if gguf:
                servers.append(stack.enter_context(start_llama(arguments.llama_server, gguf, kernels.threads)))
            for line in compare(servers, chosen, arguments.rounds, read_config(folder), kind):
                print(line, flush=True)


if __name__ == "__main__":
    main()
