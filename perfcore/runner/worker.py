"""The process that imports torch and runs points on one device."""

import gc

import torch

from perfcore.errors import PerfcoreError
from perfcore.hardware.device import Device
from perfcore.measure.point import Report, measure
from perfcore.measure.profiler import profile
from perfcore.results.types import Measurement, Point, Profile

gc.freeze()  # torch's modules are permanent; without them a collection takes a millisecond

_CPU_THREADS = max(1, torch.get_num_threads() // 2)
_streams: list[torch.cuda.Stream] = []


def _select(device: Device) -> None:
    if not device.is_gpu:
        # Threads that share a core with the web server or a browser stall all the others.
        torch.set_num_threads(_CPU_THREADS)
        return
    if _streams:
        return
    if not torch.cuda.is_available():
        cause = "cannot use this driver" if torch.version.cuda else "is a build without CUDA"
        raise PerfcoreError(f"torch {torch.__version__} {cause}; install one that suits the driver")
    torch.cuda.set_device(device.index)
    # A graph cannot be captured on the default stream, and autograd runs a backward pass on the
    # stream of its forward pass. So everything but the replays runs on one side stream.
    _streams.append(torch.cuda.Stream())
    torch.cuda.set_stream(_streams[0])
    torch.cuda.current_blas_handle()  # loads cuBLAS, which the first point would wait for


def time_point(report: Report, point: Point, device: Device) -> list[Measurement]:
    _select(device)
    return measure(point, device, report)


def profile_point(report: Report, point: Point, device: Device) -> list[Profile]:
    _select(device)
    return profile(point, device, report)
