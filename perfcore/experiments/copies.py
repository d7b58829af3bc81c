"""Copies between the host and the GPU, from pageable and from pinned memory."""

from perfcore import units
from perfcore.costmodel.roofline import Cost, Step
from perfcore.costmodel.terms import Rates, Term
from perfcore.experiments.readings import bandwidth_reading
from perfcore.experiments.spec import Case, Experiment, Param, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import VISIBLE, Seen, Topic

# Assumed until they are probed: one thread's memcpy, and four fifths of PCIe 4.0 x16.
ASSUMED_BYTES_PER_S = {"pageable": 10e9, "pinned": 25e9}
_CACHED_BYTES = 2**22  # up to about here, the host's caches hold a pageable copy's source


def _terms(case: Case, rates: Rates) -> list[Term]:
    size_bytes, byte_s = case.params["size_bytes"], 1 / ASSUMED_BYTES_PER_S[case.variant]
    small, middle, large = ({"size_bytes": 3 * 2**power} for power in (8, 20, 25))
    call = Term("the call's latency", "launch", 1, "call", 2 * rates.eager_launch_s, small)
    if case.variant == "pinned":
        return [call, Term("the link to the host", "memory", size_bytes, "byte", byte_s, large)]
    first_bytes = min(size_bytes, _CACHED_BYTES)
    return [
        call,
        Term("staging from the host's cache", "memory", first_bytes, "byte", byte_s, middle),
        Term(
            "staging from the host's DRAM",
            "memory",
            size_bytes - first_bytes,
            "byte",
            byte_s,
            large,
        ),
    ]


def _cost(case: Case) -> Cost:
    size_bytes = case.params["size_bytes"]
    return Cost(0, "fp32", (Step("copy", 0, size_bytes),), size_bytes, 0)


def _takeaway(seen: Seen) -> str:
    if not (pair := seen.pair("pageable", "pinned")):
        return ""
    lead, (pageable, pinned) = seen.figures(pair, _BANDWIDTH)
    cause = "The driver first copies pageable memory into a pinned buffer of its own."
    if pinned < VISIBLE * pageable:
        cause = (
            "Pinning gains little here: the copy is short, or the host stages as fast as the link."
        )
    return (
        f"{lead}: {units.bandwidth(pinned)} pinned, against {units.bandwidth(pageable)} pageable. "
        f"{cause}"
    )


_BANDWIDTH = bandwidth_reading("copy", "Copy bandwidth", lambda row: row.cost.traffic_bytes)

COPIES = Topic(
    Experiment(
        name="copies",
        summary="Copies between the host and the GPU, pageable against pinned",
        params=(
            Param("size_bytes", "Bytes", 2**26, "The size of one copy", 2**31),
            Param("direction", "Direction", "to_gpu", "Which way", choices=("to_gpu", "to_host")),
        ),
        variants=(
            Variant("pageable", "Ordinary host memory", timing="host"),
            Variant("pinned", "Page-locked memory, which the GPU reaches directly", timing="host"),
        ),
        cost=_cost,
        formula=lambda case: [f"one blocking copy of {case.params['size_bytes']:,} B"],
        code=("workloads/transfers.py",),
        unsupported=needs_gpu,
        terms=_terms,
        readings=(_BANDWIDTH,),
        on_roofline=False,
    ),
    "Pinned memory",
    "How fast does data reach the GPU?",
    {"size_bytes": (doublings(2**10, 2**28, 4), ())},
    _takeaway,
    needs_gpu=True,
)
