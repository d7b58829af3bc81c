"""The kernels of one variant, and why they may not be all that it runs."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from perfcore.costmodel.kernels import KernelCall
from perfcore.costmodel.steps.fusion import fused
from perfcore.costmodel.steps.operations import Operation, held_bytes, total_bytes
from perfcore.costmodel.steps.timing import kernels_of
from perfcore.hardware.device import Device
from perfcore.modules.meta_device import Untraceable
from perfcore.modules.recorder import TRITON, Recorder
from perfcore.modules.tensors import storage_id, tensors_in

MOST_OPERATORS = 20_000
_SORTS = ("sort", "topk")  # left out beside a product, like all that is not one


@dataclass
class Trace:
    kernels: list[KernelCall] = field(default_factory=list)
    products: list[KernelCall] = field(default_factory=list)  # those of them on tensor cores
    eager_flops: float = 0.0  # of the operators as written, before any is fused
    outputs: list[torch.Tensor] | None = None  # None if it could not be followed to its end
    captured: list[torch.Tensor] = field(default_factory=list)  # used, and not passed in
    peak_bytes: int = 0
    blind: str = ""  # why its FLOPs cannot be counted


def _stop(reason: str) -> NoReturn:
    raise Untraceable(reason)


def _without_formula(operations: list[Operation], has_products: bool) -> str:
    names = (each.name for each in operations if each.work is None)
    name = next((name for name in names if not (has_products and name in _SORTS)), None)
    return f"there is no formula for {name}" if name else ""


def follow(call: Callable[[], Any], device: Device, describe: Callable[[Exception], str]) -> Trace:
    """`call`'s inputs are meta tensors already."""
    recorder = Recorder(device, _stop, MOST_OPERATORS)
    trace, recorder.phase = Trace(captured=recorder.captured), "forward"
    try:
        with recorder.following(by_default=True):
            trace.outputs = tensors_in(call())
    except Untraceable as error:
        trace.blind = str(error)
    except Exception as error:
        trace.blind = f"it fails on tensors without data ({describe(error)})"
        # Triton's interpreter fails when it copies its arguments.
        if any("triton/runtime" in at.filename for at in traceback.extract_tb(error.__traceback__)):
            trace.blind = TRITON
    for each in recorder.operations:
        kernels = kernels_of(each, device)
        trace.eager_flops += sum(kernel.flops for kernel in kernels)
        if each.work and each.work.on_tensor_cores:
            trace.products += [kernel for kernel in kernels if kernel.flops]
    recording = fused(recorder.recording())
    trace.kernels = [kernel for each in recording.operations for kernel in kernels_of(each, device)]
    trace.peak_bytes = max(total_bytes(recording), default=0) - held_bytes(recording)
    trace.blind = trace.blind or _without_formula(recorder.operations, bool(trace.products))
    if not trace.blind and any(storage_id(t) in recorder.unwritten for t in trace.outputs or ()):
        trace.blind = "its result is written outside torch's operators"
    return trace
