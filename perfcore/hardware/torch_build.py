"""Whether the installed build of torch can use a card, told without importing torch."""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from perfcore.hardware.device import Device

Version = tuple[int, int]

_TURING, _BLACKWELL = (7, 5), (10, 0)
_FIRST_CUDA_FOR_BLACKWELL = (12, 8)
_WHEELS_WITHOUT_VOLTA = ("+cu128", "+cu129")  # though CUDA itself dropped it only in 13.0


class Build(NamedTuple):
    version: str
    cuda: Version | None


class Obstacle(NamedTuple):
    """Why a GPU that is in this machine cannot be measured."""

    kind: str  # cpu_build, old_driver, old_card, new_card, prohibited, hidden or no_driver
    card: str
    cause: str
    remedy: str


@cache
def installed() -> Build | None:
    spec = find_spec("torch")
    if not (spec and spec.origin and (path := Path(spec.origin).with_name("version.py")).exists()):
        return None
    stated = runpy.run_path(str(path))  # a few constants
    major, minor = (stated.get("cuda") or "0.0").split(".")[:2]
    return Build(stated["__version__"], (int(major), int(minor)) if int(major) else None)


def remedy(card: Device, driver_cuda: Version) -> str:
    """How to get a build that suits both the card and the driver."""
    needed = _FIRST_CUDA_FOR_BLACKWELL if card.capability >= _BLACKWELL else (12, 0)
    if driver_cuda < needed:
        return "Upgrade the NVIDIA driver to 580 or newer"
    if driver_cuda >= (13, 0) and card.capability >= _TURING:
        wheels = "cu130"
    else:
        wheels = "cu128" if card.capability >= _BLACKWELL else "cu126"
    index = f"https://download.pytorch.org/whl/{wheels}"
    return f"Run `pip install --force-reinstall torch --index-url {index}`"


def obstacle(build: Build, card: Device, driver_cuda: Version) -> Obstacle | None:
    def found(kind: str, cause: str) -> Obstacle:
        cause = f"torch {build.version} {cause}"
        return Obstacle(kind, card.name, cause, remedy(card, driver_cuda))

    if build.cuda is None:
        return found("cpu_build", "is a build without CUDA")
    built = "is built for CUDA {}.{}".format(*build.cuda)
    no_kernels = "{}, with no kernels for compute capability {}.{}".format(built, *card.capability)
    from_turing = build.cuda >= (13, 0) or build.version.endswith(_WHEELS_WITHOUT_VOLTA)
    if card.capability < _TURING and from_turing:
        return found("old_card", no_kernels)
    if card.capability >= _BLACKWELL and build.cuda < _FIRST_CUDA_FOR_BLACKWELL:
        return found("new_card", no_kernels)
    if driver_cuda[0] < build.cuda[0]:  # a driver runs every minor version of its own major one
        return found("old_driver", "{}, and the driver runs only {}.{}".format(built, *driver_cuda))
    return None
