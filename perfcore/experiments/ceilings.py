"""Ceilings: the best rates that a device reaches, which every prediction divides by."""

from collections.abc import Iterable

from perfcore.costmodel.counts.fusion import pointwise_step
from perfcore.costmodel.counts.matmul import matmul_cost
from perfcore.costmodel.roofline import DTYPE_BYTES, Ceilings, Cost
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.hardware.catalogue import Datasheet
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement

# Datasheets give no launch cost. These round figures stand in until the card is measured.
_ASSUMED_LAUNCH_S = 2e-6
_ASSUMED_EAGER_LAUNCH_S = 8e-6


def _cost(case: Case) -> Cost:
    if case.variant in DTYPE_BYTES:
        size = case.params["size"]
        return matmul_cost(size, size, size, case.variant)
    elements = case.params["elements"] if case.variant == "copy" else 1
    step = pointwise_step("negate", elements, 2, "fp32")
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
    ),
    variants=(
        Variant("copy", "Read and write a large tensor"),
        Variant("launch", "The smallest kernel, inside a CUDA graph"),
        Variant("eager_launch", "The smallest kernel, called from Python", timing="eager"),
        *(Variant(dtype, f"A large {dtype} matmul") for dtype in DTYPE_BYTES),
    ),
    cost=_cost,
    formula=_formula,
    code=("workloads/ceilings.py", "workloads/matmul.py"),
    advises=False,
    unsupported=lambda case: (
        case.device.lacks(case.variant) if case.variant in DTYPE_BYTES else None
    ),
)


def from_measurements(
    measurements: Iterable[Measurement], device: Device, origin: str
) -> Ceilings | None:
    """Ceilings from this experiment's results; None until the ones that all models need exist."""
    timed = {
        m.variant: (_cost(Case(m.params, m.variant, device)), m.time_s)
        for m in measurements
        if m.time_s
    }
    if not {"copy", "launch", "eager_launch", "fp32"} <= timed.keys():
        return None
    copy, copy_s = timed["copy"]
    peaks = {name: cost.flops / s for name, (cost, s) in timed.items() if name in DTYPE_BYTES}
    launch_s, eager_launch_s = timed["launch"][1], timed["eager_launch"][1]
    return Ceilings(copy.traffic_bytes / copy_s, peaks, launch_s, eager_launch_s, origin)


def from_datasheet(sheet: Datasheet) -> Ceilings:
    return Ceilings(
        sheet.bandwidth_bytes_per_s,
        sheet.peak_flops_per_s,
        _ASSUMED_LAUNCH_S,
        _ASSUMED_EAGER_LAUNCH_S,
        "datasheet",
    )
