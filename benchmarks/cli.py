"""The command line of `pagemill bench`, `pagemill bench compare` and `pagemill bench wall`."""

import argparse
import asyncio
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from yarl import URL

from pagemill.benchmarks import results
from pagemill.benchmarks.arguments import count, positive
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.levels import DEFAULT_REQUESTS, run_load_test

# This bounds both the requests in a run and the tokens in a request.
_count = count(1_000_000)


def main(argv: list[str]) -> int:
    """Returns 0, or 1 if a request or an experiment failed."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    commands = {"compare": _compare, "wall": _wall}
    # SIGTERM raises KeyboardInterrupt, so that the servers which a benchmark started are stopped.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if argv and argv[0] in commands:
            return commands[argv[0]](argv[1:], console)
        return _load(argv, console)
    except BenchError as error:
        print(f"pagemill bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("pagemill bench: interrupted.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)


def _load(argv: list[str], console: Console) -> int:
    parser = argparse.ArgumentParser(
        prog="pagemill bench",
        description="Load any OpenAI-compatible server. Without --rate or --concurrency, measure offline throughput.",
        epilog="See also `pagemill bench wall --help` and `pagemill bench compare --help`.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--url", type=_url, default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--model", help="default: the first that the server lists")
    add("--api-key", metavar="KEY")
    level = parser.add_mutually_exclusive_group().add_argument
    level("--rate", type=positive, nargs="+", default=[], help="Poisson arrivals per second; one run for each value")
    level("--concurrency", type=_count, nargs="+", default=[], metavar="N", help="requests at a time; likewise")
    add("--requests", type=_count, metavar="N", help=f"in each run (default: {DEFAULT_REQUESTS}, or the whole file)")
    add("--prompt-tokens", type=_count, default=256, metavar="N", help="of synthetic prompts (default: %(default)s)")
    add("--output-tokens", type=_count, default=128, metavar="N", help="default: %(default)s")
    add("--chat", action="store_true", help="send synthetic prompts as chats, not completions")
    add("--replay", type=Path, metavar="FILE", help="send the requests of a JSONL or ShareGPT file")
    add("--extra-body", type=_object, default={}, metavar="JSON", help="fields for each request; null removes one")
    add("--max-first-token-ms", type=positive, default=2000, metavar="MS", help="goodput's TTFT limit (default: 2000)")
    add("--max-per-token-ms", type=positive, default=100, metavar="MS", help="goodput's TPOT limit (default: 100)")
    add("--timeout", type=positive, default=3600, metavar="SECONDS", help="for a request (default: %(default)s)")
    add("--seed", type=int, help="of prompts and arrivals (default: a new one, saved with the result)")
    add("--label", help="names the result in a comparison")
    add("--out", type=Path, metavar="FILE", help="write the result as JSON")
    result = asyncio.run(run_load_test(parser.parse_args(argv), console))
    return int(any(point.summary.failed for point in result.experiments["load"].points))


def _compare(argv: list[str], console: Console) -> int:
    # This import is deferred, because matplotlib takes a second to load.
    from pagemill.benchmarks.plots import compare

    parser = argparse.ArgumentParser(
        prog="pagemill bench compare", description="Draw load tests on one plot.", allow_abbrev=False
    )
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULT", help="a JSON result, or a folder of `wall`")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    flags = parser.parse_args(argv)
    compare([results.load(path) for path in flags.results], flags.out)
    console.print(f"Wrote {flags.out}")
    return 0


def _wall(argv: list[str], console: Console) -> int:
    from pagemill.benchmarks.wall.suite import EXPERIMENTS, run_wall

    parser = argparse.ArgumentParser(
        prog="pagemill bench wall",
        description="Find what limits a model on this machine. Run it again to go on after an interrupt.",
        epilog="Flags after `--` go to every `pagemill serve` that it starts.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--out", type=Path, required=True, metavar="DIR", help="for results.json and report.html")
    add("--quick", action="store_true", help="shorter requests and fewer of them")
    add("--only", nargs="+", choices=EXPERIMENTS, metavar="NAME", help="run these, even again: %(choices)s")
    add("--workloads", type=Path, metavar="FILE", help="TOML that changes some of the workloads' settings")
    split = argv.index("--") if "--" in argv else len(argv)
    flags = parser.parse_args(argv[:split], argparse.Namespace(serve_flags=argv[split + 1 :]))
    experiments = run_wall(flags, console).experiments.values()
    return int(any(each.error or any(point.summary.failed for point in each.points) for each in experiments))


def _url(text: str) -> str:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return str(url.with_query(None)).rstrip("/").removesuffix("/completions").removesuffix("/chat")
    raise argparse.ArgumentTypeError(f"{text!r} is not an http or https address")


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
