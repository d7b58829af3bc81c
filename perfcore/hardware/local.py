"""This machine's devices and library versions, found without importing torch."""

import math
import os
import platform
import re
import uuid
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.hardware import driver, environment, host, modes, nvml, torch_build
from perfcore.hardware.device import Device
from perfcore.hardware.torch_build import Obstacle

_PCI = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_DISTRIBUTIONS = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "cublas": ("nvidia-cublas", "nvidia-cublas-cu12"),
    "cudnn": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
}


def gpus() -> tuple[Device, ...]:
    """The cards that the driver shows, whether or not torch can use them."""
    return driver.query()[0]


def why_no_gpu() -> str:
    return driver.query()[1]


def obstacle(gpu: Device) -> Obstacle | None:
    """What keeps a visible card from being measured, if anything does."""
    if modes.read(gpu).prohibited:
        remedy = "Ask whoever runs the machine for `nvidia-smi -c DEFAULT`"
        return Obstacle("prohibited", gpu.name, "its compute mode is Prohibited", remedy)
    build, driver_cuda = torch_build.installed(), driver.cuda_version()
    return torch_build.obstacle(build, gpu, driver_cuda) if build and driver_cuda else None


def _has_nvidia_card() -> bool:
    """The bus lists a card without any driver, and in a container that was given no GPU."""
    with suppress(OSError):
        return any(
            (slot / "vendor").read_text().startswith(_NVIDIA_VENDOR)
            and (slot / "class").read_text().startswith(_DISPLAY_CLASS)
            for slot in _PCI.iterdir()
        )
    return False


@cache
def _unseen_card() -> Obstacle | None:
    """A card that is in the machine, though the CUDA driver shows none."""
    if not (name := nvml.first_card_name() or (_has_nvidia_card() and "NVIDIA GPU")):
        return None
    if "SLURM_JOB_ID" in os.environ:
        kind, remedy = "hidden", "Ask Slurm for a GPU, as in `srun --gpus=1`"
    elif "CUDA_VISIBLE_DEVICES" in os.environ and driver.cuda_version():
        kind, remedy = "hidden", "Run `unset CUDA_VISIBLE_DEVICES`, and start again"
    else:
        kind = "no_driver"
        remedy = "Get `nvidia-smi` to list it: install the driver and reboot, or start the "
        remedy += "container with `--gpus all`"
    return Obstacle(kind, name, why_no_gpu(), remedy)


def unused_gpu() -> Obstacle | None:
    """Why the CPU is the default device though this machine has a GPU, if that is so."""
    if not gpus():
        return _unseen_card()
    return None if find().is_gpu else obstacle(gpus()[0])


def cpu_notice() -> str | None:
    """`unused_gpu` in words, for the top of a page and for the shell. Commands are in backticks."""
    if (found := unused_gpu()) is None:
        return None
    opening = f"Live measurements run on the CPU, not on the {found.card}"
    return f"{opening}: {found.cause}. {found.remedy}."


@cache
def cpu() -> Device:
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1].strip()
    # Timings under another limit on cores are another device's.
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{name}/{math.ceil(host.cores().amount)}")
    return Device("cpu", name, int(host.memory().amount), uuid=f"CPU-{identity}")


def find(address: str | None = None) -> Device:
    """The device at `cuda:N` or `cpu`; by default the first usable GPU, or else the CPU."""
    if address is None:
        return next((gpu for gpu in gpus() if not obstacle(gpu)), cpu())
    if address.strip().lower() == "cpu":
        return cpu()
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", address.strip().lower())
    if not match:
        raise InputError(f"unknown device {quoted(address)}; use cuda:N or cpu")
    if not gpus():
        raise InputError(f"no GPU for {match[0]}: {why_no_gpu()}; use --device cpu")
    if (index := int(match[1] or 0)) >= len(gpus()):
        raise InputError(f"no {match[0]}; found {', '.join(gpu.address for gpu in gpus())}")
    return gpus()[index]


@cache
def versions(device: Device) -> dict[str, str]:
    """Versions of everything that a timing on `device` depends on."""
    found = {}
    for label, distributions in _DISTRIBUTIONS.items():
        for distribution in distributions:
            with suppress(metadata.PackageNotFoundError):
                found[label] = metadata.version(distribution)
                break
    if device.is_gpu and (version := nvml.driver_version()):
        found["driver"] = version
    if modes.read(device).mps and (share := os.environ.get(environment.MPS_SHARE)):
        found["mps_share"] = share
    return found


def under_torchrun() -> bool:
    """RANK and WORLD_SIZE alone do not tell: schedulers set them in every shell of a job."""
    return {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()
