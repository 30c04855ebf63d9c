"""Experts as checkpoints store them, through the whole engine."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from checkpoints import checkpoint, tensors_of
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from engines import engine_for, finish, options_for, prompt_of, request_for
from quantised import rewritten, write_fp8, write_packed
from safetensors.torch import load_file, save_file

from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError

KIND = "hybrid-moe"


def separate():
    tensors = {name: x for name, x in tensors_of(KIND).items() if x.ndim != 3 or "experts" not in name}
    for name in tensors_of(KIND).keys() - tensors.keys():
        module, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(tensors_of(KIND)[name]):
            tensors |= {
                f"{module}.{index}.{part}.weight": x.clone() for part, x in zip(parts, expert.chunk(len(parts)))
            }
    return tensors


def scores(folder, kernels="torch"):
    engine = Engine(replace(options_for(KIND, kernels=kernels, speculation="mtp"), folder=str(folder)))
    (reply,) = finish(engine, [request_for(prompt_of(40), 0, prompt_logprobs=0)])
    return torch.tensor([logprob.value for logprob in reply.prompt_logprobs])


def test_separate_experts_answer_as_stacked_ones(tmp_path):
    assert torch.equal(scores(rewritten(KIND, tmp_path, separate())), scores(checkpoint(KIND)))


def packed(part, **settings):
    return lambda folder: write_packed(KIND, folder, settings, lambda name: part in name, separate())


CASES = {
    "fp8": lambda folder: write_fp8(KIND, folder, lambda name: "_proj.weight" in name, tensors=separate()),
    "awq": packed("_proj.weight", quant_method="awq", bits=4, group_size=128),
    "gptq, the shared expert spared": packed(".experts.", quant_method="gptq", bits=4, group_size=64, sym=True),
}


@pytest.mark.parametrize("case", CASES)
def test_quantised_experts_answer_as_the_weights_that_their_codes_stand_for(tmp_path, case):
    expected = scores(rewritten(KIND, tmp_path / "plain", CASES[case](tmp_path / "quantised")))
    torch.testing.assert_close(scores(tmp_path / "quantised"), expected, atol=1e-3, rtol=0)
    assert (scores(tmp_path / "quantised", "cpu") - expected).abs().median() < (1e-4 if case == "fp8" else 0.1)


@pytest.mark.parametrize("fuse_gate_up", [True, False])
def test_experts_that_compressed_tensors_has_stacked(tmp_path, fuse_gate_up):
    tensors = separate()
    for name in [name for name in tensors if ".experts." in name]:
        module, weight = name.removesuffix(".weight"), tensors.pop(name).float()
        # Each projection of each expert has one scale of its own.
        tensors[f"{module}.weight_scale"] = scale = weight.abs().max().reshape(1) / 7
        tensors[f"{module}.weight_packed"] = pack_to_int32((weight / scale).round().to(torch.int8), 4)
        tensors[f"{module}.weight_shape"] = torch.tensor(weight.shape)
    rewritten(KIND, tmp_path / "apart", tensors, quantization_config={"quant_method": "compressed-tensors"})
    packer = MoEExpertPacker.from_pretrained(tmp_path / "apart", fuse_gate_up=fuse_gate_up)
    stacked = packer.process(load_file(tmp_path / "apart" / "model.safetensors"))
    assert not any(".experts.0." in name for name in stacked)
    save_file(stacked, shutil.copytree(tmp_path / "apart", tmp_path / "stacked") / "model.safetensors")
    assert torch.equal(scores(tmp_path / "stacked"), scores(tmp_path / "apart"))


def test_a_pruned_model_drafts_with_all_the_experts_of_its_mtp_head(tmp_path):
    routed = re.compile(r"language_model.*mlp\.(experts|gate)\.")
    rewritten(KIND, tmp_path, {name: x[:4] if routed.search(name) else x for name, x in tensors_of(KIND).items()})
    options = replace(options_for(KIND), folder=str(tmp_path), hf_overrides={"num_experts": 4})
    engines = [Engine(replace(options, speculation=method)) for method in ("off", "mtp")]
    assert engines[1].runner.drafters["mtp"].blocks[1].router.matrix.rows == 6 + 1
    plain, drafted = (finish(engine, [request_for(prompt_of(9), 8)])[0] for engine in engines)
    assert plain.tokens == drafted.tokens


def test_routed_experts_of_different_formats_are_refused(tmp_path):
    packed(".experts.1.", quant_method="awq", bits=4, group_size=128)(tmp_path)
    with pytest.raises(StartupError, match="experts of different formats"):
        scores(tmp_path)


def test_a_steps_bytes_grow_from_one_tokens_experts_to_all_of_them():
    engine = engine_for(KIND, speculation="off")

    def moved(tokens):
        before = engine.stats().bytes_moved
        finish(engine, [request_for(prompt_of(tokens), 1)])
        return engine.stats().bytes_moved - before

    # The unchosen experts are those of two layers, in float32.
    layout, unchosen = engine.runner.pool.layout, 2 * (6 - 2) * 3 * 128 * 128 * 4
    assert moved(50) - moved(1) == pytest.approx(unchosen + 49 * layout.token_bytes, rel=1e-3)
