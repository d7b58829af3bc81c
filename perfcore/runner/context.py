"""A child process's CUDA context: on the right card, and within the memory that is free."""

import torch

from perfcore.errors import PerfcoreError
from perfcore.hardware import local, modes
from perfcore.hardware.device import Device
from perfcore.runner import limits


def check_identity(index: int, device: Device) -> None:
    """Ask the driver, as the parent did, so that both spell the UUID alike."""
    found = {gpu.index: gpu.uuid for gpu in local.gpus()}.get(index, "missing")
    if found != device.uuid:
        raise PerfcoreError(
            f"the worker's cuda:{index} is {found}, not {device.uuid}; start perfcore again, "
            "and let no plugin change CUDA_VISIBLE_DEVICES or the current device"
        )


def create(device: Device) -> None:
    check_identity(device.index, device)  # before a context is made on the wrong card
    if found := local.obstacle(device):
        raise PerfcoreError(f"cannot measure on the {found.card}: {found.cause}. {found.remedy}")
    if not torch.cuda.is_available():
        raise PerfcoreError(f"torch {torch.__version__} cannot start CUDA; run `perfcore doctor`")
    try:
        torch.cuda.set_device(device.index)
        torch.cuda.synchronize()
    except RuntimeError as error:
        if not modes.read(device).one_process_only:
            raise
        raise PerfcoreError(
            f"{device.address} is in exclusive-process mode, and another process holds it; "
            "`nvidia-smi` shows which"
        ) from error


def cap_allocator(device: Device) -> int:
    """Let torch take only what is free now, and return that many bytes.

    Without a cap, unified memory exhausts the host, and WSL2 spills to it and times the bus.
    """
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    unified = modes.read(device).unified_memory
    room_bytes = limits.gpu_room_bytes(free_bytes, torch.cuda.memory_reserved(), unified)
    torch.cuda.set_per_process_memory_fraction(min(1.0, room_bytes / total_bytes))
    return min(room_bytes, total_bytes)
