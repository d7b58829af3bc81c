"""Filter, sort and group-by sum: on the host, on the GPU, and on the GPU with the transfers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term
from perfcore.experiments.copies import ASSUMED_BYTES_PER_S
from perfcore.experiments.results import Results
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding

GROUPS = 1024
# torch gives up to so many rows to one of a host's threads, and so many do not fill a GPU.
_FEW_ROWS = {"host": 2**15, "gpu": 2**17}
_PROBED_ROWS = {"host": (384, 3 * 2**13, 3 * 2**20), "gpu": (384, 3 * 2**15, 3 * 2**22)}


class _Work(NamedTuple):
    """For each row. The last two are assumed until they are probed."""

    input_bytes: int
    output_bytes: int
    scratch_bytes: int
    host_s: float  # for each comparison, in a sort
    gpu_bytes: int  # moved through the GPU's memory


_OPS = {
    "filter": _Work(4, 2, 5, 4e-9, 30),
    "sort": _Work(4, 4, 32, 3e-10, 200),
    "group_sum": _Work(12, 0, 0, 2e-9, 150),
}


def _place(case: Case) -> str:
    return "host" if case.variant == "host" else "gpu"


def _crossing_bytes(case: Case) -> int:
    work = _OPS[case.params["op"]]
    result_bytes = case.params["rows"] * work.output_bytes or 4 * GROUPS
    return int(case.params["rows"] * work.input_bytes + result_bytes)


def _cost(case: Case) -> Cost:
    work, rows = _OPS[case.params["op"]], case.params["rows"]
    input_bytes, step = rows * work.input_bytes, KernelCall("scan", 0, _crossing_bytes(case))
    memory_bytes = _crossing_bytes(case) - input_bytes + rows * work.scratch_bytes
    if case.variant == "host" and case.device.is_gpu:
        input_bytes = memory_bytes = 0
    elif case.variant == "gpu_transfer":
        input_bytes, memory_bytes = 0, input_bytes + memory_bytes
    return Cost(0, "fp32", (step,), input_bytes, memory_bytes)


def _terms(case: Case, card: Card) -> list[Term]:
    work, rows, on_host = _OPS[case.params["op"]], case.params["rows"], case.variant == "host"
    row_s = work.host_s if on_host else work.gpu_bytes / card.read_bytes_per_s
    calls, what = (2, "the host's work") if on_host else (5, "the GPU's work")
    if case.variant == "gpu_transfer":
        row_s += (work.input_bytes + work.output_bytes) / ASSUMED_BYTES_PER_S["pinned"]
        calls, what = 9, "transfers and work"
    tiny, few, many = ({"rows": n} for n in _PROBED_ROWS[_place(case)])
    first, unit = min(rows, _FEW_ROWS[_place(case)]), "row"
    rest = rows - first
    if on_host and case.params["op"] == "sort":  # a GPU's radix sort is linear
        depth = (rows - 1).bit_length()
        first, rest, unit = first * depth, rest * depth, "comparison"
    return [
        Term("the calls' latency", "launch", 1, "call", calls * card.eager_launch_s, tiny),
        Term(f"{what} on the first rows", "compute", first, unit, row_s, few),
        Term(what, "compute", rest, unit, row_s, many),
    ]


def break_even(rows: Sequence[int], ratios: Sequence[float]) -> float | None:
    """From where the ratios stay above 1, between two sizes on logarithmic axes."""
    if not ratios or ratios[-1] <= 1:
        return None
    for (before, low), (after, high) in reversed(list(pairwise(zip(rows, ratios, strict=True)))):
        if low <= 1:
            return float(before * (after / before) ** (math.log(low) / math.log(low / high)))
    return rows[0]


def _against_host(results: Results, variant: str, how: str) -> Finding | None:
    hosts = {row.case.params["rows"]: row for row in results.along("host")}
    pairs = {
        size: results.figures([hosts[size], row])
        for row in results.along(variant)
        if (size := row.case.params["rows"]) in hosts
    }
    if not pairs:
        return None
    # The measured sizes alone, once they are the majority. Until then, the model's.
    taken = {size: pair for size, pair in pairs.items() if not pair.predicted}
    pairs = (
        taken if 2 * len(taken) > len(pairs) else {n: p for n, p in pairs.items() if p.predicted}
    )
    sizes, ratios = list(pairs), [pair.values[0] / pair.values[1] for pair in pairs.values()]
    found = Finding(variant, "break-even", origin=pairs[sizes[0]].origin).with_detail(
        how, most_rows=sizes[-1], ratio=ratios[-1]
    )
    if (even := break_even(sizes, ratios)) is None:
        return found.with_detail("the GPU is still behind the host at {most_rows} rows.")
    said = "the GPU wins from about {even_rows} rows, and is {ratio} as fast at {most_rows}."
    return found.with_detail(said, even_rows=round(float(f"{even:.2g}")))


def _takeaway(results: Results) -> Takeaway:
    ways = {"gpu_transfer": "With both transfers,", "gpu": "With the data already there,"}
    return [_against_host(results, *way) for way in ways.items()]


COLUMNAR = Experiment(
    name="columnar",
    summary="Filter, sort and group-by sum on the host against the GPU",
    params=(
        Param(
            "op",
            "Operation",
            "filter",
            f"Keep the positive half of an fp32 column, sort it, or sum it in {GROUPS} groups",
            choices=(*_OPS,),
        ),
        Param("rows", "Rows", 2**20, "Length of the column", 2**28, low=256),
    ),
    variants=(
        Variant("host", "torch on half of the cores; NumPy for the sort", timing="host"),
        Variant("gpu", "torch on the GPU, with the data already there", timing="host"),
        Variant("gpu_transfer", "The same, from pinned host memory and back", timing="host"),
    ),
    cost=_cost,
    formula=lambda case: [
        f"the columns and the result = {units.size(_crossing_bytes(case))}",
        f"the first {_FEW_ROWS[_place(case)]:,} rows have a cost of their own: they do not "
        "keep every core busy",
    ],
    workload="transfers:Columnar",
    unsupported=lambda case: None if case.variant == "host" else needs_gpu(case),
    terms=_terms,
    on_roofline=False,
    page="Transfers",
    label="Host or GPU",
    question="From what size does the GPU repay the transfer?",
    axes={"rows": (doublings(2**10, 2**24, 4), doublings(2**10, 2**22, 4))},
    takeaway=_takeaway,
)
