"""Detects the machine's NVIDIA GPU and driver with the standard library alone.

As a script, which runs before anything is installed, this prints the package index that has the torch build for the
driver. It prints nothing if PyPI's build works.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path

INDEX = "https://download.pytorch.org/whl/"
# PyPI's torch builds are for CUDA 13, which needs this driver.
CUDA_13_DRIVER = 580
CUDA_12_DRIVER = 525
# The CUDA 12.6 builds have no code for this compute capability.
BLACKWELL = 100


@dataclass(frozen=True)
class Card:
    # This is the driver's major version.
    driver: int
    # This is 86 for sm_86.
    capability: int


def query(fields: str) -> list[str]:
    """Returns what nvidia-smi says of the first card, or nothing if it fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
        return [value.strip() for value in lines[0].split(",")]
    except (OSError, subprocess.SubprocessError, IndexError):
        return []


def first_card() -> Card | None:
    try:
        driver, capability = query("driver_version,compute_cap")
        return Card(int(driver.split(".")[0]), round(10 * float(capability)))
    except ValueError:
        return None


def card_on_bus(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Looks for an NVIDIA GPU on the PCI bus. This also finds one with no driver, or one hidden from a container."""
    try:
        return any(
            (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
            for device in devices.iterdir()
        )
    except OSError:
        return False


def torch_index(card: Card | None) -> str | None:
    if card is None or not CUDA_12_DRIVER <= card.driver < CUDA_13_DRIVER:
        return None
    return INDEX + ("cu128" if card.capability >= BLACKWELL else "cu126")


if __name__ == "__main__":
    print(torch_index(first_card()) or "")
