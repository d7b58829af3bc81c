"""A matmul on zeros and on random data, in bursts and under sustained load."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.counts.matmul import matmul_cost
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPES
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import Reading, detail
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Takeaway, Variant
from perfcore.results.types import LOADS, Point

_DIFFERENT = 1.02  # two timings closer than this are called the same
_NEAR_LIMIT = 0.95
METERED = (
    Reading(
        "clock_hz", "SM clock", "GHz", lambda hz: f"{hz / 1e9:.2f} GHz", taken=detail("clock_hz")
    ),
    Reading("power_w", "Power", "W", lambda watts: f"{watts:.0f} W", taken=detail("power_w")),
    Reading(
        "energy_j", "Energy", "J", lambda j: f"{units.number(j)} J a call", taken=detail("energy_j")
    ),
)


def _cost(case: Case) -> Cost:
    size = case.params["size"]
    return matmul_cost(size, size, size, case.params["dtype"])


def _unsupported(case: Case) -> str | None:
    dtype = case.params["dtype"]
    if case.params["size"] % (multiple := DTYPES[dtype].row_multiple):
        return f"cuBLAS multiplies {dtype} only when the size is a multiple of {multiple}"
    return None


def _other_load(selected: Point) -> list[Point]:
    return [replace(selected, load=load) for load in LOADS if load != selected.load]


def _stayed_under_limit(row: Result) -> bool:
    """By NVML's own flags or readings. Without either, that is not known."""
    if not (measured := row.measurement) or "power cap" in (measured.throttle or ()):
        return False
    power_w, limit_w = (measured.details.get(name) for name in ("power_w", "power_limit_w"))
    return power_w < _NEAR_LIMIT * limit_w if power_w and limit_w else measured.throttle is not None


def _takeaway(results: Results) -> Takeaway:
    rows = {(row.load, row.variant): row for row in (*results.focus.values(), *results.also)}
    wanted = [("burst", "random"), ("sustained", "random"), ("sustained", "zeros")]
    if not all(key in rows for key in wanted):
        return []
    three = [rows[key] for key in wanted]
    origin, (burst_s, random_s, zeros_s) = results.figures(three)
    said = (
        "Under sustained load, random data takes {burst_ratio} as long as in bursts, and "
        "{zeros_ratio} as long as zeros. "
    )
    capped = random_s > _DIFFERENT * min(burst_s, zeros_s) and not _stayed_under_limit(three[1])
    if capped:
        said += "Bits that flip draw power, and at its power limit the card lowers its clock."
    else:
        said += (
            "The power limit does not hold this matmul back. The load and the values matter once "
            "it does, as on a large tensor-core product."
        )
    figures = {"burst_ratio": random_s / burst_s, "zeros_ratio": random_s / zeros_s}
    return [effect(three[1], "capped" if capped else "not capped", origin, said, **figures)]


POWER = Experiment(
    name="power",
    summary="A matmul on zeros and on random data, with clock, power and energy from NVML",
    params=(
        Param("size", "Size", 8192, "Edge of the square matrices", 2**15, cpu_default=512),
        DTYPE,
    ),
    variants=(
        Variant("random", "Normal values"),
        Variant("zeros", "The same kernel on zeros", reaches_cap=False),
    ),
    cost=_cost,
    formula=lambda case: [
        f"FLOPs = 2 · {case.params['size']}³",
        "zeros are taken never to reach the power limit; energy = power · time",
    ],
    workload="numbers:Power",
    unsupported=_unsupported,
    readings=METERED,
    metered=True,
    advises=False,
    page="Precision",
    label="Power",
    question="Why do zeros multiply faster, and bursts too?",
    axes={"size": ((1024, 2048, 4096, 6144, 8192), ())},
    takeaway=_takeaway,
    also=_other_load,
    needs_gpu=True,
)
