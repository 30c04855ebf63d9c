"""Runs the GEMMs of the Arm paths under qemu. On an Arm machine, the other tests run these paths directly."""

import platform
import shutil
import subprocess
from ctypes import sizeof, string_at
from pathlib import Path

import numpy as np
import pytest
import torch
from matrix_cases import BLOCKS, INTEGERS, make_matrix, quantised_activations

from pagemill.kernels.cpu import build, structs

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOKENS = (1, 2, 3, 4, 6, 8, 13)
# Each emulated processor lacks the instructions of the paths before it.
PROCESSORS = {"arm_i8mm": "max", "arm_dotprod": "neoverse-n1"}

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason=f"needs {COMPILER} and {EMULATOR}",
)


def message(matrix, x):
    """Returns what linear_driver.cpp reads for one case."""
    layout = matrix.layout
    parts = [
        string_at(structs.of_matrix(matrix), sizeof(structs._Matrix)),
        *(
            b"" if part is None else part.view(torch.uint8).numpy()
            for part in (matrix.data, matrix.scales, matrix.zeros)
        ),
        string_at(structs.of_layout(layout), sizeof(structs._BlockLayout)) if layout else b"",
        np.array((layout and layout.table) or (), np.int8),
        x.numpy(),
        np.array([*TOKENS, 0], np.int64),
    ]
    return b"".join(len(part).to_bytes(8, "little") + part for part in map(bytes, parts))


@pytest.mark.parametrize("path", PROCESSORS)
def test_gemms_and_float16_match_the_reference(path, tmp_path):
    flags = [flag for flag in build.flags(path) if flag != "-shared"]
    source, program = Path(__file__).with_name("linear_driver.cpp"), tmp_path / "driver"
    # Optimising takes several times as long as the emulation.
    subprocess.run([COMPILER, *flags, "-Og", "-static", "-I", build.SOURCES, source, "-o", program], check=True)
    torch.manual_seed(0)
    x, kinds = torch.randn(max(TOKENS), 192), [torch.float16, *INTEGERS, *BLOCKS]
    matrices = [make_matrix(kind, 20) for kind in kinds]
    cases = b"".join(message(matrix, x) for matrix in matrices)
    output = subprocess.check_output([EMULATOR, "-cpu", PROCESSORS[path], program], input=cases)
    rest = torch.frombuffer(bytearray(output), dtype=torch.float32)

    for matrix in matrices:
        products, row, rest = rest.tensor_split([20 * sum(TOKENS), 20 * sum(TOKENS) + 192])
        results = products.view(-1, 20).split(TOKENS)
        torch.testing.assert_close(results[-1], (quantised_activations(x) if matrix.bits else x) @ matrix.dense().T)
        assert all(torch.equal(result, results[-1][: len(result)]) for result in results), matrix.kind
        torch.testing.assert_close(row, matrix.dense()[-1])

    exact = torch.arange(2**16).short().view(torch.float16).float()
    expected = torch.stack((exact, ((exact + exact.roll(-1)) / 2).half().float()))
    torch.testing.assert_close(rest.view(-1, 2, 4).transpose(0, 1).flatten(1), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", [*PROCESSORS, "portable"])
def test_every_kernel_is_valid_for_arm(path, tmp_path):
    build.compile_library([COMPILER, "-Wall", "-Werror", "-fsyntax-only"], path, tmp_path / "unused.so")
