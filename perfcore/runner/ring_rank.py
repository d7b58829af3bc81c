"""The process of one rank in a ring."""

from datetime import timedelta

import torch
import torch.distributed as dist

from perfcore.hardware.device import Device
from perfcore.measure import collectives
from perfcore.measure.point import release_memory
from perfcore.processes.child import Report
from perfcore.results.types import Measurement, Point
from perfcore.runner import context


def join(
    report: Report, device: Device, meeting: str, rank: int, ranks: int, wait_s: float
) -> None:
    """`meeting` is a URL for `init_process_group`."""
    torch.set_num_threads(1)
    if device.is_gpu:
        context.create(device)
    dist.init_process_group(
        "nccl" if device.is_gpu else "gloo",
        init_method=meeting,
        timeout=timedelta(seconds=wait_s),
        world_size=ranks,
        rank=rank,
        device_id=torch.device(device.address) if device.is_gpu else None,
    )


def measure(report: Report, device: Device, point: Point, variant: str) -> Measurement:
    if device.is_gpu:
        context.cap_allocator(device)
    result = collectives.measure(point, variant, device, report)
    release_memory(device)
    return result
