"""The process that imports torch and runs points on one device."""

import faulthandler
import gc
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from perfcore import units
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.measure.green_context import on_sms
from perfcore.measure.point import describe_failure, measure
from perfcore.measure.profiler import call_for_counters, profile
from perfcore.processes.child import Report
from perfcore.results.types import Measurement, Point, Profile
from perfcore.runner import context, limits
from perfcore.runner.faults import unmeasured
from perfcore.runner.ring import LocalRing
from perfcore.workloads.base import UnsupportedError

gc.freeze()  # torch's modules are permanent; without them a collection takes a millisecond
with suppress(OSError):  # a host that runs out of memory should kill this process first
    Path("/proc/self/oom_score_adj").write_text("1000")

torch.set_num_threads(host.timing_threads(torch.get_num_threads()))
_IMPORTED_BYTES = psutil.Process().memory_info().data
_HOST_IS_FULL = ("can't allocate memory", "MemoryError", "std::bad_alloc")
_streams: list[torch.cuda.Stream] = []
_ring = LocalRing()


def _host_limit_bytes(device: Device) -> int:
    return int(limits.HOST_SHARE * device.memory_bytes)


def _select_cpu(device: Device) -> int:
    """Returns the bytes that a case may use."""
    # Past this an allocation fails, as on a GPU. CUDA maps too much to run under such a limit.
    wanted = _IMPORTED_BYTES + _host_limit_bytes(device)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    return min(device.capacity_bytes, host.available_bytes())


def _select_gpu(device: Device) -> int:
    """Returns the bytes that a case may use."""
    if not _streams:
        context.create(device)
        # A graph cannot be captured on the default stream, and autograd runs a backward pass on
        # the stream of its forward pass. So everything but the replays runs on one side stream.
        _streams.append(torch.cuda.Stream())
        torch.cuda.set_stream(_streams[0])
        torch.cuda.current_blas_handle()  # loads cuBLAS, which the first point would wait for
    context.check_identity(torch.cuda.current_device(), device)
    return context.cap_allocator(device)


@contextmanager
def _admitted(point: Point, device: Device) -> Iterator[dict[str, tuple[str, str]]]:
    """Check the point, select its device and SMs and start the clock. Gives refused variants."""
    if point.variants:  # the warm-up has none, and no parameters
        limits.validate(point, device)
    # This clock is a C thread, so it ends the process even while a kernel or the GIL is stuck.
    faulthandler.dump_traceback_later(limits.point_s(point), exit=True)
    try:
        if not device.is_gpu:
            room_bytes = _select_cpu(device)
        elif registry.find(point.experiment).distributed:  # the ranks make their own contexts
            room_bytes = device.memory_bytes
        else:
            room_bytes = _select_gpu(device)
        refusals = {n: limits.refusal(point, n, device, room_bytes) for n in point.variants}
        refused = {name: refusal for name, refusal in refusals.items() if refusal}
        sms = registry.find(point.experiment).sm_count(Case(point.params, "", device))
        with ExitStack() as partition:
            if sms < device.sm_count and len(refused) < len(point.variants):
                try:
                    partition.enter_context(on_sms(sms, device))
                except UnsupportedError as error:
                    refused = dict.fromkeys(point.variants, ("unsupported", str(error)))
            yield refused
    finally:
        faulthandler.cancel_dump_traceback_later()


def _naming_memory(result: Measurement, device: Device) -> Measurement:
    """torch has no error type for a host that is out of memory."""
    if result.status != "failed" or not any(s in (result.reason or "") for s in _HOST_IS_FULL):
        return result
    limit = "" if device.is_gpu else f"; a worker may use {units.size(_host_limit_bytes(device))}"
    return replace(result, status="out_of_memory", reason=f"the host's memory ran out{limit}")


def time_point(report: Report, point: Point, device: Device) -> list[Measurement]:
    with _admitted(point, device) as refused:
        results = {name: unmeasured(point, name, *why) for name, why in refused.items()}
        allowed = tuple(name for name in point.variants if name not in refused)
        take = _ring.measure if registry.find(point.experiment).distributed else measure
        for result in take(replace(point, variants=allowed), device, report):
            results[result.variant] = _naming_memory(result, device)
    return [results[name] for name in point.variants]


def profile_point(report: Report, point: Point, device: Device) -> list[Profile]:
    profiles = []
    with _admitted(point, device) as refused:
        if registry.find(point.experiment).distributed:
            refused |= dict.fromkeys(point.variants, ("unsupported", "ranks are not profiled"))
        for name in point.variants:
            if name in refused:
                profiles += [Profile(point.experiment, name, point.params, reason=refused[name][1])]
                continue
            profiles += profile(replace(point, variants=(name,)), device, report)
            if device.is_gpu:
                torch.cuda.synchronize()  # raises if this variant has poisoned the context
    return profiles


def run_for_counters(point: Point, device: Device) -> str:
    """Under Nsight Compute, and never in a worker. Gives the reason if its one variant failed."""
    try:
        with _admitted(point, device) as refused:
            if refused:
                return refused[point.variants[0]][1]
            call_for_counters(point, device)
    except Exception as error:
        return describe_failure(error)[1]
    return ""
