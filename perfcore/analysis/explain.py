"""What limits a row and what casts doubt on it, as findings; and its formulas."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from perfcore import units
from perfcore.analysis.causes import (
    assumed_tile,
    cause_name,
    gemm_of,
    real_kernel,
    unit_cost,
    waterfall_s,
)
from perfcore.analysis.rows import Row
from perfcore.costmodel.card import BASES
from perfcore.costmodel.counts.matmul import Tiling
from perfcore.costmodel.kernels import KernelCall
from perfcore.costmodel.predict import Prediction, predict
from perfcore.costmodel.terms import unprobed
from perfcore.findings import LIMITS, Finding, merged_words

_AGREEMENT = 0.10  # a measurement this close to its prediction needs no further cause
_THROTTLED_SHARE = 0.05
_NOTABLE_SHARE = 0.12  # of the predicted time
_LAUNCH_SHARE = 0.45
_NOISY_SPREAD = 0.10  # quartile range over median


def range_text(prediction: Prediction) -> str:
    return f"{units.duration(prediction.low_s)} to {units.duration(prediction.high_s)}"


def _tile_finding(row: Row, shares: Mapping[str, float]) -> Finding | None:
    """The largest of a matmul's three tiling costs, if it is large."""
    gemm, plan = gemm_of(row), assumed_tile(row)
    if gemm is None or plan is None:
        return None
    cause = max(("misalignment", "partial wave", "tile padding"), key=shares.__getitem__)
    if (share := shares[cause]) < _NOTABLE_SHARE:
        return None
    cost = ", which costs {cost_share} of the predicted time."
    if cause == "misalignment":
        said = "Rows start inside a cache line"
        return row.case.finding("alignment", said + cost, cost_share=share)
    tiles = Tiling(gemm.m * gemm.batch, gemm.n, *plan[:2], row.card.sm_count)
    said = "Our kernel's " if gemm.tile else "The assumed "
    if cause == "tile padding":
        said += "tiles of {tile} reach past the matrices' edges"
    elif gemm.batch > 1 or plan.split > 1:
        said += "tiles of {tile} leave SMs idle"
    else:
        said += "{tiles:tile} of {tile} leave {idle_sms} of {sms} SMs idle in the last wave"
    figures = {"tile": f"{plan.tile_m}×{plan.tile_n}", "tiles": tiles.tiles, "sms": tiles.sm_count}
    idle_sms = tiles.sm_count - tiles.last_wave_tiles
    return row.case.finding(cause, said + cost, cost_share=share, idle_sms=idle_sms, **figures)


def _largest_term(row: Row) -> Finding:
    term = max(row.priced, key=lambda each: each.time_s)
    said = "The largest part of the predicted time of {subject} is {term}."
    found = row.case.finding(term.term.name, said, term=term.term.name)
    own = row.experiment.diagnose(row.case, term.term.name, None)
    return found.with_detail(own.detail, **own.figures) if own else found


def _limit(row: Row, causes_s: Mapping[str, float]) -> Finding:
    """An experiment judges its result against the plain ceilings. The waterfall adds the rest."""
    assert row.prediction is not None
    if row.by_terms:
        return _largest_term(row)
    plain = row.plain or row.prediction
    time_s = row.time_s or (row.predicted_s if row.modelled else None)
    python_bound = math.isclose(row.cost.launches * row.python_s, row.prediction.time_s)
    limit = "launch" if python_bound else plain.limit
    finding = row.experiment.diagnose(row.case, limit, time_s and time_s / plain.time_s)
    if not row.modelled or time_s is None:
        return finding or row.case.finding(plain.limit)

    # A cause is named only where the model gives it weight, and the measurement leaves room for it.
    shares = {cause: cause_s / row.prediction.time_s for cause, cause_s in causes_s.items()}
    if (
        time_s < row.prediction.time_s * (1 - shares["misalignment"] / 2)
        and time_s < row.prediction.low_s
    ):
        shares["misalignment"] = 0
    if python_bound or row.prediction.launch_s > _LAUNCH_SHARE * row.prediction.time_s:
        general = row.case.finding("launch", "Starting and ending kernels takes much of the time.")
        return finding if finding and finding.cause == "launch" else general
    if finding and finding.cause == "alignment" and shares["misalignment"] > _NOTABLE_SHARE:
        return finding
    others = ("kernel limits", "tile padding", "partial wave", "misalignment", "unexplained")
    if shares["throttling"] > max(_THROTTLED_SHARE, *(shares.get(cause, 0) for cause in others)):
        said = "A lowered clock costs up to {cost_share} of the time."
        return row.case.finding("power", said, cost_share=causes_s["throttling"] / time_s)
    if finding and finding.cause in ("alignment", "launch"):
        finding = None
    limit = "memory" if plain.memory_s > plain.compute_s else "compute"
    return _tile_finding(row, shares) or finding or row.case.finding(limit)


def explain(row: Row) -> Finding:
    """What limits this result and what to change."""
    if row.status == "out_of_memory":
        said = "With the inputs, the predicted need is {need_bytes}"
        said += ", so other processes or fragmentation took the rest." if row.fits else "."
        return row.case.finding("capacity", said, need_bytes=row.cost.footprint_bytes)
    if row.status != "ok":
        said = "There is no result for {subject}: {status}."
        return row.case.finding("none", said, status=row.status.replace("_", " "))
    if row.prediction is None:
        said = "There is no prediction for {subject} until the ceilings are measured."
        return row.case.finding("none", said)
    found = _limit(row, waterfall_s(row))
    # Where most of the time is unexplained, the model's limit is no more than an expectation.
    from_model = row.modelled or found.cause == row.prediction.limit
    expected = not row.time_s or (row.time_s > 2 * row.prediction.time_s and from_model)
    return replace(found, origin="predicted") if expected and found.cause in LIMITS else found


def _disagreement(row: Row, causes_s: Mapping[str, float]) -> Finding | None:
    """A measurement outside the calibrated range, or far from a plain prediction."""
    prediction, time_s = row.prediction, row.time_s
    assert prediction is not None
    if not (row.modelled or row.by_terms) and _limit(row, causes_s).cause != prediction.limit:
        said = "The prediction for {subject} leaves part of that cost out."
        return None if time_s else row.case.finding("left out", said)
    if time_s is None:
        return None
    time_s -= causes_s.get("throttling", 0) if row.load == "burst" else 0
    gap = time_s / prediction.time_s
    if abs(gap - 1) <= _AGREEMENT or (
        row.modelled and prediction.low_s <= time_s <= prediction.high_s
    ):
        return None
    if gap > 1:
        said = "{unexplained_share} of the time of {subject} is unexplained."
        share = causes_s["unexplained"] / sum(causes_s.values())
        return row.case.finding("unexplained", said, unexplained_share=share)
    said = "The time of {subject} is shorter than the model can explain."
    if not (row.modelled or row.by_terms):
        cached = prediction.limit == "memory"
        assumed = "no byte is served from cache" if cached else "launches and work never overlap"
        said = f"The prediction for {{subject}} is too long, as it assumes that {assumed}."
    return row.case.finding("quicker", said)


def caveats(row: Row) -> Iterator[Finding]:
    """What a reader should know before trusting the row's prediction or its measurement."""
    if row.status != "ok" or row.prediction is None:
        return
    measured, causes_s, about = row.measurement, waterfall_s(row), row.case.finding
    if disagreement := _disagreement(row, causes_s):
        yield disagreement
    if causes_s.get("served from L2", 0) < -_NOTABLE_SHARE * row.prediction.time_s:
        said = "The tensors of {subject} partly stay in L2, which the roofline leaves out."
        yield about("cached", said)
    if not (measured and row.time_s):
        return
    if row.is_probe:
        said = "This point is a probe of {subject}, so its prediction error says nothing."
        yield about("probe", said)
    elif assumed := unprobed(row.priced):
        said = "For {subject}, the cost of {terms} is assumed, for want of a probe."
        yield about("assumed", said, terms=assumed)
    elif disagreement and row.by_terms and measured.timing == "host":
        said = "The host's speed counts in {subject}, and may have changed since the probes ran."
        yield about("host drift", said)
    if measured.throttle and row.time_s > (1 + _THROTTLED_SHARE) * row.prediction.time_s:
        said = "NVML reported a lowered clock ({reasons}) while {subject} ran."
        yield about("throttled", said, reasons=measured.throttle)
    spread = ((measured.time_high_s or 0) - (measured.time_low_s or 0)) / row.time_s
    if spread > _NOISY_SPREAD:
        said = "The samples of {subject} spread by over {spread_share}; other work may be running."
        yield about("noisy", said, spread_share=_NOISY_SPREAD)


def explanation(
    rows: Iterable[Row], verdict: Callable[[Row], Finding] = explain, *, bold: bool = False
) -> list[str]:
    """Each row's limit, then the caveats. Variants of which the same holds share a line."""
    rows = [row for row in rows if row.status in ("ok", "out_of_memory")]
    doubts = (each for row in rows for each in caveats(row))
    return merged_words([*map(verdict, rows), *doubts], bold=bold)


def slowest_kernel(row: Row) -> Finding | None:
    """In a chain of kernels, the one that the model gives the most time."""
    calls: dict[str, list[KernelCall]] = {}
    for call in row.cost.kernels:
        calls.setdefault(call.name, []).append(call)
    if not row.modelled or len(calls) < 2:
        return None
    priced = {name: predict(same, row.card, sustained=row.capped) for name, same in calls.items()}
    times_s = {name: each.time_s for name, each in priced.items() if each}
    name = max(times_s, key=times_s.__getitem__)
    moved_bytes = sum(call.count * call.traffic_bytes for call in calls[name])
    return Finding(row.variant, "slowest kernel", origin="predicted").with_detail(
        "The slowest part of {subject} is its {name}, which takes {time_s} at {moved_bytes_per_s}.",
        name=name,
        time_s=times_s[name],
        moved_bytes_per_s=moved_bytes / times_s[name],
    )


def tile_sentence(row: Row) -> str:
    """The tile that the prediction is for and, once it is profiled, whether that one ran."""
    gemm, plan, real = gemm_of(row), assumed_tile(row), real_kernel(row)
    found = row.case.finding("tile")
    if gemm and plan:
        said = "Our kernel's tile is" if gemm.tile else "The prediction assumes a tile of"
        said += " {tile}, with K split {ways} ways." if plan.split > 1 else " {tile}."
        found = found.with_detail(said, tile=f"{plan.tile_m}×{plan.tile_n}", ways=plan.split)
    if real:
        said = "The profile shows a grid of {grid}" + ", with K split" * real.splits_k
        if real.tile and plan and real.tile == plan[:2]:
            said += ", and that very tile"
        elif real.tile:
            said += f", and that cuBLAS actually chose {real.tile[0]}×{real.tile[1]}"
        found = found.with_detail(said + ".", grid="×".join(map(str, real.grid)))
    return found.text


def _term_lines(row: Row) -> list[str]:
    if row.prediction is None:
        return []
    parts = [
        f"{each.term.name}: {unit_cost(each)} = {units.duration(each.time_s)}"
        for each in row.priced
        if each.time_s
    ]
    return [
        "prediction = " + "\n           + ".join(parts),
        f"           = {units.duration(row.predicted_s)}",
        f"range      = {range_text(row.prediction)}, nominal and not a measured interval",
    ]


def formula(row: Row) -> list[str]:
    """The row's FLOPs, bytes, roofline and prediction with the numbers put in."""
    cost, sheet, ceilings = row.cost, row.card.sheet, row.card.ceilings
    flops, traffic = units.work(cost.flops), units.size(cost.traffic_bytes)
    if not row.experiment.on_roofline:
        return [*row.experiment.formula(row.case), "", *_term_lines(row)]
    lines = [
        *row.experiment.formula(row.case),
        f"useful work = {flops}; traffic = {traffic}; "
        f"intensity = {units.number(cost.intensity_flops_per_byte)} FLOP/byte",
        "",
    ]
    if sheet and row.roofline_s:
        lines += [
            "roofline   = max(FLOPs / datasheet peak, bytes / datasheet bandwidth)",
            f"           = max({flops} / {units.rate(sheet.peak_flops_per_s[cost.unit])}, "
            f"{traffic} / {units.bandwidth(sheet.bandwidth_bytes_per_s)}) "
            f"= {units.duration(row.roofline_s)}",
        ]
    else:
        lines.append("roofline   = none: the catalogue has no datasheet figure for this device")
    if row.by_terms:
        lines += _term_lines(row)
    elif row.modelled and (prediction := row.prediction):
        lines += [f"Python     = {unit_cost(each)}" for each in row.priced if each.time_s]
        causes_s = waterfall_s(row)
        if row.time_s:  # these two come from the measurement
            del causes_s["unexplained"]
            causes_s["throttling"] *= row.capped
        notable_s = {cause_name(cause): s for cause, s in causes_s.items() if abs(s) > 1e-9}
        terms = [f"{units.duration(s)} {name}" for name, s in notable_s.items()]
        total = " + ".join(terms).replace("+ -", "− ")
        lines += [
            f"prediction = {total} = {units.duration(prediction.time_s)}",
            f"90% range  = {range_text(prediction)}, from {BASES[prediction.basis]}",
        ]
    elif ceilings and (prediction := row.prediction):
        lines += [
            f"prediction = Σ over {units.count(cost.launches, 'kernel')} of "
            "launch + max(FLOPs / peak, bytes / bandwidth)",
            f"             with {units.duration(ceilings.launch_s)}, "
            f"{units.rate(ceilings.peak_flops_per_s.get(cost.unit))} and "
            f"{units.bandwidth(ceilings.bandwidth_bytes_per_s)} ({ceilings.origin} ceilings)",
            f"           = {units.duration(prediction.launch_s)} launch + "
            f"{units.duration(prediction.compute_s)} compute + "
            f"{units.duration(prediction.memory_s)} memory = {units.duration(prediction.time_s)}",
            f"range      = {units.duration(prediction.low_s)} if all three overlap, to "
            f"{units.duration(prediction.high_s)} if none do",
        ]
    return lines
