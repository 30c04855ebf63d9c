"""Does `pagemill bench` measure what guidellm does?

In turns, ours runs before and after guidellm, and its two runs show how far the machine drifted. Together, both load
the server at once with the same number of streams, so any drift hits both alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from pagemill.benchmarks import cli, results
from pagemill.benchmarks.launch import serve

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 48
MEASURES = ("output tokens/s", "first token, ms", "time a token, ms", "whole request, ms")
# guidellm sends no temperature and repeats its prompts, so the server is made to treat both clients alike.
FLAGS = ("--speculation", "off", "--no-enable-prefix-caching", "--override-generation-config", '{"temperature": 0}')


def ours(url: str, streams: int, requests: int, folder: Path) -> list[float]:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--output-tokens", OUTPUT_TOKENS]
    flags = ["--url", url, "--concurrency", streams, "--requests", requests, *sizes, "--out", folder / "ours.json"]
    with redirect_stdout(sys.stderr):
        if cli.main([str(flag) for flag in flags]):
            raise SystemExit("A request failed.")
    summary = results.load(folder / "ours.json").experiments["load"].points[0].summary
    medians = (summary.first_token.p50, summary.per_token.p50, summary.total.p50)
    return [summary.output_tokens_per_second, *(1000 * median for median in medians)]


def theirs(guidellm: str, url: str, streams: int, requests: int, folder: Path) -> list[float]:
    command = [
        *(guidellm, "run", "--disable-console"),
        *("--backend", f"kind=openai_http,target={url},request_format=/v1/completions"),
        *("--profile", f"kind=concurrent,streams={streams}"),
        *("--constraint", f"kind=max_requests,count={requests}"),
        *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--output", "kind=json,path=theirs.json"),
    ]
    subprocess.run(command, check=True, cwd=folder)
    metrics = json.loads((folder / "theirs.json").read_text())["benchmarks"][0]["metrics"]
    return [
        metrics["output_tokens_per_second"]["successful"]["mean"],
        metrics["time_to_first_token_ms"]["successful"]["median"],
        metrics["inter_token_latency_ms"]["successful"]["median"],
        metrics["request_latency"]["successful"]["median"] * 1000,
    ]


def show(title: str, other: list[float], *own: list[float]) -> None:
    for name, reference, *values in zip(MEASURES, other, *own):
        runs = " and ".join(f"{value:.1f}" for value in values)
        print(f"| {title} | {name} | {runs} | {reference:.1f} | {statistics.mean(values) / reference - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--guidellm", default="guidellm", help="its executable, of version 0.8")
    parser.add_argument("--in-turns", type=int, nargs="*", default=[1, 8], metavar="STREAMS")
    parser.add_argument("--together", type=int, nargs="*", default=[1, 4], metavar="STREAMS")
    flags = parser.parse_args()
    print("| streams | measure | pagemill bench | guidellm | difference |")
    with serve(flags.model, *FLAGS) as server, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        for streams in flags.in_turns:
            load = (server.url, streams, 16 + 4 * streams, Path(folder))
            before = ours(*load)
            show(f"{streams}, in turns", theirs(flags.guidellm, *load), before, ours(*load))
        for streams in flags.together:
            load = (server.url, streams, 12 + 12 * streams, Path(folder))
            other = threads.submit(theirs, flags.guidellm, *load)
            while not other.done() and not server.metrics()["vllm:num_requests_running"]:
                time.sleep(0.1)
            own = ours(*load)
            show(f"{streams} each, together", other.result(), own)


if __name__ == "__main__":
    main()
