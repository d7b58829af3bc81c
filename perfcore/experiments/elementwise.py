"""AXPY and ReLU: the foot of the roofline."""

from dataclasses import replace
from fractions import Fraction

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.kernels import Elementwise
from perfcore.costmodel.roofline import DTYPE_BYTES, Cost, Step, ridge_flops_per_byte
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import Seen, Topic

_BYTES = {"fp64": 8} | {name: DTYPE_BYTES[name] for name in ("fp32", "fp16", "bf16")}
_WORK = {"axpy": (2, 3), "relu": (1, 2)}  # FLOPs for each element, and tensors read or written


def _cost(case: Case) -> Cost:
    (flops, passes), count = _WORK[case.variant], case.params["elements"]
    tensor_bytes = count * _BYTES[case.params["dtype"]]
    step = Step(
        case.variant, flops * count, passes * tensor_bytes, kernel=Elementwise("copy", count)
    )
    return Cost(step.flops, "fp32", (step,), passes * tensor_bytes, 0)


def _intensity(row: Row) -> Fraction:
    return Fraction(round(row.cost.flops), row.cost.traffic_bytes)


def _formula(case: Case) -> list[str]:
    (flops, passes), count = _WORK[case.variant], case.params["elements"]
    return [
        f"FLOPs = {flops} · {count:,}",
        f"bytes = {passes} tensors · {count:,} · {_BYTES[case.params['dtype']]} B",
    ]


def _takeaway(seen: Seen) -> str:
    rows = list(seen.focus.values())
    if not (rows and (ceilings := rows[0].ceilings)):
        return ""
    lead, (time_s,) = seen.figures(rows[:1])
    peak, bandwidth = ceilings.peak_flops_per_s["fp32"], ceilings.bandwidth_bytes_per_s
    moving = units.bandwidth(rows[0].cost.traffic_bytes / time_s)
    computing = units.percent(rows[0].cost.flops / time_s / peak)
    return (
        f"{lead}: {rows[0].variant} moves {moving}, and reaches only {computing} of "
        f"the fp32 peak. It does {_intensity(rows[0])} FLOP for each byte, and fp32 arithmetic "
        f"becomes the limit only at {units.number(ridge_flops_per_byte(peak, bandwidth))}."
    )


ELEMENTWISE = Topic(
    Experiment(
        name="elementwise",
        summary="AXPY and ReLU on the roofline",
        params=(
            Param("elements", "Elements", 2**26, "Length of each tensor", 2**33, cpu_default=2**24),
            replace(DTYPE, default="fp32", choices=(*_BYTES,)),
        ),
        variants=(Variant("axpy", "a·x + y"), Variant("relu", "max(x, 0)")),
        cost=_cost,
        formula=_formula,
        code=("workloads/memory.py",),
        advises=False,
    ),
    "AXPY and ReLU",
    "How fast can one or two FLOPs for each element go?",
    {"elements": (doublings(2**12, 2**28, 4), doublings(2**12, 2**24, 4))},
    _takeaway,
    lambda row: f"{_intensity(row)} FLOP/byte",
)
