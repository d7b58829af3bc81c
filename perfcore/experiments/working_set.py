"""Bandwidth against the size of the data that is read again and again: the edge of L2."""

import statistics

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import l2_hit_share
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term, launch_term
from perfcore.experiments.readings import bandwidth_reading
from perfcore.experiments.results import NOTABLE_RATIO, Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.hardware.device import Device
from perfcore.kernels._thread_shapes import KEPT_EVERY, LOADS_IN_FLIGHT, THREADS, VECTOR_BYTES
from perfcore.results.types import Point

L2_TERM = "L2 bandwidth"
_MIB = 2**20
_BLOCK_BYTES = THREADS * LOADS_IN_FLIGHT * VECTOR_BYTES
_LEAST_READ_BYTES, _LEAST_PASSES = 2**31, 4
_SIZES = [size * _MIB for size in (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 96, 128, 256, 512, 1024)]


def blocks(case: Case) -> int:
    wanted_bytes = max(_LEAST_READ_BYTES, _LEAST_PASSES * case.params["size_bytes"])
    return ceil_div(wanted_bytes, _BLOCK_BYTES)


def _cost(case: Case) -> Cost:
    read_bytes = blocks(case) * _BLOCK_BYTES
    sums_bytes = 4 * THREADS * ceil_div(blocks(case), KEPT_EVERY)
    step = KernelCall("read", read_bytes / 4, read_bytes)
    return Cost(step.flops, "fp32", (step,), case.params["size_bytes"], sums_bytes)


def _terms(case: Case, card: Card) -> list[Term]:
    read_bytes = _cost(case).traffic_bytes
    hit_bytes = read_bytes * l2_hit_share(case.params["size_bytes"], card.l2_bytes)
    # On Hopper, sets of a few MiB read up to half again as fast as the rest of L2.
    within_bytes = 12 * _MIB if case.device.capability[0] in (9, 10) else 3 * _MIB // 2
    levels = (
        (L2_TERM, hit_bytes, card.l2_bytes_per_s, within_bytes),
        ("DRAM bandwidth", read_bytes - hit_bytes, card.read_bytes_per_s, 768 * _MIB),
    )
    return [launch_term(card)] + [
        Term(name, "memory", amount, "byte", 1 / rate, {"size_bytes": probe_bytes})
        for name, amount, rate, probe_bytes in levels
    ]


def in_l2(device: Device) -> Point:
    """A point whose row has the price of a byte from L2."""
    return WORKING_SET.point(device)


def _formula(case: Case) -> list[str]:
    size_bytes, read_bytes = case.params["size_bytes"], _cost(case).traffic_bytes
    return [
        f"bytes = {units.number(read_bytes / size_bytes)} passes over {units.size(size_bytes)}, "
        "past L1. The roofline takes them all from DRAM",
        "L2 serves all of them up to 0.5 of its size, and none from 1.2 of it",
    ]


def _takeaway(results: Results) -> Takeaway:
    if not (rows := results.along("read")):
        return []
    card = rows[0].card
    origin, speeds = results.figures(rows, _BANDWIDTH)
    sizes = [row.case.params["size_bytes"] for row in rows]
    cached = speeds[: sum(l2_hit_share(size, card.l2_bytes) == 1 for size in sizes)]
    if not cached or l2_hit_share(sizes[-1], card.l2_bytes):
        return []
    best, last = statistics.median_low(cached), speeds[-1]
    if best < NOTABLE_RATIO * last:
        said = "L2 is no faster than DRAM here, so its edge does not show."
        return [effect(rows[0], "no edge", origin, said)]
    held = [size for size, speed in zip(sizes, speeds, strict=True) if speed > (best + last) / 2]
    said = (
        "L2 reads at {l2_bytes_per_s}, and DRAM at {dram_bytes_per_s}. Half of that gain is gone "
        "past {edge_bytes}, in an L2 of {l2_bytes}."
    )
    figures = {"l2_bytes_per_s": best, "dram_bytes_per_s": last, "edge_bytes": held[-1]}
    return [effect(rows[0], "edge", origin, said, l2_bytes=card.l2_bytes, **figures)]


_BANDWIDTH = bandwidth_reading("read", "Read bandwidth", lambda row: row.cost.traffic_bytes)

WORKING_SET = Experiment(
    name="working_set",
    summary="Read bandwidth against the size of the data, across the edge of L2",
    params=(
        Param(
            "size_bytes",
            "Set size",
            8 * _MIB,
            "What it reads again and again",
            2**34,
            low=2**12,
        ),
    ),
    variants=(Variant("read", "A CUDA C++ kernel that sums the array over and over"),),
    cost=_cost,
    formula=_formula,
    workload="memory:WorkingSet",
    unsupported=needs_gpu,
    diagnose=lambda case, limit, gap: (
        case.finding(limit, "The roofline is DRAM's, so L2 can beat it.")
        if limit == L2_TERM
        else None
    ),
    terms=_terms,
    readings=(_BANDWIDTH,),
    page="Memory",
    label="Working set",
    question="How much faster is data that fits in L2?",
    axes={"size_bytes": (_SIZES, ())},
    takeaway=_takeaway,
    needs_gpu=True,
    stops={"size_bytes": _SIZES},
)
