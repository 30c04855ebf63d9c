"""The `pagemill` command. Each subcommand is imported only when it is used."""

import importlib
import os
import sys

from pagemill.engine.errors import StartupError

COMMANDS = {
    "serve": ("pagemill.server.serve", "serve a model over OpenAI's and Anthropic's APIs"),
    "chat": ("pagemill.server.terminal_chat", "chat with a running server in the terminal"),
    "run-batch": ("pagemill.server.batch.cli", "answer a file of requests in OpenAI's batch format"),
    "bench": ("pagemill.benchmarks.cli", "load-test a server, or run the experiments"),
    "plan": ("pagemill.server.plan", "list the models that fit a card, or predict one's memory and speed"),
    "check": ("pagemill.engine.check.cli", "check the GPU's kernels for correctness and speed"),
}
USAGE = "\n".join(
    [
        "usage: pagemill COMMAND [--help] ...\n",
        *(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items()),
        f"  {'--version':<11}print the version",
    ]
)


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        from importlib.metadata import version

        print(version("pagemill") if command == "--version" else USAGE)
        return 0
    if command not in COMMANDS:
        print(f"pagemill: {command!r} is not a command. Choose one of: {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    if command == "serve" and not any(argument.startswith(("-h", "--help")) for argument in arguments):
        # From a cold disk, the imports alone take many seconds.
        print("Starting pagemill. The model is loaded next, and a first start may take minutes.", file=sys.stderr)
    try:
        status: int = importlib.import_module(COMMANDS[command][0]).main(arguments)
    except StartupError as error:
        print(f"pagemill: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Redirect stdout, or the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
