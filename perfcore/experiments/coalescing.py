"""The same number of elements, read side by side or with a stride."""

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import FETCH_BYTES, SECTOR_BYTES, blocks_touched
from perfcore.costmodel.counts.matmul import round_up
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term, launch_term
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import bandwidth_reading
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.kernels._thread_shapes import LOADS_IN_FLIGHT, THREADS, WARP

ELEMENT_BYTES = 4
_STRIDES = (1, 2, 4, 6, 8, 12, 16, 32, 64)
_PROBE_ELEMENTS = 3 * 2**22


def stride(case: Case) -> int:
    return 1 if case.variant == "coalesced" else int(case.params["stride"])


def warp_sectors(case: Case) -> int:
    return blocks_touched(WARP, stride(case) * ELEMENT_BYTES, SECTOR_BYTES)


def _touched_bytes(case: Case, block_bytes: int) -> int:
    stride_bytes = stride(case) * ELEMENT_BYTES
    return block_bytes * blocks_touched(case.params["elements"], stride_bytes, block_bytes)


def _cost(case: Case) -> Cost:
    count = case.params["elements"]
    sums_bytes = ELEMENT_BYTES * round_up(count, THREADS * LOADS_IN_FLIGHT) // LOADS_IN_FLIGHT
    step = KernelCall("read", count, _touched_bytes(case, SECTOR_BYTES) + sums_bytes)
    return Cost(count, "fp32", (step,), count * stride(case) * ELEMENT_BYTES, sums_bytes)


def _terms(case: Case, card: Card) -> list[Term]:
    byte_s, probe = 1 / card.read_bytes_per_s, {"elements": _PROBE_ELEMENTS, "stride": 3}
    sectors = Term(
        "the sectors touched", "memory", _cost(case).traffic_bytes, "byte", byte_s, probe
    )
    if case.variant == "coalesced":
        return [launch_term(card), sectors]
    extra_bytes = _touched_bytes(case, FETCH_BYTES) - _touched_bytes(case, SECTOR_BYTES)
    wide = probe | {"stride": 24}
    beside = Term("sectors fetched beside them", "memory", extra_bytes, "byte", byte_s, wide)
    return [launch_term(card), sectors, beside]


def _formula(case: Case) -> list[str]:
    return [
        f"sectors for a warp = min({WARP}, ⌊{WARP - 1} · {stride(case)} · {ELEMENT_BYTES} B / "
        f"{SECTOR_BYTES} B⌋ + 1) = {warp_sectors(case)}",
        f"bytes = all sectors touched · {SECTOR_BYTES} B, plus the sums written",
        f"DRAM hands over {FETCH_BYTES} B at a time, so a lone sector brings its neighbour",
    ]


def _note(row: Result) -> str:
    used = WARP * ELEMENT_BYTES / (warp_sectors(row.case) * SECTOR_BYTES)
    return f"{warp_sectors(row.case)} sectors for a warp, {units.percent(used)} used"


def _takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("coalesced", "strided")) or stride(pair[1].case) == 1:
        return []
    origin, (near_s, apart_s) = results.figures(pair)
    near, apart = (warp_sectors(row.case) for row in pair)
    said = (
        "A stride of {stride} takes {ratio} as long for the same elements. Each warp's read "
        "touches {apart} sectors in place of {near}, and memory moves whole sectors."
    )
    figures = {"stride": stride(pair[1].case), "near": near, "apart": apart}
    return [effect(pair[1], "sectors", origin, said, ratio=apart_s / near_s, **figures)]


COALESCING = Experiment(
    name="coalescing",
    summary="Threads of a warp reading neighbours, against reading with a stride",
    params=(
        Param("stride", "Stride", 8, "Elements from one thread's read to the next's", 1024),
        # Fewer, far apart, would stay in L2 however large their array is.
        Param("elements", "Elements", 2**24, "fp32 elements that are read", 2**30, low=2**20),
    ),
    variants=(
        Variant("coalesced", "Neighbouring threads read neighbouring elements"),
        Variant("strided", "The same kernel, with the stride"),
    ),
    cost=_cost,
    sectors_per_request=warp_sectors,
    formula=_formula,
    workload="memory:Coalescing",
    unsupported=needs_gpu,
    terms=_terms,
    readings=(
        bandwidth_reading("useful", "Useful bandwidth", lambda row: ELEMENT_BYTES * row.cost.flops),
    ),
    page="Memory",
    label="Coalescing",
    question="What does it cost when a warp's threads do not read neighbours?",
    axes={"stride": (_STRIDES, ()), "elements": ((), ())},
    takeaway=_takeaway,
    note=_note,
    needs_gpu=True,
    stops={"stride": _STRIDES},
)
