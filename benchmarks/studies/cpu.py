"""pagemill on a CPU against llama.cpp, over HTTP, with the same weights and threads.

Both servers stay up and take each piece of work in turn. Neither speculates or reuses a prompt.
"""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, launch, serve
from pagemill.benchmarks.load import run
from pagemill.benchmarks.studies.turns import in_turns
from pagemill.benchmarks.workloads import token_calls
from pagemill.kernels.cpu import CpuKernels

STREAMS = 16


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    output: int
    decode_only: bool = False  # timed from the moment when every request has its first token


WORKS = {
    "stream": Work(1, 8, 32, decode_only=True),
    "prompt": Work(1, 512, 1),
    "streams": Work(STREAMS, 2, 32, decode_only=True),
    "flood": Work(STREAMS, 256, 128),
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pagemill.")
    parser.add_argument("model", help="a folder or a name on the hub")
    parser.add_argument("--llama", nargs=2, metavar=("SERVER", "GGUF"), help="llama-server, and the weights for it")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=["stream", "prompt", "flood"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    kernels, works = CpuKernels(), {name: WORKS[name] for name in arguments.work}
    print(f"{kernels.threads} threads, {kernels.path} kernels")
    with ExitStack() as stack:
        servers = {}
        if arguments.llama:
            program, gguf = arguments.llama
            settings = (
                f"-np {STREAMS} -c 16384 -kvu -t {kernels.threads} --cache-ram 0 --host 127.0.0.1 --port {{port}}"
            )
            servers["llama.cpp"] = stack.enter_context(launch([program, "-m", gguf, *settings.split()]))
        flags += ["--device", "cpu", "--speculation", "off", "--no-enable-prefix-caching"]
        servers["pagemill"] = stack.enter_context(serve(arguments.model, *flags))
        for server in servers.values():  # the first use of memory is slow
            tokens_per_second(server, Work(max(work.requests for work in works.values()), 2, 2))
        for name, work in works.items():
            sides = {side: partial(tokens_per_second, server, work) for side, server in servers.items()}
            print(f"{name}: {in_turns(arguments.rounds, sides)}", flush=True)


if __name__ == "__main__":
    main()
