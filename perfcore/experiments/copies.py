"""Copies between the host and the GPU, from pageable and from pinned memory."""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term
from perfcore.experiments.readings import bandwidth_reading
from perfcore.experiments.results import NOTABLE_RATIO, Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings

# Assumed until they are probed: one thread's memcpy, and four fifths of PCIe 4.0 x16.
ASSUMED_BYTES_PER_S = {"pageable": 10e9, "pinned": 25e9}
_WAYS = {"to_gpu": "To the GPU", "to_host": "To the host"}
_CACHED_BYTES = 2**22  # up to about here, the host's caches hold a pageable copy's source


def _terms(case: Case, card: Card) -> list[Term]:
    size_bytes, byte_s = case.params["size_bytes"], 1 / ASSUMED_BYTES_PER_S[case.variant]
    small, middle, large = ({"size_bytes": 3 * 2**power} for power in (8, 20, 25))
    call = Term("the call's latency", "launch", 1, "call", 2 * card.eager_launch_s, small)
    if case.variant == "pinned":
        return [call, Term("the link to the host", "memory", size_bytes, "byte", byte_s, large)]
    first_bytes = min(size_bytes, _CACHED_BYTES)
    rest_bytes = size_bytes - first_bytes
    return [
        call,
        Term("staging from the host's cache", "memory", first_bytes, "byte", byte_s, middle),
        Term("staging from the host's DRAM", "memory", rest_bytes, "byte", byte_s, large),
    ]


def _cost(case: Case) -> Cost:
    size_bytes = case.params["size_bytes"]
    return Cost(0, "fp32", (KernelCall("copy", 0, size_bytes),), size_bytes, 0)


def _takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("pageable", "pinned")):
        return []
    origin, (pageable, pinned) = results.figures(pair, _BANDWIDTH)
    said = "Pinned memory copies at {pinned_bytes_per_s}, and pageable at {pageable_bytes_per_s}."
    cause = "The driver first copies pageable memory into a pinned buffer of its own."
    if pinned < NOTABLE_RATIO * pageable:
        cause = "Pinning gains little: the copy is short, or the host stages as fast as the link."
    figures = {"pinned_bytes_per_s": pinned, "pageable_bytes_per_s": pageable}
    return [effect(pair[0], "staging", origin, said, **figures).with_detail(cause)]


_BANDWIDTH = bandwidth_reading("copy", "Copy bandwidth", lambda row: row.cost.traffic_bytes)

COPIES = Experiment(
    name="copies",
    summary="Copies between the host and the GPU, pageable against pinned",
    params=(
        Param("size_bytes", "Copy size", 2**26, "The size of one copy", 2**31),
        Param(
            "direction", "Direction", "to_gpu", "Which way", choices=(*_WAYS,), choice_labels=_WAYS
        ),
    ),
    variants=(
        Variant("pageable", "Ordinary host memory", timing="host"),
        Variant("pinned", "Page-locked memory, which the GPU reaches directly", timing="host"),
    ),
    cost=_cost,
    formula=lambda case: [f"one blocking copy of {case.params['size_bytes']:,} B"],
    workload="transfers:Copies",
    unsupported=needs_gpu,
    terms=_terms,
    readings=(_BANDWIDTH,),
    on_roofline=False,
    page="Transfers",
    label="Pinned memory",
    question="How fast does data reach the GPU?",
    axes={"size_bytes": (doublings(2**10, 2**28, 4), ())},
    takeaway=_takeaway,
    needs_gpu=True,
)
