"""The structs that the native code reads. Their fields are in the order of its headers."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, 8: 3, 4: 4}


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _fields(integers: str, pointers: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in integers.split()] + [(name, c_void_p) for name in pointers.split()]


class MatrixStruct(ctypes.Structure):
    _fields_ = _fields("format rows columns groups scale_count", "data scales zeros bias")
