import re
from pathlib import Path

import pytest

from pagemill.benchmarks.wall.settings import read_workloads
from pagemill.server.flags import read_settings

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("low-latency", "default_chat_template_kwargs", {"enable_thinking": False}),
        ("throughput", "max_queued_tokens", 2**26),
        ("small-card", "max_model_len", 16384),
    ],
)
def test_an_example_loads(name, setting, value):
    settings, notices = read_settings(["--config", str(CONFIGS / f"{name}.toml")], {})
    assert (getattr(settings, setting), notices) == (value, [])


@pytest.mark.parametrize("quick", [False, True])
def test_the_workloads_here_are_those_that_ship(quick):
    assert read_workloads(quick, CONFIGS / "workloads.toml") == read_workloads(quick, None)


def test_the_image_and_the_proofs_follow_the_makefiles_torch():
    def asked(name):
        return re.findall(r"torch([=>]=[\d.,<]+)", (CONFIGS.parent / name).read_text())

    pin, fallback = asked("Makefile")
    assert asked("configs/deploy/Dockerfile") == [pin, fallback]
    assert f"torch {pin.removeprefix('==')}" in (CONFIGS.parent / "Makefile").read_text(), "which triton is pinned?"
