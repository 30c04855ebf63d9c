"""The real model and runner for the proofs: at a published shape on meta tensors, or small enough to interpret."""

import tempfile
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch
from block_cases import as_q4_k_m
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pagemill.engine.check.loaded import LoadedModel
from pagemill.engine.check.shapes import MINIATURE, PUBLISHED, QWEN_4B, drafter_for, miniature_of, write_config
from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.checkpoint.vision import MARKUP
from pagemill.engine.options import EngineOptions
from pagemill.engine.start import warmup
from pagemill.engine.tuning.candidates import with_candidates
from pagemill.engine.tuning.selftest.compiling import distinct, recorded
from pagemill.engine.tuning.selftest.model_tests import model_tests
from pagemill.engine.tuning.selftest.verify import judge
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import for_target

META, CPU = torch.device("meta"), torch.device("cpu")
LARGER = [name for name in PUBLISHED if name != "4B"]  # the 4B gets every setup, and these the ones that differ most
SHAPES = {
    **PUBLISHED,
    **{f"miniature {name}": miniature_of(PUBLISHED[name]) for name in LARGER},
    "4B heads": MINIATURE | {name: value for name, value in QWEN_4B.items() if name.endswith("head_dim")},
    "miniature": MINIATURE,
}
TOWER = {"depth": 2, "hidden_size": 64, "num_heads": 1, "intermediate_size": 64, "num_position_embeddings": 16}
TOWER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
for name in ("4B", "35B-A3B", "miniature"):
    tower = {"vision_config": TOWER | {"out_hidden_size": SHAPES[name]["hidden_size"]}}
    SHAPES[f"{name} seeing"] = SHAPES[name] | tower | dict(zip(MARKUP, range(3)))
EVERYTHING = {"shape": "35B-A3B seeing", "quantization": "fp8", "kv_cache_dtype": "fp8", "tensor_parallel_size": 2}
EVERYTHING |= {"enable_lora": True, "max_loras": 2}


@cache
def rig_of(shape="4B", device=META, layers=None, candidates=False, drafter=None, gguf=False, **options):
    """With `candidates`, the tuning is as if each autotuning case's likeliest candidate had won."""
    config = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    if device == CPU:
        options = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**25} | options
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as second:
        if drafter:
            options["draft_model"] = write_config(second, drafter_for(parse_config(config), drafter))
        Path(folder, "preprocessor_config.json").write_text('{"patch_size": 16}')
        with as_q4_k_m() if gguf else nullcontext():
            rig = LoadedModel(EngineOptions(write_config(folder, config), load_format="dummy", **options), device)
    if candidates:
        rig.kernels.tuning = with_candidates(rig.kernels.tuning, *shape_of(rig))
    return rig


def shape_of(rig):
    return rig.model, rig.layout, rig.limits


def launches_for(capability, candidates=False, **options):
    """Every variant of a model's warm-up on that card."""
    rig, tuning = rig_of(layers=4, **options), for_target(capability)
    tuning = with_candidates(tuning, *shape_of(rig)) if candidates else tuning
    return distinct(recorded(lambda: warmup.visit_kernels(rig.runner(TritonKernels(META, tuning=tuning)))))


def kernel_tests_of(rig):
    return list(model_tests(rig.model, rig.layout, rig.limits, rig.kernels.tuning, rig.dtype))


def fault_of(test, kernels, dtype):
    return judge(test.subject, partial(test.errors, kernels, CPU), CPU, dtype)[1]


class Operations(TorchDispatchMode):
    """Lists the torch operations that would start a kernel or a copy on the device."""

    def __init__(self):
        super().__init__()
        self.seen = []  # (operation, tensors in, tensors out, named arguments)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given, made = (
            [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in ((args, kwargs), result)
        )
        name = operation.__name__.partition(".")[0]
        free = (operation.is_view and name != "lift_fresh") or "empty" in name or name == "_unsafe_view"
        if not free and any(tensor.is_meta for tensor in given + made):
            names = (argument.name for argument in operation._schema.arguments)
            self.seen.append((name, given, made, dict(zip(names, args)) | (kwargs or {})))
        return result
