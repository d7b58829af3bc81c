"""AXPY and ReLU: the foot of the roofline."""

from dataclasses import replace
from fractions import Fraction

from perfcore.costmodel.kernels import Cost, Elementwise, KernelCall
from perfcore.costmodel.roofline import ridge_flops_per_byte
from perfcore.dtypes import DTYPE_BYTES, STORAGE_DTYPES
from perfcore.experiments.cases import Result
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Takeaway, Variant
from perfcore.experiments.sweeps import doublings

_BYTES = {"fp64": 8} | {name: DTYPE_BYTES[name] for name in STORAGE_DTYPES}
_WORK = {"axpy": (2, 3), "relu": (1, 2)}  # FLOPs for each element, and tensors read or written


def _cost(case: Case) -> Cost:
    (flops, passes), count = _WORK[case.variant], case.params["elements"]
    tensor_bytes = count * _BYTES[case.params["dtype"]]
    step = KernelCall(
        case.variant, flops * count, passes * tensor_bytes, kernel=Elementwise("copy", count)
    )
    return Cost(step.flops, "fp32", (step,), passes * tensor_bytes, 0)


def _intensity(row: Result) -> Fraction:
    return Fraction(round(row.cost.flops), row.cost.traffic_bytes)


def _formula(case: Case) -> list[str]:
    (flops, passes), count = _WORK[case.variant], case.params["elements"]
    return [
        f"FLOPs = {flops} · {count:,}",
        f"bytes = {passes} tensors · {count:,} · {_BYTES[case.params['dtype']]} B",
        *["no fp64 peak is known, so fp32's stands in"] * (case.params["dtype"] == "fp64"),
    ]


def _takeaway(results: Results) -> Takeaway:
    if not (row := next(iter(results.focus.values()), None)):
        return []
    origin, (time_s,) = results.figures([row])
    found = effect(
        row,
        "intensity",
        origin,
        "{subject} moves {moved_bytes_per_s} and computes only {done_flops_per_s}, because it does "
        "{intensity} FLOP for each byte.",
        moved_bytes_per_s=row.cost.traffic_bytes / time_s,
        done_flops_per_s=row.cost.flops / time_s,
        intensity=str(_intensity(row)),
    )
    peak = row.card.flops_per_s.get("fp32")
    if row.case.params["dtype"] == "fp64" or not peak:  # no fp64 peak is known
        return [found]
    said = "Its arithmetic is in fp32, which becomes the limit only at {ridge} FLOP/byte."
    return [found.with_detail(said, ridge=ridge_flops_per_byte(peak, row.card.read_bytes_per_s))]


ELEMENTWISE = Experiment(
    name="elementwise",
    summary="AXPY and ReLU on the roofline",
    params=(
        Param("elements", "Elements", 2**26, "Length of each tensor", 2**33, cpu_default=2**24),
        replace(DTYPE, default="fp32", choices=(*_BYTES,)),
    ),
    variants=(Variant("axpy", "a·x + y"), Variant("relu", "max(x, 0)")),
    cost=_cost,
    formula=_formula,
    workload="memory:Elementwise",
    advises=False,
    page="Memory",
    label="AXPY and ReLU",
    question="How fast can one or two FLOPs for each element go?",
    axes={"elements": (doublings(2**12, 2**28, 4), doublings(2**12, 2**24, 4))},
    charts=("bandwidth", "time"),
    takeaway=_takeaway,
    note=lambda row: f"{_intensity(row)} FLOP/byte",
)
