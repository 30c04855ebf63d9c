"""How time and memory grow from a 3,000-token prompt to one of 30,000, and from 100 waiting requests to 1,000."""

import argparse
import random
import threading
import time
from dataclasses import dataclass

import psutil
from tokenizers import Tokenizer

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.workloads import token_calls, words
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import ModelConfig, read_config

FLAGS = ("--dtype", "float32", "--no-enable-prefix-caching", "--speculation", "off", "--max-num-seqs", "8")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: list[float]  # of the server and of the engine
    peak: list[int]  # resident bytes of each


def cost_of(server: Server, calls: list[Call]) -> Cost:
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    peak, done = [0] * len(processes), threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[:] = [max(old, process.memory_info().rss) for old, process in zip(peak, processes)]

    before, began = [sum(process.cpu_times()[:2]) for process in processes], time.perf_counter()
    threading.Thread(target=watch).start()
    try:
        records = load.run(server.url, calls).records
    finally:
        done.set()
    if errors := [record.error for record in records if record.error]:
        raise BenchError(errors[0])
    cpu = [sum(process.cpu_times()[:2]) - old for process, old in zip(processes, before)]
    return Cost(time.perf_counter() - began, cpu, peak)


def prompt_flops(config: ModelConfig, weight_bytes: int, tokens: int) -> float:
    """Computed: the layers' float32 matrices for each token, and causal attention for each pair of tokens."""
    layer_weights = weight_bytes / 4 - config.vocab_size * config.width * (1 if config.tied_head else 2)
    return 2 * layer_weights * tokens + 2 * config.attention_layers * config.heads * config.head_dim * tokens**2


def report(title: str, rest: Cost, small: Cost, large: Cost, work: float, pool_bytes: list[int]) -> None:
    print(f"{title}: the work grows {work:.1f} times (computed)")
    print(f"  time        {small.seconds:7.2f} s {large.seconds:7.2f} s  {large.seconds / small.seconds:.1f} times")
    for index, name in enumerate(("server", "engine")):
        grown = [(cost.peak[index] - rest.peak[index]) / 2**20 for cost in (small, large)]
        print(f"  {name} CPU  {small.cpu[index]:7.2f} s {large.cpu[index]:7.2f} s")
        print(f"  {name} MiB  {grown[0]:+7.1f}   {grown[1]:+7.1f}    over {rest.peak[index] / 2**20:.0f} when warm")
    if pool_bytes:
        print(f"  of which KV {pool_bytes[0] / 2**20:+7.1f}   {pool_bytes[1] / 2**20:+7.1f}    (computed)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    folder = hub.fetch(parser.parse_args().model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids, lengths = tokenizer.encode(words(30_000, random.Random(0))).ids, (3000, 30_000)
    with serve(str(folder), *FLAGS) as server:
        info = server.live()["info"]
        rest = cost_of(server, token_calls(8, 32, 8))
        small, large = (cost_of(server, token_calls(count, 32, 8)) for count in (100, 1000))
        report("100 and 1,000 requests at once, for 8 seats", rest, small, large, 10, [])
        rest = cost_of(server, token_calls(1, 100, 1))
        small, large = (cost_of(server, [Call(tokenizer.decode(ids[:length]), 1)]) for length in lengths)
    flops = [prompt_flops(read_config(folder), info["weight_bytes"], length) for length in lengths]
    kv = [-(-length // info["block_tokens"]) * info["block_bytes"] for length in lengths]
    report("Prompts of 3,000 and 30,000 tokens, as text", rest, small, large, flops[1] / flops[0], kv)


if __name__ == "__main__":
    main()
