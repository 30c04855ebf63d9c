"""Interprets the inline PTX of `dequant_ptx.py`, so that tests on a CPU run the assembly itself."""

import re

import numpy as np
import torch


def run_assembly(text: str, inputs: list[np.ndarray], outputs: list[np.dtype], pack: int) -> list[np.ndarray]:
    """Emulates `tl.inline_asm_elementwise`, for inputs of one shape whose `pack` elements fill 32-bit registers."""
    # Triton does not specify which elements share a register, so this packs distant ones, to expose any assumption.
    packed = [np.ascontiguousarray(each.reshape(pack, -1).T).view(np.uint32) for each in inputs]
    counts = [max(kind.itemsize * pack // 4, 1) for kind in outputs]
    registers = {f"${sum(counts) + index}": word for index, word in enumerate(np.hstack(packed).T)}
    for statement in filter(None, map(str.strip, text.strip()[1:-1].split(";"))):
        name, _, rest = statement.partition(" ")
        if name != ".reg":
            target, *sources = re.findall(r"\{.*?\}|[^\s,]+", rest)
            value = _execute(name, *(_read(source, registers, len(packed[0])) for source in sources))
            if target[0] == "{":
                low, high = re.findall(r"[$\w]+", target)
                registers[low], registers[high] = value & 0xFFFF, value >> 16
            else:
                registers[target] = value
    words = iter(registers[f"${index}"] for index in range(sum(counts)))
    made = [np.stack([next(words) for _ in range(count)], 1).view(kind) for count, kind in zip(counts, outputs)]
    # A single 16-bit element takes only the low half of its register.
    return [each[:, :pack].T.reshape(inputs[0].shape) for each in made]


def _read(operand: str, registers: dict[str, np.ndarray], size: int) -> np.ndarray:
    if operand[0] == "{":
        low, high = re.findall(r"\w+", operand)
        return registers[low] | registers[high] << 16
    return np.full(size, int(operand, 0), np.uint32) if operand[0].isdigit() else registers[operand]


def _execute(name: str, *sources: np.ndarray) -> np.ndarray:
    match name, sources:
        case "mov.b32", (a,):
            return a
        case "and.b32", (a, b):
            return a & b
        case "shl.b32", (a, b):
            return a << b
        case "mul.lo.u32", (a, b):
            return a * b
        case "shr.b32", (a, b):
            return a >> b
        # The bits of a, b and c together select one bit of the 8-bit truth table.
        case "lop3.b32", (a, b, c, table):
            result = np.zeros_like(a)
            for row in range(8):
                if table[0] >> row & 1:
                    result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            return result
        # Each selector nibble picks one of eight bytes. If its top bit is set, that byte's sign is replicated.
        case "prmt.b32", (a, b, selectors):
            nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
            chosen = np.take_along_axis(np.stack((a, b), 1).view(np.uint8), nibbles & 7, 1)
            chosen = np.where(nibbles > 7, (chosen >> 7) * np.uint8(255), chosen)
            return np.ascontiguousarray(chosen).view(np.uint32)[:, 0]
        case "fma.rn.f16x2" | "fma.rn.bf16x2", (_, _, _):
            kind = torch.bfloat16 if "bf16" in name else torch.float16
            x, y, z = (torch.from_numpy(each.copy()).view(kind).double() for each in sources)
            return (x * y + z).to(kind).view(torch.uint32).numpy()
    raise NotImplementedError(f"The interpreter does not know the instruction {name}.")
