"""Runs the loader's slowest conversions in C++, if this process uses the CPU kernels.

Each function returns False, and does nothing, if the caller has to convert in torch.
"""

from ctypes import c_float

import torch
from torch import Tensor

from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.cpu import structs
from pagemill.kernels.cpu.library import LOADED
from pagemill.kernels.cpu.structs import address
from pagemill.kernels.weights import Matrix

# These make up nearly all of the popular files.
GGUF_TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")


def quantize(out: Matrix, weights: Tensor, margins: tuple[float, ...]) -> bool:
    """Quantises `weights` to int8 or int4, in groups of 32."""
    if not _can_convert(weights, out.data) or weights.dtype not in structs.FORMATS:
        return False
    assert out.scales is not None and weights.shape == (out.rows, out.columns) and out.group == structs.GROUP
    weights = weights.contiguous()
    given = structs.FORMATS[weights.dtype], weights.data_ptr(), out.scales.numel(), out.bits
    candidates = (c_float * len(margins))(*margins), len(margins)
    LOADED[0].quantize(*given, *candidates, address(out.data, torch.uint8), address(out.scales, torch.float16))
    return True


def convert_blocks(name: str, raw: Tensor, layout: BlockLayout, out: Tensor) -> bool:
    """`raw` is uint8 [rows, bytes], and each row holds `layout.columns` weights in whole blocks of the type `name`."""
    if not _can_convert(raw, out) or name not in GGUF_TYPES:
        return False
    assert out.shape == (len(raw), layout.row_bytes) and raw.stride(1) == 1
    given = GGUF_TYPES.index(name), raw.data_ptr(), raw.stride(0), len(raw), layout.columns
    LOADED[0].convert_blocks(*given, structs.of_layout(layout), address(out, torch.uint8))
    return True


def _can_convert(*tensors: Tensor) -> bool:
    # A tensor subclass may have no memory behind it.
    return bool(LOADED) and all(type(tensor) is Tensor and tensor.is_cpu for tensor in tensors)
