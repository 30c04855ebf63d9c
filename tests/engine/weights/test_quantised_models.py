"""Quantised weights through the whole engine."""

from dataclasses import replace

import pytest
import torch
from checkpoints import checkpoint, tensors_of
from engines import finish, options_for, prompt_of, request_for
from quantised import rewritten, write_compressed, write_fp8, write_packed

from pagemill.engine.engine import Engine
from pagemill.engine.weights import quantize
from pagemill.kernels.weights import Matrix, MatrixFormat


def scores(kind, folder, **changes):
    engine = Engine(replace(options_for(kind, **changes), folder=str(folder)))
    (reply,) = finish(engine, [request_for(prompt_of(70), 0, prompt_logprobs=0)])
    return torch.tensor([logprob.value for logprob in reply.prompt_logprobs])


def flagged(bits):
    def write(_):
        rounded = {
            name: quantize(Matrix(x), MatrixFormat.integer(bits)).dense()
            for name, x in tensors_of("hybrid").items()
            if x.ndim == 2
        }
        return "hybrid", checkpoint("hybrid"), f"int{bits}", tensors_of("hybrid") | rounded

    return write


def compressed(folder):
    ignored = ["lm_head", "re:.*up_proj"]
    return "qwen2", folder, None, write_compressed(folder, "pack-quantized", ignored, num_bits=4, group_size=128)


def as_published(name):
    return "_proj" in name and not name.endswith(("_a.weight", "_b.weight"))


def packed(**settings):
    return lambda folder: ("hybrid", folder, None, write_packed("hybrid", folder, settings, as_published))


CASES = {
    "int8": flagged(8),
    "int4": flagged(4),
    "compressed-tensors": compressed,
    "fp8": lambda folder: ("hybrid", folder, None, write_fp8("hybrid", folder, as_published)),
    "awq": packed(quant_method="awq", bits=4, group_size=128),
    "gptq": packed(quant_method="gptq", bits=8, group_size=-1, sym=True),
}


@pytest.mark.parametrize("case", CASES)
def test_answers_are_those_of_the_weights_that_the_codes_stand_for(tmp_path, case):
    kind, folder, flag, weights = CASES[case](tmp_path / "quantised")
    expected = scores(kind, rewritten(kind, tmp_path / "plain", weights), kernels="torch")
    assert len(expected) == 69
    torch.testing.assert_close(scores(kind, folder, kernels="torch", quantization=flag), expected, atol=1e-3, rtol=0)
    # For integer weights, the CPU kernels quantise activations to int8.
    limit = 1e-4 if case == "fp8" else 0.1
    assert (scores(kind, folder, kernels="cpu", quantization=flag) - expected).abs().mean() < limit
