"""Ceilings: the best rates that a device reaches, which every prediction divides by."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from perfcore.costmodel.card import Ceilings
from perfcore.costmodel.counts.fusion import elementwise_call
from perfcore.costmodel.counts.matmul import matmul_cost
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.sms import SMS, sm_count, why_no_partition
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement


def _cost(case: Case) -> Cost:
    if case.variant in DTYPE_BYTES:
        size = case.params["size"]
        return matmul_cost(size, size, size, case.variant)
    elements = case.params["elements"] if case.variant == "copy" else 1
    step = elementwise_call("negate", elements, 2, "fp32")
    return Cost(step.flops, "fp32", (step,), 8 * elements, 0)


def _formula(case: Case) -> list[str]:
    if case.variant in DTYPE_BYTES:
        return [f"peak = 2 · {case.params['size']}³ FLOPs / time"]
    if case.variant == "copy":
        return [f"bandwidth = 2 · 4 B · {case.params['elements']:,} elements / time"]
    return ["launch cost = the time of one operator on one element"]


CEILINGS = Experiment(
    name="ceilings",
    summary="Memory bandwidth, launch cost and the peak matmul rate of each dtype",
    params=(
        Param("size", "Matrix size", 8192, "Edge of the square matmuls", 32768, cpu_default=768),
        Param("elements", "Elements", 2**28, "fp32 elements to copy", 2**32, cpu_default=2**25),
        SMS,
    ),
    variants=(
        Variant("copy", "Read and write a large tensor"),
        Variant("launch", "The smallest kernel, inside a CUDA graph"),
        Variant("eager_launch", "The smallest kernel, called from Python", timing="eager"),
        *(Variant(dtype, f"A large {dtype} matmul") for dtype in DTYPE_BYTES),
    ),
    cost=_cost,
    formula=_formula,
    workload="ceilings:ceiling_probe",
    advises=False,
    sm_count=sm_count,
    cannot_run=why_no_partition,
    unsupported=lambda case: (
        case.device.lacks(case.variant) if case.variant in DTYPE_BYTES else None
    ),
)


def from_measurements(
    measurements: Iterable[Measurement], device: Device, origin: str, usual: Ceilings | None = None
) -> Ceilings | None:
    """Ceilings from this experiment's results. A dtype whose matmul failed has no peak.

    The bandwidth and launch costs are taken from `usual` where they failed. Without any
    bandwidth, there are no ceilings.
    """
    found: dict[str, Any] = {"peak_flops_per_s": {}, "origin": origin}
    for m in measurements:
        if not m.time_s:
            continue
        cost = _cost(Case(m.params, m.variant, device))
        if m.variant in DTYPE_BYTES:
            found["peak_flops_per_s"][m.variant] = cost.flops / m.time_s
        elif m.variant == "copy":
            found["bandwidth_bytes_per_s"] = cost.traffic_bytes / m.time_s
        else:
            found[f"{m.variant}_s"] = m.time_s
    if "bandwidth_bytes_per_s" in found or (usual and found["peak_flops_per_s"]):
        return replace(usual, **found) if usual else Ceilings(**found)
    return None


def failure_note(failed: Measurement) -> str:
    """Names a ceiling that gave no time, and what takes its place."""
    outcome = "it is left out" if failed.variant in DTYPE_BYTES else "a usual value stands in"
    return f"The {failed.variant} ceiling gave no time ({failed.reason}), so {outcome}."
