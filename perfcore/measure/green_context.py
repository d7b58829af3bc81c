"""Running on some of a card's SMs, through a CUDA green context.

Only a stream of that context is used. `set_context` would switch to the default stream, on which
no graph can be captured. A graph's kernels keep the SMs of the stream that captured them.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from perfcore.errors import first_line
from perfcore.hardware.device import Device
from perfcore.workloads.base import UnsupportedError


def _granted_sms(stream: torch.cuda.Stream) -> int:
    """The driver rounds a request to what the chip's clusters allow, and torch does not say."""
    from cuda.bindings import driver

    status, context = driver.cuStreamGetGreenCtx(driver.CUstream(stream.cuda_stream))
    if not status:
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        status, resource = driver.cuGreenCtxGetDevResource(context, kind)
    if status:
        raise RuntimeError(status.name)
    return int(resource.sm.smCount)


@cache  # a stream does not keep its context alive
def _partition(index: int, sms: int) -> tuple[Any, torch.cuda.Stream, int]:
    context: Any = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=index)
    stream = context.Stream()
    return context, stream, _granted_sms(stream)


def _size_cublas_for(sms: int, device: Device) -> None:
    """cuBLAS fits its tiles and its persistent grids to a number of SMs. 0 is all of them."""
    cublas = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    if status := cublas.cublasSetSmCountTarget(handle, sms):
        raise RuntimeError(f"cublasSetSmCountTarget gave the status {status}")
    torch._C._set_sm_carveout_experimental(device.sm_count - sms if sms else None)  # for cuBLASLt


@contextmanager
def on_sms(sms: int, device: Device) -> Iterator[None]:
    """Kernels that are launched or captured inside run on exactly this many SMs."""
    try:
        _, stream, granted = _partition(device.index, sms)
    except (RuntimeError, AttributeError, ImportError) as error:
        said = f"torch {torch.__version__} and this driver gave no green context of {sms} SMs"
        raise UnsupportedError(f"{said} ({first_line(error)})") from error
    if granted != sms:
        raise UnsupportedError(f"asked for {sms} SMs, this card's driver grants {granted}")
    torch.cuda.synchronize()
    _size_cublas_for(sms, device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        _size_cublas_for(0, device)
