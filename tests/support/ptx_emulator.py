"""Runs the PTX that Triton compiled on a CPU, to find miscompilations, which Triton's interpreter cannot show.

Programs run one at a time, with their threads in lockstep. Every access is checked for bounds and alignment, and shared
memory for races between warps. An asynchronous copy completes as late as it may. Only the instructions of the 16-bit
GEMMs are known, without those for Blackwell's tensor memory, and `wgmma` completes at once.
"""

import ctypes
import re
from typing import NamedTuple

import numpy as np
import torch
from ptx_arithmetic import U64, computed, decoded, encoded, low_bits, width_of

from pagemill.engine.tuning.selftest.compiling import binary_for

TYPE = re.compile(r"(?:[bsuf]|bf)\d+(?:x2)?|pred")
# This is the address of the first byte of shared memory.
SHARED_START = 1024


class Instruction(NamedTuple):
    predicate: str | None
    words: list[str]
    kinds: list[str]
    # An operand in braces is a list.
    operands: list[str | list[str]]


def emulate(launch, capability):
    """Runs a launch on its CPU tensors, as it is compiled for that compute capability."""
    binary = binary_for(launch, capability)
    given = dict(zip(launch.kernel.arg_names, launch.args)) | launch.options
    arguments = [given[name] for name, kind in binary.src.signature.items() if kind != "constexpr"]
    # Triton appends two pointers to scratch memory.
    parameters = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments] + [0, 0]
    memory = {tensor.data_ptr(): _bytes_of(tensor) for tensor in launch.tensors}
    code, labels = _parsed(binary.asm["ptx"])
    with np.errstate(all="ignore"):
        for index in np.ndindex(launch.grid):
            Program(binary.metadata, index, parameters, memory).run(code, labels)


def _bytes_of(tensor):
    assert tensor.is_contiguous()
    return np.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), np.uint8)


def _parsed(ptx):
    """Returns the kernel's instructions, and each label's index among them."""
    body = re.sub(r"//.*|\.loc\b.*", "", ptx).partition(".entry")[2].partition("{")[2].partition(".section")[0]
    code, labels = [], {}
    for statement in map(str.strip, body.split(";")):
        while opening := re.match(r"(?:[{}]|([$\w]+):)\s*", statement):
            labels[opening[1]] = len(code)
            statement = statement[opening.end() :]
        if statement and statement[0] != ".":
            predicate, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", statement, re.DOTALL).groups()
            operands = re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
            operands = [each[1:-1].split(",") if each[0] == "{" else each for each in operands]
            words = name.split(".")
            code.append(Instruction(predicate, words, list(filter(TYPE.fullmatch, words)), operands))
    return code, labels


class SharedMemory:
    def __init__(self, size):
        # These bytes are NaN in every float type.
        self.data = np.full(SHARED_START + size, 255, np.uint8)
        # For each byte, these have a bit for each warp that has written or read it since the last barrier.
        self.writers, self.readers = np.zeros((2, len(self.data)), np.int64)
        self.being_copied = np.zeros(len(self.data), bool)

    def access(self, addresses, size, warps, writes):
        """Checks and notes an access of `size` bytes by each thread. Returns the bytes' indices [threads, size]."""
        assert (addresses >= SHARED_START).all() and not (addresses % size).any(), "a bad address in shared memory"
        at = addresses[:, None] + np.arange(size)
        own = np.broadcast_to(1 << warps[:, None], at.shape)
        if writes:
            assert not (self.readers[at] & ~own).any(), "a race with another warp's read"
        else:
            assert not self.being_copied[at].any(), "a race with an asynchronous copy"
            # Warps may write the same value to one place, and each may then read it.
            assert not self.writers[at][self.writers[at] & own == 0].any(), "a race with another warp's write"
        np.bitwise_or.at(self.writers if writes else self.readers, at, own)
        return at


class Program:
    """One thread block. Each method whose name starts with `do_` runs the instruction of that name."""

    def __init__(self, metadata, index, parameters, memory):
        self.parameters, self.memory, self.shared = parameters, memory, SharedMemory(metadata.shared)
        self.threads = 32 * metadata.num_warps
        self.warp, self.lane = np.divmod(np.arange(self.threads), 32)
        self.registers = {"%tid.x": np.arange(self.threads, dtype=U64), "global_smem": self.constant(SHARED_START)}
        self.registers |= {f"%ctaid.{axis}": self.constant(at) for axis, at in zip("xyz", index)}
        # These threads run the current instruction.
        self.active = np.ones(self.threads, bool)
        # These are the groups of asynchronous copies. The last has not been committed.
        self.copies = [[]]

    def run(self, code, labels):
        """If threads diverge, those that are furthest behind run first."""
        counters = np.zeros(self.threads, int)
        while (at := counters.min()) < len(code):
            instruction, self.active = code[at], counters == at
            predicate, (name, *_), _, operands = instruction
            counters += self.active
            if predicate:
                self.active &= (self.read(predicate.lstrip("!")) & U64(1) == 0) == (predicate[0] == "!")
            if name in ("bra", "ret"):
                counters[self.active] = labels[operands[0]] if name == "bra" else len(code)
            elif name not in ("fence", "griddepcontrol"):
                getattr(self, f"do_{name}", self.compute)(*instruction[1:])

    def constant(self, value):
        return np.full(self.threads, value % 2**64, U64)

    def read(self, operand):
        if operand not in self.registers:
            # A register that was never written holds LLVM's `undef`.
            literal = "-1" if re.fullmatch(r"%[a-z]+\d+", operand) else re.sub("^0[fF]", "0x", operand).rstrip("U")
            self.registers[operand] = self.constant(int(literal, 0))
        return self.registers[operand]

    def write(self, name, values):
        self.registers[name] = np.where(self.active, values.astype(U64), self.registers.get(name, U64(2**64 - 1)))

    def addresses(self, operand):
        return sum(map(self.read, operand[1:-1].split("+"))).view(np.int64)

    def in_global(self, operand, size, threads):
        """Returns the bytes of the tensor that these threads address, and the indices [threads, size] in it."""
        addresses = self.addresses(operand)[threads]
        assert not (addresses % size).any(), "a misaligned access"
        for start, data in self.memory.items():
            if ((addresses >= start) & (addresses + size <= start + len(data))).all():
                return data, (addresses - start)[:, None] + np.arange(size)
        raise AssertionError("an access out of bounds")

    def in_shared(self, operand, size, threads, writes):
        return self.shared.access(self.addresses(operand)[threads] % 2**32, size, self.warp[threads], writes)

    def located(self, words, operand, size):
        if "global" in words:
            return self.in_global(operand, size, self.active)
        return self.shared.data, self.in_shared(operand, size, self.active, words[0] == "st")

    def compute(self, words, kinds, operands):
        self.write(operands[0], computed(words, kinds, [self.read(each) for each in operands[1:]]))

    def do_mov(self, words, kinds, operands):
        """A list of registers stands for the parts of one value, lowest first."""
        targets, sources = map(_listed, operands)
        step = width_of(kinds[0]) // len(sources)
        value = sum(low_bits(self.read(name), step) << U64(step * at) for at, name in enumerate(sources))
        step = width_of(kinds[0]) // len(targets)
        for at, name in enumerate(targets):
            self.write(name, low_bits(value >> U64(step * at), step))

    def do_ld(self, words, kinds, operands):
        if "param" in words:
            self.write(operands[0], self.constant(self.parameters[int(operands[1][:-1].rpartition("_")[2])]))
            return
        targets, size = _listed(operands[0]), width_of(kinds[0]) // 8
        data, at = self.located(words, operands[1], size * len(targets))
        values = np.zeros((self.threads, len(targets)), U64)
        values[self.active] = data[at].view(f"{'i' if kinds[0][0] == 's' else 'u'}{size}")
        for name, column in zip(targets, values.T):
            self.write(name, column)

    def do_st(self, words, kinds, operands):
        sources, size = _listed(operands[1]), width_of(kinds[0]) // 8
        data, at = self.located(words, operands[0], size * len(sources))
        data[at] = np.stack([self.read(name)[self.active] for name in sources], 1).astype(f"u{size}").view(np.uint8)

    def do_bar(self, words, kinds, operands):
        if "warp" not in words:
            self.shared.writers[:] = self.shared.readers[:] = 0

    def do_cp(self, words, kinds, operands):
        shared = self.shared
        if "commit_group" in words:
            self.copies.append([])
        elif "wait_group" in words:
            while len(self.copies) > 1 + int(operands[0], 0):
                for at, values, warps in self.copies.pop(0):
                    shared.data[at], shared.being_copied[at] = values, False
                    shared.writers[at] |= 1 << warps[:, None]
        else:
            # The last operand is the number of bytes to read. If it is 0, the copy writes zeros.
            size, reading = int(operands[2], 0), self.active & (self.read(operands[-1]) != 0)
            values = np.zeros((self.threads, size), np.uint8)
            data, at = self.in_global(operands[1], size, reading)
            values[reading] = data[at]
            at = self.in_shared(operands[0], size, self.active, writes=True)
            shared.being_copied[at] = True
            self.copies[-1].append((at, values[self.active], self.warp[self.active]))

    def do_shfl(self, words, kinds, operands):
        target, source, given, clamp, _ = operands
        assert self.read(clamp)[0] == 31
        lane = self.read(given).view(np.int64) % 32
        self.write(target, self.read(source)[32 * self.warp + {"bfly": self.lane ^ lane, "idx": lane}[words[2]]])

    def do_redux(self, words, kinds, operands):
        values = decoded(self.read(operands[1]), kinds[0]).reshape(-1, 32)
        self.write(operands[0], {"min": np.min, "max": np.max}[words[2]](values, 1).repeat(32))

    def fragments(self, names):
        """Across a warp, each of these registers holds 8 by 8 values of 16 bits. Returns [warps, registers, 8, 8]."""
        return np.stack([self.read(name).astype(np.uint32).view(np.uint16).reshape(-1, 8, 8) for name in names], 1)

    def do_ldmatrix(self, words, kinds, operands):
        targets, address = operands
        at = self.in_shared(address, 16, self.lane < 8 * len(targets), writes=False)
        tiles = self.shared.data[at].view(np.uint16).reshape(-1, len(targets), 8, 8)
        for name, tile in zip(targets, (tiles.mT if "trans" in words else tiles).swapaxes(0, 1)):
            self.write(name, tile.flatten().view(np.uint32))

    def do_stmatrix(self, words, kinds, operands):
        address, sources = operands
        at, tiles = self.in_shared(address, 16, self.lane < 8 * len(sources), writes=True), self.fragments(sources)
        self.shared.data[at] = (tiles.mT if "trans" in words else tiles).flatten().view(np.uint8).reshape(-1, 16)

    def left_operand(self, names):
        tiles = self.fragments(names)
        return np.block([[tiles[:, 0], tiles[:, 2]], [tiles[:, 1], tiles[:, 3]]])

    def described(self, descriptor, rows):
        """Reads the swizzled matrix in shared memory that a `wgmma` descriptor names. Returns [warps, rows, 16]."""
        fields, row = self.read(descriptor)[::32, None, None], np.arange(rows)[:, None]
        start, stride = ((fields >> U64(at) & U64(0x3FFF)).astype(int) * 16 for at in (0, 32))
        row_bytes = {1: 128, 2: 64, 3: 32}[int(fields.flat[0]) >> 62]
        addresses = start + row // 8 * stride + row % 8 * row_bytes + np.array([0, 16])
        addresses ^= addresses // 128 % (row_bytes // 16) * 16
        at = self.shared.access(addresses.ravel(), 16, np.arange(len(fields)).repeat(2 * rows), writes=False)
        return self.shared.data[at].view(np.uint16).reshape(-1, rows, 16)

    def accumulate(self, targets, left, right, kind, addends):
        """For each warp, multiplies `left` [16, 16] by the transpose of `right` [n, 16]."""
        sums = decoded(left, kind) @ decoded(right, kind).mT
        # The axes become [tile of 8 columns, half of the rows, column in a pair, warp, row, pair of columns].
        sums = sums.reshape(len(sums), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(targets), -1)
        for name, values in zip(targets, sums + decoded(addends, "f32")):
            self.write(name, encoded(values, "f32"))

    def do_mma(self, words, kinds, operands):
        assert "m16n8k16" in words
        targets, left, right, addends = operands
        right, addends = np.dstack(self.fragments(right).swapaxes(0, 1)), np.stack(list(map(self.read, addends)))
        self.accumulate(targets, self.left_operand(left), right, kinds[1], addends)

    def do_wgmma(self, words, kinds, operands):
        if words[1] != "mma_async":
            return
        targets, left, right, adds, *_, transposed = operands
        assert transposed == "0"
        if isinstance(left, list):
            left = self.left_operand(left)
        else:
            warps = self.warp[::32]
            left = self.described(left, 64).reshape(-1, 4, 16, 16)[warps, warps % 4]
        addends = np.stack(list(map(self.read, targets))) * (self.read(adds) & U64(1))
        self.accumulate(targets, left, self.described(right, 2 * len(targets)), kinds[1], addends)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]
