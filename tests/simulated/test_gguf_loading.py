"""GGUF files are read to the card through pinned buffers, and reordered there."""

import pytest
import torch
from gguf_files import converted
from simulated_card import Card, simulated

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.model import load_model
from pagemill.engine.options import EngineOptions
from pagemill.kernels.reference import ReferenceKernels


@pytest.mark.parametrize(("kind", "block_type"), [("hybrid-wide", "Q5_0"), ("hybrid-moe", "Q8_0"), ("llama", "BF16")])
def test_every_weight_ends_on_the_card(tmp_path, monkeypatch, kind, block_type):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = fetch(str(converted(kind).write(tmp_path / "model.gguf", lambda name: block_type)))
    with simulated(Card("A10G")):
        device = torch.device("cuda", 0)
        model = load_model(EngineOptions(str(folder)), read_config(folder), ReferenceKernels(), torch.bfloat16, device)
        assert all(matrix.data.is_cuda for matrix in model.matrices)
        assert model.decoder.head.quantised == (block_type != "BF16")
