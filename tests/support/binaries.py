"""Reads what Triton's compiler made."""

import re
import subprocess
from functools import partial

import triton

from pagemill.engine.check.cli import TARGETS
from pagemill.engine.tuning.selftest.compiling import binary_for, compile_for, distinct, parallel_map

CAPABILITIES = [int(target.removeprefix("sm_")) for target in TARGETS]


def compile_all(launches, capability):
    return parallel_map(partial(compile_for, capability=capability), distinct(launches))


def uses_tensor_cores(kernel):
    return re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.ptx) is not None


def uses_tf32(kernel):
    return re.search(r"mma\S*tf32", kernel.ptx) is not None


def widest_load(kernel):
    """Returns the size in bytes of the kernel's widest global load."""
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)", kernel.ptx)
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", kernel.ptx)
    return max([int(size, 0) for size in copies] + [int(count or 1) * int(bits) // 8 for count, bits in loads])


def loop_of(launch, capability, folder):
    """The machine instructions between the target of the longest backward branch and that branch."""
    (file := folder / f"{id(launch)}.cubin").write_bytes(binary_for(launch, capability).asm["cubin"])
    text = subprocess.check_output(
        [triton.knobs.nvidia.nvdisasm.path, "--print-code", file], text=True, stderr=subprocess.DEVNULL
    )
    loops = [text[label.end() :].rpartition(f"`({label[1]})")[0] for label in re.finditer(r"(\.L_x_\d+):", text)]
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z0-9]+)", max(loops, key=len))
    if found != ["BRA"]:  # every kernel ends in a branch to itself
        return found
    # A short loop is unrolled. Its body is then the code from the first MMA to the last, with the copies that were
    # started before.
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z0-9]+)", text)
    first, *_, last = (at for at, name in enumerate(code) if name.endswith("MMA"))
    return [name for name in code[:first] if name == "LDGSTS"] + code[first:last]
