"""What the compiler makes of the launches that the 4B really asks for."""

import json
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from binaries import CAPABILITIES, compile_all, uses_tensor_cores, uses_tf32, widest_load
from rigs import META, launches_for, rig_of, shape_of

from pagemill.engine.check import targets
from pagemill.engine.check.cli import main
from pagemill.engine.check.targets import compiled
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.start import warmup
from pagemill.engine.tuning.candidates import with_candidates
from pagemill.engine.tuning.selftest.compiling import compile_for, recorded
from pagemill.kernels import triton as triton_kernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import launch
from pagemill.kernels.triton.tiles import GemmTile
from pagemill.kernels.triton.tuning import for_target
from pagemill.kernels.weights import MatrixFormat

# The kernels that move weights, state, KV or logits in a decode step.
BULK = {"deltanet_generate", "attend_splits", "gemm", "scan", "norm", "swiglu"}


def kernels_for(capability, **changes):
    return TritonKernels(META, tuning=replace(for_target(capability), **changes))


def gemms(capability, tokens, quantization="int4", **changes):
    block, kernels = (
        rig_of(layers=4, quantization=quantization).model.decoder.blocks[1],
        kernels_for(capability, **changes),
    )
    x = torch.empty((tokens, block.norm.weight.numel()), dtype=torch.bfloat16, device=META)
    return recorded(lambda: block.gate_up(ForwardContext(kernels, None, None, None), x, block.norm, swiglu=True))[-1:]


def decode_launches(capability, tuning=None):
    runner = rig_of(layers=4).runner(TritonKernels(META, tuning=tuning or for_target(capability)))
    return recorded(partial(warmup.run, runner, warmup.dummy_step([4], [])))


@cache
def decode_kernels(capability):
    chosen = with_candidates(for_target(capability), *shape_of(rig_of(layers=4)))
    more = gemms(capability, 1) + decode_launches(capability, chosen)
    return compile_all(decode_launches(capability) + more, capability)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_and_fits(capability):
    launches = launches_for(capability, shape="4B seeing") + launches_for(capability, candidates=True)
    launches += gemms(capability, 1) + gemms(capability, 4096)
    launches += gemms(capability, 1, None, deterministic=True)
    kernels = compile_all(launches, capability)
    assert [kernel for kernel in kernels if not kernel.fits] == []
    assert [kernel for kernel in kernels if uses_tf32(kernel)] == []
    assert all(
        uses_tensor_cores(kernel) for kernel in kernels if kernel.name in ("attend_splits", "gemm", "scan_chunks")
    )
    assert any("griddepcontrol" in kernel.ptx for kernel in kernels) == (capability >= 90)
    # Dequantising reads small integers as subnormal floats.
    assert not any(
        re.search(r"(mul|fma)\S*\.ftz", kernel.ptx) for kernel in kernels if kernel.name in ("gemm", "dequantise")
    )


@pytest.mark.parametrize("capability", [86, 90])
def test_the_27b_compiles_and_fits(capability):
    """Its ratios of heads are not powers of two, so its tiles are padded."""
    launches = launches_for(capability, shape="27B") + launches_for(capability, candidates=True, shape="27B")
    assert [kernel for kernel in compile_all(launches, capability) if not kernel.fits or uses_tf32(kernel)] == []


def test_a_target_needs_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(targets, "SETUPS", {"default": {}})
    assert main(["--target", "sm_86", "--output", str(tmp_path / "out.json")]) == 0
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert all(set(finding["figures"]) == {"registers", "spilled", "shared"} for finding in findings)
    assert "default: attend_splits" in capsys.readouterr().out


def test_a_tile_too_large_for_a_card_is_caught():
    (oversized,) = gemms(86, 1, None, gemms={(MatrixFormat.DENSE, "swiglu", 2560, 1): GemmTile(32, 32, 128, 1, 4, 9)})
    assert compiled("", oversized, 86).status == "FAILED"


@pytest.mark.parametrize("capability", [86, 90])
def test_decode_kernels_do_not_spill(capability):
    assert [kernel for kernel in decode_kernels(capability) if kernel.spilled_bytes] == []


@pytest.mark.parametrize("capability", [86, 90])
def test_bulk_loads_are_16_bytes_wide(capability):
    widths = {(kernel.name, widest_load(kernel)) for kernel in decode_kernels(capability) if kernel.name in BULK}
    assert widths == {(name, 16) for name in BULK}


@triton.jit
def _square(x, SIZE: tl.constexpr):
    at = x + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tile = tl.load(at)
    tl.store(at, tl.dot(tile, tile))


def square(x, size, **options):
    return compile_for(recorded(lambda: launch(_square, (1,), x, SIZE=size, **options))[0], 86)


def test_spills_small_loads_and_tf32_are_caught():
    x = torch.empty(2**14, device=META)
    assert square(x.half(), 64, num_warps=1, maxnreg=32).spilled_bytes
    assert widest_load(square(x[1:], 32)) == 4
    assert uses_tf32(square(x, 32))


def test_float32_loses_no_precision_on_a_gpu():
    rig = rig_of("miniature", dtype="float32", quantization="int8")
    launches = recorded(partial(warmup.visit_kernels, rig.runner(kernels_for(80))))
    dotting = {each.kernel: each for each in launches if "dot(" in each.kernel.src}
    assert len(dotting) >= 3
    assert not any(uses_tensor_cores(kernel) for kernel in compile_all(dotting.values(), 80))


def test_every_gemm_names_its_precision():
    sources = Path(triton_kernels.__file__).parent.glob("*.py")
    assert [path.name for path in sources if "tl.dot(" in path.read_text()] == ["launch.py"]
