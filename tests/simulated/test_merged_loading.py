"""An adapter's tensors are read on the host, and merged on the card."""

import pytest
import torch
from adapters import trained
from checkpoints import checkpoint, oracle
from simulated_card import Card, simulated

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.model import load_model
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.kernels.reference import ReferenceKernels

DORA = {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True, "modules_to_save": ["norm"]}
EXPERTS = {"target_parameters": ["mlp.experts.down_proj"], "trainable_token_indices": [1, 300]}


@pytest.mark.parametrize(
    ("kind", "settings", "quantization"), [("hybrid", DORA, None), ("hybrid-moe", EXPERTS, "int4")]
)
def test_every_merged_weight_ends_on_the_card(tmp_path, kind, settings, quantization):
    trained(tmp_path, oracle(kind), **settings)
    options = EngineOptions(str(checkpoint(kind)), quantization=quantization, merged_adapter=Adapter(0, str(tmp_path)))
    with simulated(Card("A10G")):
        device = torch.device("cuda", 0)
        model = load_model(options, read_config(options.folder), ReferenceKernels(), torch.bfloat16, device)
        assert all(matrix.data.is_cuda for matrix in model.matrices) and model.decoder.norm.weight.is_cuda
        assert model.decoder.head is not model.decoder.embedding
