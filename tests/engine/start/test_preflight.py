import subprocess
import sys

import pytest
import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.start import driver, preflight
from pagemill.engine.start.preflight import choose_device, nvidia_present


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what nvidia-smi prints, what is on the bus, and what torch makes of them."""

    def set_up(smi=None, on_bus=False, built_for="13.0", usable=None):
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in ("CC", "CUDA_VISIBLE_DEVICES", "CPATH", "C_INCLUDE_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(driver, "card_on_bus", lambda: on_bus)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable is not None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: usable)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
        monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))

    return set_up


def test_without_a_card(machine):
    machine()
    assert not nvidia_present()
    assert choose_device("auto", "auto").type == "cpu"
    with pytest.raises(StartupError, match="No NVIDIA GPU was found"):
        choose_device("cuda", "torch")


@pytest.mark.parametrize(
    ("found", "remedy"),
    [
        ({"smi": "570.86.10, 8.6"}, r"needs driver 580, and the driver is 570.*whl/cu126"),
        ({"smi": "575.51, 12.0"}, "whl/cu128"),
        ({"smi": "580.65.06, 9.0", "built_for": None}, r"built without CUDA.*'torch<2.14'`"),
        ({"smi": "470.1, 8.0"}, "too old"),
        ({"smi": "NVIDIA-SMI has failed", "on_bus": True}, "--gpus all"),
        ({"smi": "580.1, 7.5", "usable": (7, 5)}, r"sm_75.*--kernels torch"),
        ({"smi": "580.1, 8.6", "usable": (8, 6)}, "no C compiler"),
    ],
)
def test_a_card_that_cannot_be_used_stops_the_start(machine, found, remedy):
    machine(**found)
    assert nvidia_present()
    with pytest.raises(StartupError, match=remedy):
        choose_device("auto", "auto")
    assert choose_device("cpu", "auto").type == "cpu"
    assert choose_device("auto", "torch").type == ("cuda" if "usable" in found else "cpu")


def test_triton_needs_pythons_header(machine, monkeypatch, tmp_path):
    machine("580.1, 8.6", usable=(8, 6))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(preflight.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    with pytest.raises(StartupError, match=r"no Python\.h"):
        choose_device("auto", "auto")
    (tmp_path / "Python.h").touch()
    assert choose_device("auto", "auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("vendor", "kind", "found"), [("10de", "0302", True), ("10de", "0403", False), ("1002", "0300", False)]
)
def test_only_an_nvidia_display_controller_is_a_card(tmp_path, vendor, kind, found):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/vendor").write_text(f"0x{vendor}\n")
    (tmp_path / "0/class").write_text(f"0x{kind}00\n")
    assert driver.card_on_bus(tmp_path) == found


@pytest.mark.parametrize(("smi", "index"), [(None, ""), ("580.1, 8.6", ""), ("550.54.15, 8.9", f"{driver.INDEX}cu126")])
def test_the_script_needs_nothing_installed(machine, smi, index):
    machine(smi)
    assert subprocess.check_output([sys.executable, "-I", "-S", driver.__file__], text=True).strip() == index
