"""How a card is shared, partitioned or attached, where that changes how it can be measured."""

import platform
from dataclasses import dataclass
from functools import cache

import pynvml

from perfcore.hardware import driver, nvml
from perfcore.hardware.device import Device

_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3  # CUcomputemode


@dataclass(frozen=True)
class Modes:
    """A mode that neither the driver nor NVML reports counts as off."""

    exclusive_process: bool = False
    prohibited: bool = False
    mps: bool = False
    mig: bool = False
    vgpu: bool = False
    unified_memory: bool = False  # the card's memory is the host's, as on a GB10
    wsl: bool = False  # the Windows driver spills to host memory instead of refusing

    @property
    def one_process_only(self) -> bool:
        """Under MPS the one process is its server, which takes any number of clients."""
        return self.exclusive_process and not self.mps


@cache
def read(device: Device) -> Modes:
    if not device.is_gpu:
        return Modes()
    compute_mode, found = driver.attribute(device, driver.COMPUTE_MODE), nvml.handles(device)
    virtualization = nvml.ask("VirtualizationMode", found.card) if found else None
    return Modes(
        exclusive_process=compute_mode == _EXCLUSIVE_PROCESS,
        prohibited=compute_mode == _PROHIBITED,
        mps=bool(driver.attribute(device, driver.MPS_ENABLED)),
        mig=" MIG " in device.name or bool(found and found.own is not found.card),
        vgpu=virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        unified_memory=bool(driver.attribute(device, driver.INTEGRATED)),
        wsl="microsoft" in platform.release().lower(),
    )
