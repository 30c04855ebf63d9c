"""`pagemill check` tests the GPU path, and times it against the card's limits. It needs only the engine's packages."""

import argparse
import json
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pagemill.engine.check.findings import Finding
from pagemill.engine.check.shapes import (
    DRAFTERS,
    MINIATURE,
    PUBLISHED,
    drafter_for,
    miniature_of,
    scaled_for_ranks,
    write_config,
)
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.errors import StartupError
from pagemill.engine.models.shard import Shard
from pagemill.engine.options import EngineOptions
from pagemill.engine.spec_decode import choose_drafts
from pagemill.engine.start import driver
from pagemill.engine.start.preflight import choose_device

SUMMARY = "Test the GPU path on this card, and time it against the card's limits."
FORMAT_VERSION = 1
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
# Each finding comes with its check's name and title.
Findings = Iterator[tuple[str, str, Finding]]


def main(argv: list[str]) -> int:
    """Returns 0 if nothing failed, 1 if something did, and 2 if the checks could not start."""
    parser = argparse.ArgumentParser(prog="pagemill check", description=SUMMARY, allow_abbrev=False)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", metavar="MODEL", help="a checkpoint, named as for pagemill serve")
    model.add_argument("--shape", type=str.upper, choices=PUBLISHED, help="dummy weights of this size (default: 4B)")
    drafter_help = "a block drafter, or dflash or dflash2 for their shapes. Without --model, its weights are dummy too"
    parser.add_argument("--draft-model", metavar="MODEL", help=drafter_help)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--golden", metavar="FILE", help="only compare the model with these stored logprobs")
    formats = ("int8", "int4", "fp8")
    parser.add_argument("--quantization", choices=formats, help="quantise the weights, if the model does not fit")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto", help="as for pagemill serve")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, metavar="N", help="test on N GPUs")
    mode.add_argument("--target", choices=TARGETS, help="only compile every kernel for this architecture")
    mode.add_argument("--tune", action="store_true", help="time every candidate, and cache the fastest for `serve`")
    mode.add_argument("--profile", action="store_true", help="list each kernel's time in the usual kinds of step")
    mode.add_argument("--report", action="store_true", help="check and time several models, most important first")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these checks, such as kernels or stream")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu interprets a miniature model")
    output_help = "the report (default: %(default)s)"
    parser.add_argument("--output", metavar="FILE", type=Path, default="pagemill-check.json", help=output_help)
    flags = parser.parse_args(argv)
    if flags.golden and not flags.model:
        parser.error("--golden needs --model")
    if flags.tensor_parallel_size < 1 or (flags.golden and flags.tensor_parallel_size > 1):
        parser.error("--tensor-parallel-size is at least 1, and does not go with --golden")
    if flags.report and (flags.model or flags.shape or flags.quantization or flags.tensor_parallel_size > 1):
        parser.error("--report chooses its own models, on one GPU")
    if flags.model and flags.draft_model in DRAFTERS:
        parser.error("with --model, --draft-model needs a checkpoint")
    if flags.only and flags.target:
        parser.error("--only does not go with --target")
    try:
        flags.folder = flags.model and str(hub.fetch(flags.model, tokenizer=False, images=True))
        if flags.draft_model and flags.draft_model not in DRAFTERS:
            flags.draft_model = str(hub.fetch_drafter(flags.draft_model, weights=bool(flags.model)))
        with tempfile.TemporaryDirectory() as scratch:
            return _report(_findings(flags, scratch), flags)
    except StartupError as error:
        print(f"pagemill check: {error}", file=sys.stderr)
        return 2


def _options(flags: argparse.Namespace, scratch: str, shape_name: str | None, drafter: str | None) -> EngineOptions:
    interpreted = flags.device == "cpu" and not flags.target
    shape = PUBLISHED[shape_name or "4B"]
    if interpreted:
        shape = miniature_of(shape) if shape_name else MINIATURE
        shape = scaled_for_ranks(shape, flags.tensor_parallel_size)
    folder = flags.folder or write_config(tempfile.mkdtemp(dir=scratch), shape)
    config = read_config(folder)
    if drafter in DRAFTERS:
        drafter = write_config(tempfile.mkdtemp(dir=scratch), drafter_for(config, drafter))
    options = EngineOptions(folder, device=flags.device, kernels="triton", quantization=flags.quantization)
    options = replace(options, kv_cache_dtype=flags.kv_cache_dtype, tensor_parallel_size=flags.tensor_parallel_size)
    options = replace(options, draft_model=drafter)
    # These raise if the model cannot be split over that many ranks, or if the drafter does not fit it.
    Shard(0, flags.tensor_parallel_size).config(config)
    choose_drafts(options, config, has_mtp=False)
    if interpreted:
        options = replace(options, max_num_seqs=4, max_num_batched_tokens=32, kv_cache_memory_bytes=2**25)
    return options if flags.model else replace(options, load_format="dummy")


def _findings(flags: argparse.Namespace, scratch: str) -> Findings:
    """Raises for any unusable flag at once. The checks run only as the result is iterated."""
    options = _options(flags, scratch, flags.shape, flags.draft_model)
    try:
        from pagemill.engine.check import suites, targets
        from pagemill.engine.check.context import CheckContext
        from pagemill.engine.check.golden import Golden
        from pagemill.engine.check.worker import run_isolated
        from pagemill.engine.distributed.workers import check_machine
    except ImportError as error:
        raise StartupError(f"{error}. Install torch, triton, safetensors and numpy; triton needs Linux.") from None
    if flags.target:
        compiled = targets.compile_all(options, int(flags.target.removeprefix("sm_")))
        return (("target", f"Every variant, compiled for {flags.target}", finding) for finding in compiled)
    if flags.golden and Golden.read(flags.golden).greatest_token >= read_config(options.folder).vocab_size:
        raise StartupError(f"{flags.golden} has tokens that this model lacks. Name the model that it was made from.")
    try:
        choose_device(flags.device, "triton")
    except StartupError as error:
        raise StartupError(f"{error} With --target sm_86, the kernels are compiled without a GPU.") from None

    if flags.tensor_parallel_size > 1:
        check_machine(flags.tensor_parallel_size, flags.device)
    groups = suites.groups_for(flags)

    def run() -> Findings:
        for group in groups:
            own = replace(_options(flags, scratch, group.shape or flags.shape, group.drafter), **group.options)
            prefix = f"{group.label}: " if group.label else ""
            for check, finding in run_isolated(CheckContext(own, flags.golden), group.checks):
                yield check.__name__, f"{prefix}{check.__doc__}", replace(finding, setup=group.label)

    return run()


def _report(findings: Findings, flags: argparse.Namespace) -> int:
    began, machine, last_title = time.monotonic(), _machine(flags), None
    records: list[dict[str, Any]] = []

    def save(complete: bool) -> None:
        report = {"version": FORMAT_VERSION, "complete": complete, "machine": machine, "findings": records}
        try:
            flags.output.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise StartupError(f"{flags.output} cannot be written ({error.strerror}). Name another --output.") from None

    save(complete=False)
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    for check, title, finding in findings:
        if title != last_title:
            print(f"\n{title}")
            last_title = title
        print(finding.line(), flush=True)
        records.append(finding.record(check))
        save(complete=False)
    save(complete=True)
    failed, skipped = (sum(record["status"] == status for record in records) for status in ("FAILED", "skipped"))
    seconds = time.monotonic() - began
    print(f"\n{failed} failed and {skipped} skipped of {len(records)}, in {seconds:.0f} s. Saved as {flags.output}.")
    return int(failed > 0)


def _machine(flags: argparse.Namespace) -> dict[str, str]:
    import torch
    import triton

    machine = {"python": platform.python_version(), "torch": str(torch.__version__), "triton": triton.__version__}
    name = Path(flags.model).name if flags.model else "dummy"
    kv = "FP8 KV" if flags.kv_cache_dtype == "fp8" else None
    machine["model"] = " ".join(filter(None, [name, flags.shape, flags.quantization, kv]))
    if flags.draft_model:
        machine["drafter"] = Path(flags.draft_model).name
    if flags.tensor_parallel_size > 1:
        machine["ranks"] = str(flags.tensor_parallel_size)
    if flags.target or flags.device == "cpu":
        return machine | {"device": flags.target or "interpreter"}
    card, found = torch.cuda.get_device_properties(0), driver.first_card()
    machine["device"] = f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
    machine["driver"] = str(found.driver) if found else "unknown"
    return machine
