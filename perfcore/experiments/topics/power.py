"""A matmul on zeros and on random data, in bursts and under sustained load."""

from dataclasses import replace

from perfcore import units
from perfcore.analytic.matmul import matmul_cost
from perfcore.analytic.roofline import Cost
from perfcore.experiments.readings import Reading, detail
from perfcore.experiments.rows import Row
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Variant
from perfcore.experiments.topics.topic import Seen, Topic
from perfcore.results.types import LOADS, Point

_DIFFERENT = 1.02  # two timings closer than this are called the same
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
    if case.params["dtype"] == "fp8" and case.params["size"] % 16:
        return "cuBLAS multiplies fp8 only when the size is a multiple of 16"
    return None


def _other_load(selected: Point) -> list[Point]:
    return [replace(selected, load=load) for load in LOADS if load != selected.load]


def by_load(seen: Seen) -> dict[tuple[str, str], Row]:
    return {(row.load, row.variant): row for row in (*seen.focus.values(), *seen.others)}


def _takeaway(seen: Seen) -> str:
    rows = by_load(seen)
    wanted = [("burst", "random"), ("sustained", "random"), ("sustained", "zeros")]
    if not all(key in rows for key in wanted):
        return ""
    three = [rows[key] for key in wanted]
    lead, (burst_s, random_s, zeros_s) = seen.figures(three)
    if random_s < _DIFFERENT * min(burst_s, zeros_s):
        measured = three[1].measurement
        power_w, limit_w = (
            measured and measured.details.get(n) for n in ("power_w", "power_limit_w")
        )
        draw = f", drawing {power_w:.0f} W of {limit_w:.0f}" if power_w and limit_w else ""
        return (
            f"{lead}: neither the load nor the values slow this matmul{draw}. They matter only "
            "once the card reaches its power limit, as on a large tensor-core product."
        )
    return (
        f"{lead}: under sustained load, random data takes {units.times(random_s / burst_s)} as "
        f"long as in bursts, and {units.times(random_s / zeros_s)} as long as zeros. Bits that "
        "flip draw power, and at its power limit the card lowers its clock."
    )


POWER = Topic(
    Experiment(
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
        code=("workloads/topics/numbers.py", "workloads/matmul.py"),
        unsupported=_unsupported,
        readings=METERED,
        metered=True,
        advises=False,
    ),
    "Power",
    "Why do zeros multiply faster, and bursts too?",
    {"size": ((1024, 2048, 4096, 6144, 8192), ())},
    _takeaway,
    also=_other_load,
    needs_gpu=True,
)
