"""This machine's devices and library versions, found without importing torch."""

import ctypes
import platform
import re
import uuid
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from perfcore.errors import InputError, quoted
from perfcore.hardware.device import Device
from perfcore.hardware.telemetry import driver_version

# CUdevice_attribute values from cuda.h.
_SM_COUNT, _L2_BYTES, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 38, 75, 76

_DISTRIBUTIONS = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "cublas": ("nvidia-cublas", "nvidia-cublas-cu12"),
    "cudnn": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
}


def _describe_gpu(cuda: ctypes.CDLL, index: int) -> Device:
    handle = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), index)

    def attribute(code: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), code, handle)
        return value.value

    name, raw_uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    memory_bytes = ctypes.c_size_t()
    cuda.cuDeviceGetName(name, len(name), handle)
    cuda.cuDeviceGetUuid_v2(raw_uuid, handle)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), handle)
    return Device(
        "cuda",
        name.value.decode(errors="replace"),
        memory_bytes.value,
        attribute(_SM_COUNT),
        (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        attribute(_L2_BYTES),
        f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}",
        index,
    )


@cache
def _query_driver() -> tuple[tuple[Device, ...], str]:
    """Ask the CUDA driver, which numbers cards as torch does. NVML ignores CUDA_VISIBLE_DEVICES.

    This creates no context, so the asking process holds no GPU memory.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (), "no NVIDIA driver is installed"
    count = ctypes.c_int()
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        message = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(message))
        return (), f"the NVIDIA driver says: {(message.value or b'error %d' % status).decode()}"
    return tuple(_describe_gpu(cuda, index) for index in range(count.value)), "none is visible"


def gpus() -> tuple[Device, ...]:
    return _query_driver()[0]


def why_no_gpu() -> str:
    return _query_driver()[1]


@cache
def cpu() -> Device:
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1].strip()
    memory_bytes = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit; "max" where there is none
        memory_bytes = min(memory_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{name}/{psutil.cpu_count()}")
    return Device("cpu", name, memory_bytes, uuid=f"CPU-{identity}")


def find(address: str | None = None) -> Device:
    """The device at `cuda:N` or `cpu`; by default the first GPU, or the CPU where there is none."""
    if address is None:
        return gpus()[0] if gpus() else cpu()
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
    if device.is_gpu and (driver := driver_version()):
        found["driver"] = driver
    return found
