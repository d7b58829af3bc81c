"""One variant under a profiler. That slows later launches, so it has a process of its own."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, schedule

from perfcore.experiments import registry
from perfcore.experiments.profiler import PROFILED_CALLS
from perfcore.experiments.spec import Case
from perfcore.hardware.device import Device
from perfcore.measure.point import Report, describe_failure, release_memory
from perfcore.results.types import Point, Profile, launch_shapes
from perfcore.traces.profiles import by_layer, launched
from perfcore.traces.reader import read_text
from perfcore.workloads import factory as workloads
from perfcore.workloads.base import Call

_UNCOUNTED_CALLS = 3  # torch.compile's CUDA graphs are replayed from the third
_PRIVATE_KEYS = ("traceName", "host_name")  # a temporary path and this machine's name


def _record(call: Call, calls: int, device: Device) -> torch.profiler.profile:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.is_gpu else [])]
    call()
    # The warm-up step starts the tracer, whose start would otherwise be charged to an operator.
    profiler = torch.profiler.profile(
        activities=activities, schedule=schedule(wait=0, warmup=1, active=1), record_shapes=True
    )
    with profiler:
        for step in range(2):
            for _ in range(calls):
                call()
            if device.is_gpu:
                torch.cuda.synchronize()
            if step == 0:
                profiler.step()
    return profiler


def _chrome_trace(profiler: torch.profiler.profile) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text("utf-8", errors="replace"))
    return json.dumps({key: value for key, value in trace.items() if key not in _PRIVATE_KEYS})


def _key_averages(profiler: torch.profiler.profile) -> list[dict[str, Any]]:
    return [
        {
            "name": row.key,
            "on_gpu": row.device_type.name == "CUDA",
            "calls": row.count,
            "self_cpu_s": row.self_cpu_time_total / 1e6,
            "cpu_s": row.cpu_time_total / 1e6,
            "self_gpu_s": row.self_device_time_total / 1e6,
        }
        for row in profiler.key_averages()
    ]


def _profile_variant(blank: Profile, device: Device) -> Profile:
    wanted = registry.find(blank.experiment).profile
    keep_trace = wanted == "trace"
    calls = PROFILED_CALLS if keep_trace else 1
    workload = workloads.build(blank.experiment, Case(blank.params, blank.variant, device))
    workload.is_checked = False
    call = workload.bind(workload.inputs())
    with workload.profiled():
        profiler = _record(call, calls, device)
    trace = _chrome_trace(profiler)
    kernels = launched(parsed := read_text(trace), on_gpu=device.is_gpu)
    if not kernels and registry.find(blank.experiment).variant(blank.variant).timing != "host":
        raise RuntimeError("the profiler saw no kernels; CUPTI may be missing or in use elsewhere")
    if wanted == "layers":
        return replace(blank, key_averages=by_layer(parsed, on_gpu=device.is_gpu))
    count, (grids, blocks) = len(kernels) // calls, launch_shapes(json.loads(trace))
    return Profile(
        blank.experiment,
        blank.variant,
        blank.params,
        kernels[:count],
        trace if keep_trace else None,
        _key_averages(profiler),
        grids=grids[:count] if device.is_gpu else None,
        blocks=blocks[:count] if device.is_gpu else None,
    )


def profile(point: Point, device: Device, report: Report) -> list[Profile]:
    profiles = []
    for variant in point.variants:
        report(f"profiling {variant}")
        blank = Profile(point.experiment, variant, point.params)
        try:
            profiles.append(_profile_variant(blank, device))
        except Exception as error:
            reason = describe_failure(error)[1]
            profiles.append(Profile(point.experiment, variant, point.params, reason=reason))
        release_memory(device)
    return profiles


def call_for_counters(point: Point, device: Device) -> None:
    """Nsight Compute reads the kernels of the last call alone. Those before it compile and tune."""
    (variant,) = point.variants
    workload = workloads.build(point.experiment, Case(point.params, variant, device))
    workload.is_checked = False
    call = workload.bind(workload.inputs())
    for _ in range(_UNCOUNTED_CALLS):
        call()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()
