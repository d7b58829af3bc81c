"""The CUDA driver, which numbers cards as torch does. NVML ignores CUDA_VISIBLE_DEVICES.

Nothing here creates a context, so the asking process holds no GPU memory.
"""

import ctypes
import os
import uuid
from contextlib import suppress
from functools import cache

from perfcore.errors import quoted
from perfcore.hardware.device import Device

# CUdevice_attribute values from cuda.h.
_SM_COUNT, _L2_BYTES, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 38, 75, 76
INTEGRATED, COMPUTE_MODE, MPS_ENABLED = 18, 20, 133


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


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without a driver."""
    with suppress(_DriverError):
        if cuda := _driver():
            version = _integer(cuda, "cuDriverGetVersion")
            return version // 1000, version % 1000 // 10
    return None


def attribute(device: Device, code: int) -> int | None:
    """None where the driver is older than the attribute, or does not list this device."""
    with suppress(_DriverError):
        if device.is_gpu and (cuda := _driver()) and device in query()[0]:
            handle = _integer(cuda, "cuDeviceGet", device.index)
            return _integer(cuda, "cuDeviceGetAttribute", code, handle)
    return None


@cache
def query() -> tuple[tuple[Device, ...], str]:
    """The visible cards, and the cause if there are none."""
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
