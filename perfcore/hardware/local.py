"""This machine's devices and library versions, found without importing torch."""

import ctypes
import os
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
from perfcore.hardware.nvml import driver_version

# CUdevice_attribute values from cuda.h.
_SM_COUNT, _L2_BYTES, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 38, 75, 76

_DISTRIBUTIONS = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "cublas": ("nvidia-cublas", "nvidia-cublas-cu12"),
    "cudnn": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
}


class _DriverError(Exception):
    pass


def _call(cuda: ctypes.CDLL, function: str, *arguments: object) -> None:
    if not hasattr(cuda, function):
        raise _DriverError(f"the NVIDIA driver is too old, as it lacks {function}")
    if status := getattr(cuda, function)(*arguments):
        message = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(message))
        raise _DriverError(
            f"the NVIDIA driver says: {(message.value or b'error %d' % status).decode()}"
        )


def _integer(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    _call(cuda, function, ctypes.byref(value), *arguments)
    return value.value


def _describe_gpu(cuda: ctypes.CDLL, index: int) -> Device:
    handle = _integer(cuda, "cuDeviceGet", index)

    def attribute(code: int) -> int:
        return _integer(cuda, "cuDeviceGetAttribute", code, handle)

    name, raw_uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    memory_bytes = ctypes.c_size_t()
    _call(cuda, "cuDeviceGetName", name, len(name), handle)
    _call(cuda, "cuDeviceGetUuid_v2", raw_uuid, handle)  # of a MIG slice its own, not its card's
    _call(cuda, "cuDeviceTotalMem_v2", ctypes.byref(memory_bytes), handle)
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
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> str | None:
    """The newest CUDA that the driver runs, or None without a driver."""
    with suppress(_DriverError):
        if cuda := _driver():
            version = _integer(cuda, "cuDriverGetVersion")
            return f"{version // 1000}.{version % 1000 // 10}"
    return None


@cache
def _query_driver() -> tuple[tuple[Device, ...], str]:
    """Ask the CUDA driver, which numbers cards as torch does. NVML ignores CUDA_VISIBLE_DEVICES.

    This creates no context, so the asking process holds no GPU memory.
    """
    if (cuda := _driver()) is None:
        return (), "no NVIDIA driver is installed"
    found, cause = [], "none is visible"
    try:
        _call(cuda, "cuInit", 0)
        for index in range(_integer(cuda, "cuDeviceGetCount")):
            found.append(_describe_gpu(cuda, index))
    except _DriverError as error:  # the cards before it keep their numbers, so they stay
        cause = str(error)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause += f", with CUDA_VISIBLE_DEVICES={quoted(visible)}"
    return tuple(found), cause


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


def under_torchrun() -> bool:
    """RANK and WORLD_SIZE alone do not tell: schedulers set them in every shell of a job."""
    return {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()
