"""PDL is safe: before its wait, a kernel writes nothing and reads only weights, and no path skips it.

This reads the PTX, since the compiler may move what the source has in the right order.
"""

import re
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
import triton
import triton.language as tl
from block_cases import chain_of
from rigs import META, launches_for, rig_of

from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.cases import make_matrix
from pagemill.engine.tuning.selftest.compiling import binary_for, distinct, parallel_map, recorded
from pagemill.kernels import triton as triton_kernels
from pagemill.kernels.triton.fp8_gemm import fp8_gemm
from pagemill.kernels.triton.launch import launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.weights import Experts, MatrixFormat

REGISTER = r"%\w+"
SETUPS = [{}, {"quantization": "int4", "speculation": "off"}, {"enable_lora": True}]
SETUPS += [{"shape": "35B-A3B", "quantization": "fp8", "kv_cache_dtype": "fp8", "cpu_offload_gb": 2}]
SETUPS += [{"drafter": "dflash2"}]


def weights_of(part):
    if torch.is_tensor(part):
        return {id(part)}
    if isinstance(part, Enum | ModuleType):  # These refer back to themselves.
        return set()
    if isinstance(part, Experts):  # A step writes its staging buffers, so they are not weights.
        return weights_of(part.tensors)
    inner = part if isinstance(part, list | tuple) else getattr(part, "__dict__", {}).values()
    return set().union(*map(weights_of, inner))


def faults(each, weights, capability=90):
    binary, given = binary_for(each, capability), dict(zip(each.kernel.arg_names, each.args)) | each.options
    parameters = [name for name, kind in binary.src.signature.items() if kind != "constexpr"]
    body = re.sub(r"//.*|\.loc.*|\$\w+:", "", binary.asm["ptx"]).split(".entry")[1].partition("{")[2]
    before, wait, _ = re.split(r"((?:@\S+\s+)?griddepcontrol\.wait|$)", body, maxsplit=1)
    if wait != "griddepcontrol.wait":
        return ["no wait that every thread makes"]
    found = ["a load that the assembler may move"] * bool(re.search(r"ld\.global\S*\.nc", body))
    # This maps each register to the tensors that its value was computed from.
    sources = {}
    for statement in before.split(";"):
        operation, *operands = re.sub(r"@\S+", "", statement.strip().strip("{}")).split(None, 1) or [""]
        targets, rest = re.match(r"(\{.*?\}|[^,]*)(.*)", "".join(operands), re.S).groups()
        origin = set().union(*(sources.get(register, ()) for register in re.findall(REGISTER, rest)))
        if operation.startswith("ld.param"):
            origin = {
                parameters[int(index)] for index in re.findall(r"_param_(\d+)", rest) if int(index) < len(parameters)
            }
            origin = {name for name in origin if torch.is_tensor(given[name])}
        elif re.match(r"bra|brx|ret|exit|call", operation):
            found.append("a branch before the wait")
        elif re.match(r"(st|atom|red)\b(?!.*shared)", operation):
            found.append("a write before the wait")
        elif re.match(r"(ld|ldu|cp)\..*global", operation):
            found += [f"{name} is read before the wait" for name in origin if id(given[name]) not in weights]
            found += ["a read of unknown origin"] * (not origin)
        sources |= dict.fromkeys(re.findall(REGISTER, targets), origin)
    return sorted(set(found))


@pytest.mark.parametrize("options", SETUPS, ids=str)
def test_every_kernel_waits_before_it_depends_on_another(options):
    launches = [
        replace(each, options=each.options | {"launch_pdl": True}) for each in launches_for(90, True, **options)
    ]
    launches = distinct(launches)
    found = parallel_map(partial(faults, weights=weights_of(rig_of(layers=4, **options).model)), launches)
    assert {each.kernel.fn.__name__: fault for each, fault in zip(launches, found) if fault} == {}


def test_those_are_all_the_kernels():
    """The kernels that the tuned DeltaNet kernel and `torch._scaled_mm` replace, and GGUF's, are added by hand."""
    rig = rig_of(layers=4, candidates=True)
    kernels = triton_kernels.TritonKernels(META, tuning=replace(rig.kernels.tuning, replay_from=None, pdl=True))
    plain = distinct(recorded(lambda: warmup.run(rig.runner(kernels), warmup.dummy_step([4], []))))
    x, matrix = (
        torch.empty(65, 256, dtype=rig.dtype),
        make_matrix(256, 256, rig.dtype, MatrixFormat.FP8, 256, tail_rows=16),
    )
    plain += recorded(lambda: fp8_gemm(x, matrix, False, None, kernels.tuning.fp8_tile(65), kernels.tuning))
    plain += recorded(lambda: kernels.linear(x[:1], chain_of({"Q5_0": 16, "Q8_0": 16, "dense": 16}, 256, x.dtype)))
    assert not any(parallel_map(partial(faults, weights=weights_of(rig.model)), plain))
    launches = plain + [each for options in SETUPS for each in launches_for(90, candidates=True, **options)]
    sources = "".join(path.read_text() for path in Path(triton_kernels.__file__).parent.glob("*.py"))
    named = set(re.findall(r"(?:\blaunch\(\s*|kernel, options = )(\w+),", sources)) - {"kernel"}
    assert {each.kernel.fn.__name__ for each in launches} == named


@triton.jit
def _scale(out, x, weight, count, SLIP: tl.constexpr):
    at = tl.arange(0, 128)
    scale = tl.load(weight + at)
    if SLIP == "reads":
        scale += tl.load(x + at)
    if SLIP == "writes":
        tl.store(out + 128 + at, scale)
    if SLIP == "returns":  # noqa: SIM102
        if tl.program_id(0) >= count:
            return
    if SLIP != "forgets":
        await_inputs()
    tl.store(out + at, scale * tl.load(x + 128 + at))


@pytest.mark.parametrize(
    ("slip", "found"),
    [
        ("", []),
        ("reads", ["x is read before the wait"]),
        ("writes", ["a write before the wait"]),
        ("returns", ["a branch before the wait"]),
        ("forgets", ["no wait that every thread makes"]),
    ],
)
def test_a_misplaced_wait_is_caught(slip, found):
    out, x, weight = (torch.empty(256, device=META) for _ in range(3))
    (each,) = recorded(lambda: launch(_scale, (1,), out, x=x, weight=weight, count=5, SLIP=slip, launch_pdl=True))
    assert faults(each, {id(weight)}) == found
