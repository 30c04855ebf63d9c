"""`pagemill plan`. The planner adds its own flags for the GPU and the workload, and the rest are those of `serve`."""

from dataclasses import replace

from pagemill.benchmarks.planner.cli import parse_flags, print_family, print_plan
from pagemill.engine.errors import StartupError
from pagemill.server.flags import read_settings
from pagemill.server.logs import start_logging
from pagemill.server.model import find_drafter, find_weights
from pagemill.server.settings import CHECKPOINT_METHODS


def main(argv: list[str]) -> int:
    flags, serve_flags = parse_flags(argv)
    # A plan is usually for another machine, so this machine's PAGEMILL_* and VLLM_* variables are not read.
    settings, notices = read_settings(serve_flags, environ={})
    if settings.dtype == "float32" or settings.serves_adapters or settings.replicas:
        notices.append("The plan is for one engine with 16-bit activations and no LoRA adapters.")
    start_logging(settings, notices)
    if not settings.model:
        if settings.quantization in (*CHECKPOINT_METHODS, "auto"):
            raise StartupError(f"--quantization {settings.quantization} needs a model. Name one, or leave it out.")
        print_family(replace(settings.engine_options(""), quantize_to_fit=False), flags, serve_flags)
        return 0
    name, folder, _ = find_weights(settings, weights=False)
    options = replace(settings.engine_options(folder), draft_model=find_drafter(settings, weights=False))
    print_plan(name, options, flags)
    return 0
