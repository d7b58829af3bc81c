"""Measuring one point: check each variant, then time them against each other."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from perfcore.errors import first_line
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import modes, toolchain
from perfcore.hardware.device import Device
from perfcore.kernels._compiles import listening
from perfcore.measure import timer
from perfcore.measure.check import check
from perfcore.measure.compiling import compile_ahead
from perfcore.measure.memory import with_peak_bytes
from perfcore.results.types import Measurement, Point, now
from perfcore.workloads import factory as workloads
from perfcore.workloads.base import Call, Tensors, UnsupportedError, Workload, WrongResultError

Report = Callable[[str], None]  # says what is happening now

_LARGE_SHARE = 0.1  # of the device's memory; a variant above it is measured on its own
_SHORT_CALL_S = 1e-3


@dataclass
class _Prepared:
    measurement: Measurement  # everything but the times
    burst: timer.Burst


def release_memory(device: Device) -> None:
    if device.is_gpu:
        torch.cuda.empty_cache()


def _missing_tool(error: Exception) -> str | None:
    """Asked only after a failure, since code that is already cached needs no compiler."""
    text = f"{type(error).__name__}: {error}"
    if "DynamicLibNotFoundError" in text and "nvrtc" in text:
        return f"{toolchain.NO_NVRTC}. Run `pip install nvidia-cuda-nvrtc`"
    if "CxxCompiler" in text or "CppCompileError" in text:
        return toolchain.why_cpu_cannot_compile()
    if "C compiler" in text or "CalledProcessError" in text:
        return toolchain.why_triton_cannot_build()
    return None


def describe_failure(error: Exception) -> tuple[str, str]:
    """The status and reason for an exception from a workload."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out_of_memory", ". ".join(str(error).split(". ")[:2])
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, WrongResultError):
        return "wrong_result", str(error)
    return "failed", _missing_tool(error) or first_line(error)


def blank_measurement(point: Point, variant: str, device: Device) -> Measurement:
    timing = registry.find(point.experiment).variant(variant).timing if device.is_gpu else "host"
    return Measurement(
        point.experiment, variant, point.params, point.load, "ok", timing=timing, measured_at=now()
    )


def _first_call(workload: Workload, inputs: Tensors, call: Call) -> tuple[float | None, int]:
    """The checked error, and the bytes of one set of inputs and outputs."""
    output = call()
    outputs = output if isinstance(output, tuple) else (output,)
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in (*inputs, *outputs)}
    return check(workload, inputs, output), sum(tensors.values())


def _prepare(blank: Measurement, device: Device, report: Report, alone: bool) -> _Prepared:
    variant = registry.find(blank.experiment).variant(blank.variant)
    timing = blank.timing or "host"
    report(f"{'compiling and checking' if variant.compiles else 'checking'} {variant.name}")
    workload = workloads.build(blank.experiment, Case(blank.params, variant.name, device))
    inputs = workload.inputs()
    calls = [workload.bind(inputs)]

    def defragment() -> None:
        """Cached blocks get split by small tensors, and a large variant needs them whole."""
        if alone:
            release_memory(device)

    defragment()
    check_error, set_bytes = _first_call(workload, inputs, calls[0])
    details = workload.details()
    defragment()

    # The first call has compiled and taken its library workspaces, so this one is typical.
    call_s, peak_bytes = with_peak_bytes(lambda: timer.elapsed_s(calls[0], timing), device.is_gpu)
    # This sets the burst's length, and one late launch can triple a short call's time.
    if timing == "graph" and call_s < _SHORT_CALL_S:
        call_s = min(call_s, *(timer.elapsed_s(calls[0], timing) for _ in range(2)))
    sets, cache = timer.input_sets(set_bytes, call_s, device) if workload.rotates else (1, None)
    calls += [workload.bind(workload.inputs()) for _ in range(sets - 1)]
    defragment()  # a graph allocates from its own pool
    measurement = replace(
        blank, check_error=check_error, details=details, peak_memory_bytes=peak_bytes, cache=cache
    )
    burst_s = 0.0 if timing == "graph" else workload.burst_s
    return _Prepared(measurement, timer.Burst(calls, call_s, timing, cache == "warm", burst_s))


def _measure_together(
    point: Point, variants: list[str], device: Device, report: Report
) -> dict[str, Measurement]:
    results, prepared = {}, []
    for variant in variants:
        blank = blank_measurement(point, variant, device)
        try:
            with listening(lambda kernel: report(f"compiling the {kernel}")):
                prepared.append(_prepare(blank, device, report, alone=len(variants) == 1))
        except timer.CaptureError:
            raise  # torch's allocator and generator may be left in capture mode: start afresh
        except Exception as error:
            status, reason = describe_failure(error)
            results[variant] = replace(blank, status=status, reason=reason)
        if variant in results:
            gc.collect()  # the traceback's frames hold the failed variant's tensors
            if device.is_gpu:
                torch.cuda.synchronize()  # raises if the failure has poisoned the context

    report("timing")
    bursts, contended = [each.burst for each in prepared], timer.is_contended(device)
    if point.load == "sustained":
        timer.sample_sustained(bursts, device, registry.find(point.experiment).metered)
    else:
        timer.sample_bursts(bursts, device)
    contended = contended or timer.is_contended(device)
    if modes.read(device).mps and not contended:
        contended = None  # MPS clients run side by side, so the probe cannot see them
    for each in prepared:
        low_s, median_s, high_s = each.burst.quartiles_s()
        results[each.measurement.variant] = replace(
            each.measurement,
            time_s=median_s,
            time_low_s=low_s,
            time_high_s=high_s,
            contended=contended,
            details=each.measurement.details | each.burst.readings,
            samples=len(each.burst.samples_s),
            throttle=None if each.burst.throttle is None else sorted(each.burst.throttle),
        )
    return results


def measure(point: Point, device: Device, report: Report) -> list[Measurement]:
    """One measurement per variant, whatever its status. Raises if this process is now unusable."""
    experiment = registry.find(point.experiment)
    compile_ahead(point, device, report)
    large = [
        variant
        for variant in point.variants
        if experiment.cost(Case(point.params, variant, device)).footprint_bytes
        > _LARGE_SHARE * device.memory_bytes
    ]
    small = [variant for variant in point.variants if variant not in large]
    results: dict[str, Measurement] = {}
    # The warm-up has no variants, and runs the empty group to load the timer's own kernels.
    for group in [*([small] if small or not large else []), *([each] for each in large)]:
        results |= _measure_together(point, group, device, report)
        if group is not small:
            gc.collect()  # a model's modules may refer to one another
        release_memory(device)
    return [results[variant] for variant in point.variants]
