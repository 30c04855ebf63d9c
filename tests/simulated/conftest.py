import json

import pytest
from rigs import SHAPES
from simulated_card import simulated

from pagemill.engine.options import EngineOptions
from pagemill.engine.start import startup

SMALL = SHAPES["4B"] | {"num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": 2048}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.fixture
def options_of(tmp_path):
    def options(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 16}')
        return EngineOptions(str(tmp_path), load_format="dummy", **changes)

    return options


@pytest.fixture
def start(options_of):
    """Starts four layers of the 4B on a card, with small steps."""

    def started(card, **changes):
        options = options_of(SMALL, **{"max_num_seqs": 8, "max_num_batched_tokens": 32} | changes)
        with simulated(card):
            return startup.start(options)

    return started
