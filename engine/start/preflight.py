"""Chooses the device. A GPU that cannot be used is an error, not a silent fallback. It imports torch lazily."""

import importlib.util
import os
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from pagemill.engine.errors import StartupError
from pagemill.engine.start import driver

if TYPE_CHECKING:
    import torch

OLDEST_CAPABILITY = (8, 0)


def nvidia_present() -> bool:
    """Returns whether the machine has an NVIDIA GPU, usable or not."""
    return driver.card_on_bus() or driver.first_card() is not None


def choose_device(device: str, kernels: str) -> "torch.device":
    """Takes the values of `--device` and `--kernels`."""
    import torch

    if device == "cpu" or (device, kernels) == ("auto", "cpu"):
        return torch.device("cpu")
    with warnings.catch_warnings():
        # torch warns of an old driver, but the error below also gives the remedy.
        warnings.simplefilter("ignore")
        usable = torch.cuda.is_available()
    if not usable:
        if device == "auto" and (kernels == "torch" or not nvidia_present()):
            return torch.device("cpu")
        raise StartupError(f"{_why_unusable(torch.version.cuda)} To run on the CPU instead, pass --device cpu.")
    chosen = torch.device("cuda", torch.cuda.current_device())
    if kernels != "torch":
        major, minor = torch.cuda.get_device_capability(chosen)
        if (major, minor) < OLDEST_CAPABILITY:
            raise StartupError(
                f"{torch.cuda.get_device_name(chosen)} is sm_{major}{minor}, and the Triton kernels need sm_80. "
                "Use a newer card, or pass --kernels torch (slow) or --device cpu."
            )
        if lack := _triton_lacks():
            raise StartupError(f"{lack} To go on slowly without Triton, pass --kernels torch.")
    try:
        torch.ones(1, device=chosen).item()
    # Either torch has no code for this GPU, or the GPU is full or in exclusive use.
    except RuntimeError as error:
        raise StartupError(
            f"torch cannot run on the GPU ({str(error).splitlines()[0]}). "
            f"Check that nothing else holds the card. {_reinstall(driver.first_card())}"
        ) from None
    return chosen


def _why_unusable(built_for: str | None) -> str:
    card = driver.first_card()
    if card is None and not driver.card_on_bus():
        return "No NVIDIA GPU was found."
    if card is None:
        return (
            "An NVIDIA card is present, but nvidia-smi cannot reach it. "
            f"Install driver {driver.CUDA_13_DRIVER} or later, and start a container with --gpus all."
        )
    if card.driver < driver.CUDA_12_DRIVER:
        return f"The NVIDIA driver {card.driver} is too old. Install driver {driver.CUDA_13_DRIVER} or later."
    if built_for is None:
        return f"An NVIDIA card is present, but this torch is built without CUDA. {_reinstall(card)}"
    if int(built_for.split(".")[0]) >= 13 and card.driver < driver.CUDA_13_DRIVER:
        return (
            f"This torch is built for CUDA {built_for}, which needs driver {driver.CUDA_13_DRIVER}, "
            f"and the driver is {card.driver}. {_reinstall(card)}"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"An NVIDIA card is present, but CUDA_VISIBLE_DEVICES={visible!r} hides it. Unset that variable."
    return f"An NVIDIA card is present, but torch cannot use it. {_reinstall(card)}"


def _reinstall(card: driver.Card | None) -> str:
    index = driver.torch_index(card)
    command = "pip install --force-reinstall 'torch<2.14'" + (f" --index-url {index}" if index else "")
    return f"This installs the build that fits the driver: `{command}`."


def _triton_lacks() -> str | None:
    """Returns what Triton needs and this machine lacks, if anything.

    Triton compiles its launcher from C at first use. This looks for the compiler and Python.h as Triton does.
    """
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`; it needs Linux."
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        return "Triton finds no C compiler. Install gcc (`apt install gcc`), or name one in CC."
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_paths(scheme)["include"]]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    if not any(folder and (Path(folder) / "Python.h").exists() for folder in folders):
        version = sysconfig.get_python_version()
        return f"Triton finds no Python.h. Install Python's headers (`apt install python{version}-dev`)."
    return None
