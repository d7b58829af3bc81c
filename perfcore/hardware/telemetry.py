"""A GPU's state from NVML. Whatever the card or driver does not report is None."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml

from perfcore.hardware.device import Device

# Bits of nvmlClocksEventReasons that mean "slower than it could be". Idling is not one of them.
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "hardware temperature limit",
    0x80: "power brake",
}


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    name: str
    memory_bytes: int | None
    ours: bool


@dataclass(frozen=True)
class Telemetry:
    sm_clock_mhz: int | None
    max_sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    power_w: float | None
    power_limit_w: float | None
    temperature_c: int | None
    memory_used_bytes: int | None
    throttle: tuple[str, ...] | None
    processes: tuple[GpuProcess, ...] | None


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def _available() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


@cache
def _handle(uuid: str) -> Any:
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid) if _available() else None


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion) if _available() else None


def throttle_reasons(device: Device) -> tuple[str, ...] | None:
    """Why the clock is held down now. These flags react sooner than the clock and power do."""
    handle = _handle(device.uuid) if device.is_gpu else None
    bits = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) if handle else None
    if bits is None:
        return None
    return tuple(reason for bit, reason in _THROTTLE_BITS.items() if bits & bit)


def _process(pid: int, memory_bytes: int | None) -> GpuProcess:
    try:
        process = psutil.Process(pid)
        return GpuProcess(pid, process.name(), memory_bytes, process.ppid() == psutil.Process().pid)
    except psutil.Error:  # inside a container NVML reports the host's process IDs
        return GpuProcess(pid, "not visible from here", memory_bytes, ours=False)


def read(device: Device) -> Telemetry | None:
    """The card's state now, or None where NVML does not know the card."""
    handle = _handle(device.uuid) if device.is_gpu else None
    if not handle:
        return None

    def watts(query: Callable[..., Any]) -> float | None:
        milliwatts = _ask(query, handle)
        return None if milliwatts is None else milliwatts / 1000

    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Telemetry(
        _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        watts(pynvml.nvmlDeviceGetPowerUsage),
        watts(pynvml.nvmlDeviceGetEnforcedPowerLimit),
        _ask(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU)
        or _ask(
            pynvml.nvmlDeviceGetTemperatureV1, handle, pynvml.NVML_TEMPERATURE_GPU
        ),  # old drivers
        None if memory is None else memory.used,
        throttle_reasons(device),
        None if running is None else tuple(_process(p.pid, p.usedGpuMemory) for p in running),
    )
