"""A GPU's state from NVML. Whatever the card or driver does not report is None."""

import os
from dataclasses import dataclass

import psutil
import pynvml

from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.hardware.nvml import ask, handles, watts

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


def throttle_reasons(device: Device) -> tuple[str, ...] | None:
    """Why the clock is held down now. These flags react sooner than the clock and power do."""
    if (found := handles(device)) is None:
        return None
    bits = ask("CurrentClocksEventReasons", found.card)
    if bits is None:  # its name in older drivers
        bits = ask("CurrentClocksThrottleReasons", found.card)
    if bits is None:
        return None
    return tuple(reason for bit, reason in _THROTTLE_BITS.items() if bits & bit)


def _process(pid: int, memory_bytes: int | None) -> GpuProcess:
    """Ours are the workers, the ranks that they start and, under torchrun, the job's others."""
    root_pid = os.getppid() if local.under_torchrun() else os.getpid()
    try:
        process = psutil.Process(pid)
        ours = any(each.pid == root_pid for each in (process, *process.parents()))
        return GpuProcess(pid, process.name(), memory_bytes, ours)
    except psutil.Error:  # inside a container NVML reports the host's process IDs
        return GpuProcess(pid, "not visible from here", memory_bytes, ours=False)


def read(device: Device) -> Telemetry | None:
    """The card's state now, or None where NVML does not know the card."""
    if (found := handles(device)) is None:
        return None
    own, card = found
    # The second query of each pair is for older drivers.
    memory = ask("MemoryInfo", own, pynvml.nvmlMemory_v2) or ask("MemoryInfo", own)
    sensor = pynvml.NVML_TEMPERATURE_GPU
    temperature_c = ask("TemperatureV", card, sensor) or ask("Temperature", card, sensor)
    running = ask("ComputeRunningProcesses", own)
    if clients := ask("MPSComputeRunningProcesses", own):  # listed apart from the others
        running = list({each.pid: each for each in (*(running or ()), *clients)}.values())
    return Telemetry(
        ask("ClockInfo", card, pynvml.NVML_CLOCK_SM),
        ask("MaxClockInfo", card, pynvml.NVML_CLOCK_SM),
        ask("ClockInfo", card, pynvml.NVML_CLOCK_MEM),
        watts("PowerUsage", card),
        watts("EnforcedPowerLimit", card),
        temperature_c,
        memory.used if memory and memory.total else None,
        throttle_reasons(device),
        None if running is None else tuple(_process(p.pid, p.usedGpuMemory) for p in running),
    )
