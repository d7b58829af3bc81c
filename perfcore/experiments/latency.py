"""The wait for one load, from shared memory, L1, L2 and DRAM."""

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import l1_hit_share, l2_hit_share
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term, launch_term
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import Reading, detail
from perfcore.experiments.results import ASSUMED, Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings
from perfcore.findings import listed
from perfcore.kernels._thread_shapes import NODE_BYTES, SHARED_BYTES, THREADS

HOPS = 2**15
# Cycles as reported for the A100, and the size at which each level is probed.
_LEVELS = {
    "shared memory": (23, 12 * 2**10),
    "L1": (33, 12 * 2**10),
    "L2": (200, 3 * 2**19),
    "DRAM": (290, 384 * 2**20),
}
_SIZES = [2**12, 2**14, *doublings(2**15, 2**29)]


def nodes(case: Case) -> int:
    return int(case.params["size_bytes"] // NODE_BYTES)


def _shares(case: Case, card: Card) -> dict[str, float]:
    if case.variant == "shared":
        return {"shared memory": 1.0}
    size_bytes = case.params["size_bytes"]
    in_l2 = l2_hit_share(size_bytes, card.l2_bytes)
    if case.variant == "skip_l1":
        return {"L2": in_l2, "DRAM": 1 - in_l2}
    in_l1 = l1_hit_share(size_bytes, case.device.capability)
    return {"L1": in_l1, "L2": (1 - in_l1) * in_l2, "DRAM": (1 - in_l1) * (1 - in_l2)}


def _waits(case: Case, card: Card) -> float:
    """The hops, after those of a whole block that fills the caches."""
    return HOPS + (nodes(case) / THREADS if case.params["size_bytes"] <= card.l2_bytes else 0)


def _terms(case: Case, card: Card) -> list[Term]:
    terms = [launch_term(card)]
    for level, share in _shares(case, card).items():
        cycles, size_bytes = _LEVELS[level]
        hops, probe = share * _waits(case, card), {"size_bytes": size_bytes}
        terms.append(Term(f"{level} latency", "memory", hops, "hop", cycles / card.clock_hz, probe))
    return terms


def _cycles(row: Result, time_s: float) -> float:
    return (time_s - row.card.launch_s) * row.card.clock_hz / _waits(row.case, row.card)


def _unsupported(case: Case) -> str | None:
    if case.variant == "shared" and case.params["size_bytes"] > SHARED_BYTES:
        return f"its chain in shared memory holds {SHARED_BYTES:,} bytes at most"
    return needs_gpu(case)


def _takeaway(results: Results) -> Takeaway:
    """Each level is read at the selected size if it alone serves that. Otherwise it is read at
    the smallest such size, and DRAM at the largest."""
    found: dict[str, Result] = {}
    for rows, wins in ((results.swept, ("DRAM",)), (results.focus.values(), _LEVELS)):
        for row in rows:
            for level, share in _shares(row.case, row.card).items():
                if share == 1 and (level in wins or level not in found):
                    found[level] = row
    if not (levels := [level for level in _LEVELS if level in found]):
        return []
    origin, cycles = results.figures([found[level] for level in levels], _CYCLES)
    origin = "assumed until it is measured, as for the A100" if origin == ASSUMED else origin
    names = [f"{level.replace(' ', '_')}_cycles" for level in levels]
    each = listed([f"{{{name}}} from {level}" for name, level in zip(names, levels, strict=True)])
    said = (
        f"The cycles that one load takes are {each}. A kernel hides such waits by having many "
        "loads in flight, from many warps."
    )
    figures = dict(zip(names, cycles, strict=True))
    return [effect(found[levels[-1]], "latency", origin, said, **figures)]


_CYCLES = Reading(
    "latency_cycles",
    "Latency of one load",
    "Cycles",
    lambda cycles: f"{units.number(cycles)} cycles",
    _cycles,
    taken=detail("latency_cycles"),
)

LATENCY = Experiment(
    name="latency",
    summary="Pointer-chase latency of shared memory, L1, L2 and DRAM",
    params=(Param("size_bytes", "Chain size", 2**14, "What its links span", 2**32, low=2**10),),
    variants=(
        Variant("shared", "The chain copied into shared memory"),
        Variant("cached", "Ordinary loads: L1, then L2, then DRAM"),
        Variant("skip_l1", "Loads that go straight to L2"),
    ),
    cost=lambda case: Cost(
        0, "fp32", (KernelCall("chase", 0, 8 * HOPS),), case.params["size_bytes"], 24
    ),
    formula=lambda case: [
        f"one thread follows {HOPS:,} links of a random ring of {nodes(case):,}, "
        f"one in every {NODE_BYTES} B",
        "cycles = the SM's own counter, read before and after, / links",
    ],
    workload="memory:Latency",
    unsupported=_unsupported,
    terms=_terms,
    readings=(_CYCLES,),
    on_roofline=False,
    page="Memory",
    label="Latency",
    question="How long does one load wait at each level?",
    axes={"size_bytes": (_SIZES, ())},
    takeaway=_takeaway,
    needs_gpu=True,
    stops={"size_bytes": _SIZES},
)
