"""Reaching a card through NVML: always by UUID, as NVML ignores CUDA_VISIBLE_DEVICES."""

from functools import cache
from typing import Any, NamedTuple

import pynvml

from perfcore.hardware.device import Device

_CAUSES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "its library, libnvidia-ml.so.1, was not found. It comes with the NVIDIA driver; "
        "a container needs `utility` in NVIDIA_DRIVER_CAPABILITIES"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA kernel module is not loaded. Try a reboot",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "its library and the loaded driver differ in version, as after an upgrade. Reboot"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open /dev/nvidia*. Ask for access to them",
}


class Handles(NamedTuple):
    own: Any  # answers for memory and processes
    card: Any  # for clocks, power and errors. It differs from `own` for a MIG slice


def _call(function: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, AttributeError):
        return None  # the last two mean that the driver and the bindings are far apart in age


def ask(name: str, *arguments: object) -> Any:
    """The answer of `nvmlDeviceGet<name>`, or None where the card or driver gives none."""
    return _call(f"nvmlDeviceGet{name}", *arguments)


def watts(name: str, handle: Any) -> float | None:
    milliwatts = ask(name, handle)
    return None if milliwatts is None else milliwatts / 1000


@cache
def why_unavailable() -> str | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        cause = _CAUSES.get(error.value, f"it says {str(error)!r}. See whether nvidia-smi works")
        return f"NVML is unavailable: {cause}"
    return None


@cache
def _handles(uuid: str) -> Handles | None:
    if why_unavailable():
        return None
    # CUDA gives a UUID's bytes alone, and NVML spells those of a slice with another prefix.
    own = ask("HandleByUUID", uuid) or ask("HandleByUUID", uuid.replace("GPU-", "MIG-", 1))
    return Handles(own, ask("DeviceHandleFromMigDeviceHandle", own) or own) if own else None


def handles(device: Device) -> Handles | None:
    return _handles(device.uuid) if device.is_gpu else None


def why_silent(device: Device) -> str | None:
    """Why NVML tells nothing of this GPU, if it does not."""
    if handles(device):
        return None
    return why_unavailable() or f"NVML does not know {device.uuid}; see what `nvidia-smi -L` lists"


def driver_version() -> str | None:
    return None if why_unavailable() else _call("nvmlSystemGetDriverVersion")


def first_card_name() -> str | None:
    """Of any card in the machine, even one that is hidden from CUDA."""
    handle = None if why_unavailable() else ask("HandleByIndex", 0)
    return ask("Name", handle) if handle else None
