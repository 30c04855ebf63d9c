"""Quantised copies of the test checkpoints. Each writer returns the float32 weights that its files stand for."""

import json
import shutil
import zlib

import numpy as np
import torch
from checkpoints import checkpoint, tensors_of
from safetensors.torch import save_file


def rewritten(kind, folder, tensors, **config):
    """A copy of `checkpoint(kind)` with other tensors, in one file, and with more keys in its config."""
    shutil.copytree(checkpoint(kind), folder, ignore=shutil.ignore_patterns("model.safetensors*"), dirs_exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def write_compressed(folder, layout, ignore=(), **settings):
    """The qwen2 checkpoint, quantised and written by the compressed-tensors package."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint("qwen2"), dtype=torch.float32).requires_grad_(False)
    scheme = {"targets": ["Linear"], "weights": settings}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore)))
    expected = {name: tensor.float() for name, tensor in tensors_of("qwen2").items()}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments, shape = module.quantization_scheme.weights, module.weight_scale.shape
            groups = module.weight.view(*shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.data = scale = scale.bfloat16().float()
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero
            expected[f"{name}.weight"] = fake_quantize(module.weight, scale, zero, arguments)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    rewritten("qwen2", folder, model.state_dict())
    compressor.update_config(str(folder))
    return expected


def write_fp8(kind, folder, chosen, scale_dtype=torch.bfloat16, tensors=None):
    """A checkpoint with a scale for each block of 128 by 128, as Qwen publishes them."""
    tensors = dict(tensors or tensors_of(kind))
    expected = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2 and chosen(name)]:
        weight = expected[name]
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
        # The scales are uneven, so that a misplaced one changes the result.
        uneven = 1 + torch.rand(peaks.shape, generator=torch.Generator().manual_seed(0))
        tensors[f"{name}_scale_inv"] = scales = (peaks * uneven / 440).to(scale_dtype)
        scales = torch.kron(scales.float(), torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / scales).to(torch.float8_e4m3fn)
        expected[name] = tensors[name].float() * scales
    rewritten(kind, folder, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    return expected


def write_packed(kind, folder, settings, chosen, tensors=None):
    """A checkpoint laid out as AutoAWQ or GPTQModel does it, with random codes in the modules that are `chosen`."""
    bits, tensors = settings["bits"], dict(tensors or tensors_of(kind))
    expected = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2 and chosen(name)]:
        module, (rows, columns) = name.removesuffix(".weight"), tensors.pop(name).shape
        group = columns if settings["group_size"] == -1 else settings["group_size"]
        random = np.random.default_rng(zlib.crc32(name.encode()))
        codes = random.integers(2**bits, size=(columns, rows))
        zeros = random.integers(2**bits, size=(columns // group, rows))
        if settings.get("sym"):
            zeros[:] = 2 ** (bits - 1)
        scales = (random.uniform(1, 3, zeros.shape) / 2**bits / columns**0.5).astype(np.float16)
        index = np.arange(columns) // group
        expected[name] = torch.tensor((codes - zeros[index]) * scales[index].astype(float)).T.float()
        if settings["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            stored = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order)}
        else:
            order = range(32 // bits)
            less = _words(np.full_like(zeros, settings.get("checkpoint_format") != "gptq_v2"), bits, order)
            stored = {"qweight": _words(codes.T, bits, order).T, "qzeros": _words(zeros, bits, order) - less}
            stored["g_idx"] = index.astype(np.int32)
        tensors |= {f"{module}.{key}": torch.tensor(value) for key, value in (stored | {"scales": scales}).items()}
    rewritten(kind, folder, tensors, quantization_config=settings)
    return expected


def _words(codes, bits, order):
    """Pack along the last axis. Place `i` of a word holds its code number `order[i]`."""
    words = sum(codes[:, source :: len(order)] << (bits * place) for place, source in enumerate(order))
    return words.astype(np.uint32).view(np.int32)
