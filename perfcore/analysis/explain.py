"""Sentences and formulas computed from a row's numbers."""

import math
from collections.abc import Mapping

from perfcore import units
from perfcore.analysis.causes import (
    assumed_tile,
    product_of,
    real_kernel,
    unit_cost,
    waterfall_s,
)
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.matmul import Tiling
from perfcore.costmodel.roofline import Ceilings, Prediction
from perfcore.costmodel.terms import unprobed
from perfcore.experiments.spec import Finding
from perfcore.hardware.catalogue import Datasheet

_LIMIT_NAMES = {"partial wave": "a partial wave", "launch": "launch cost"}
_AGREEMENT = 0.10  # a measurement this close to its prediction needs no further cause
_THROTTLED_SHARE = 0.05
_NOTABLE_SHARE = 0.12  # of the predicted time
_LAUNCH_SHARE = 0.45
_NOISY_SPREAD = 0.10  # quartile range over median


def range_text(prediction: Prediction) -> str:
    return f"{units.duration(prediction.low_s)} to {units.duration(prediction.high_s)}"


def _numbers(row: Row) -> str:
    parts = []
    if row.time_s is None:
        parts.append(f"predicted {units.duration(row.predicted_s)}")
    else:
        parts.append(
            f"{units.duration(row.time_s)} against {units.duration(row.predicted_s)} predicted"
        )
    if row.roofline_s and (time_s := row.time_s or row.predicted_s):
        parts.append(f"{units.percent(row.roofline_s / time_s)} of the roofline's speed")
    return ", ".join(parts)


def _unexplained(row: Row, causes_s: Mapping[str, float]) -> str:
    """Said of a measurement outside the calibrated range, or far from a plain prediction."""
    prediction, time_s = row.prediction, row.time_s
    if prediction is None or time_s is None:
        return ""
    time_s -= causes_s.get("throttling", 0) if row.load == "burst" else 0
    gap = time_s / prediction.time_s
    if abs(gap - 1) <= _AGREEMENT or (row.card and prediction.low_s <= time_s <= prediction.high_s):
        return ""
    if gap > 1:
        return (
            f"{causes_s['unexplained'] / sum(causes_s.values()):.0%} of that time is unexplained."
        )
    if row.card or row.by_terms:
        return f"It is {1 - gap:.0%} quicker than the model can explain."
    if prediction.limit == "memory":
        return "It beats the prediction, which assumes that no byte is served from cache."
    return "It beats the prediction, which assumes that launches and work never overlap."


def _tile_finding(row: Row, shares: Mapping[str, float]) -> Finding | None:
    """The largest of a matmul's three tiling costs, if it is large."""
    product, plan = product_of(row), assumed_tile(row)
    if product is None or plan is None:
        return None
    cause = max(("misalignment", "partial wave", "tile padding"), key=shares.__getitem__)
    if (share := shares[cause]) < _NOTABLE_SHARE:
        return None
    whose = "Our kernel's" if product.tile else "Assuming cuBLAS's best choice, the"
    tiles = Tiling(product.m * product.batch, product.n, *plan[:2], row.case.device.sm_count)
    shape, cost = f"{plan.tile_m}×{plan.tile_n}", f"which costs {share:.0%} of the predicted time"
    if cause == "misalignment":
        return Finding("alignment", f"Its rows start inside a cache line, {cost}.")
    if cause == "tile padding":
        return Finding(cause, f"{whose} tiles of {shape} reach past the matrices' edges, {cost}.")
    if product.batch > 1 or plan.split > 1:
        return Finding(cause, f"{whose} tiles of {shape} leave SMs idle, {cost}.")
    idle = f"{tiles.sm_count - tiles.last_wave_tiles} of {tiles.sm_count} SMs idle in the last wave"
    return Finding(
        cause, f"{whose} {units.count(tiles.tiles, 'tile')} of {shape} leave {idle}, {cost}."
    )


def _finding(row: Row, causes_s: Mapping[str, float]) -> Finding:
    """An experiment judges its result against the plain ceilings. The waterfall adds the rest."""
    assert row.prediction is not None
    if row.by_terms:
        largest = max(row.priced, key=lambda each: each.time_s).term.name
        own = row.experiment.diagnose(row.case, largest, None)
        return own or Finding(largest, "")
    plain = row.plain or row.prediction
    time_s = row.time_s or (row.predicted_s if row.card else None)
    python_bound = math.isclose(row.cost.launches * row.python_s, row.prediction.time_s)
    limit = "launch" if python_bound else plain.limit
    finding = row.experiment.diagnose(row.case, limit, time_s and time_s / plain.time_s)
    if row.card is None or time_s is None:
        return finding or Finding(plain.limit, "")

    # A cause is named only where the model gives it weight, and the measurement leaves room for it.
    shares = {cause: cause_s / row.prediction.time_s for cause, cause_s in causes_s.items()}
    if (
        time_s < row.prediction.time_s * (1 - shares["misalignment"] / 2)
        and time_s < row.prediction.low_s
    ):
        shares["misalignment"] = 0
    if python_bound or row.prediction.launch_s > _LAUNCH_SHARE * row.prediction.time_s:
        general = Finding("launch", "Starting and ending its kernels takes much of the time.")
        return finding if finding and finding.limit == "launch" else general
    if finding and finding.limit == "alignment" and shares["misalignment"] > _NOTABLE_SHARE:
        return finding
    others = ("kernel limits", "tile padding", "partial wave", "misalignment", "unexplained")
    if shares["throttling"] > max(_THROTTLED_SHARE, *(shares.get(cause, 0) for cause in others)):
        share = causes_s["throttling"] / time_s
        return Finding("power", f"A lowered clock costs up to {share:.0%} of the time.")
    if finding and finding.limit in ("alignment", "launch"):
        finding = None
    limit = "memory" if plain.memory_s > plain.compute_s else "compute"
    return _tile_finding(row, shares) or finding or Finding(limit, "")


def explain(row: Row) -> Finding:
    """What limits this result and what to change."""
    if row.status == "out_of_memory":
        verb = "ran out of memory" if row.measurement else "will not fit"
        need = f"{units.size(row.cost.footprint_bytes)} with its inputs"
        if row.fits:
            need = f"only {need}, so other processes or fragmentation took the rest"
        return Finding("capacity", f"{row.variant} {verb}: it is predicted to need {need}.")
    if row.status != "ok":
        return Finding("none", f"{row.variant} has no result: {row.status.replace('_', ' ')}.")
    if row.prediction is None:
        return Finding("none", f"{row.variant} has no prediction until the ceilings are measured.")

    measured, causes_s = row.measurement, waterfall_s(row)
    finding, remainder = _finding(row, causes_s), _unexplained(row, causes_s)
    gap = row.time_s / row.prediction.time_s if row.time_s else None
    modelled = row.card or row.by_terms
    if not modelled and finding.limit != row.prediction.limit:
        remainder = "" if gap else "The prediction leaves part of this cost out."
    if gap and row.is_probe:
        remainder += " The model took a cost from this very point, so its error says nothing."
    elif gap and (assumed := unprobed(row.priced)):
        remainder += f" The cost of {' and '.join(assumed)} is assumed, for want of its probe."
    elif remainder and row.by_terms and measured and measured.timing == "host":
        remainder += " The host's speed counts here, and may have changed since the probes ran."
    if causes_s.get("served from L2", 0) < -_NOTABLE_SHARE * row.prediction.time_s:
        remainder += " Its tensors partly stay in L2, which the roofline leaves out."
    if measured and measured.throttle and gap and gap > 1 + _THROTTLED_SHARE:
        remainder += (
            f" NVML reported a lowered clock ({', '.join(measured.throttle)}) while it ran."
        )
    if measured and measured.time_s and measured.time_high_s and measured.time_low_s:
        spread = (measured.time_high_s - measured.time_low_s) / measured.time_s
        if spread > _NOISY_SPREAD:
            remainder += f" The samples spread by {spread:.0%}; other work may be running."
    limit_name = _LIMIT_NAMES.get(finding.limit, finding.limit)
    # Where most of the time is unexplained, the model's limit is no more than an expectation.
    verb = (
        "should be"
        if gap is None or (gap > 2 and (modelled or finding.limit == row.prediction.limit))
        else "is"
    )
    lead = f"{row.variant} {verb} limited by {limit_name}: {_numbers(row)}."
    return Finding(finding.limit, " ".join(f"{lead} {finding.text} {remainder}".split()))


def tile_sentence(row: Row) -> str:
    """A matmul's assumed tile and, once it has been profiled, its real one."""
    product, plan, real = product_of(row), assumed_tile(row), real_kernel(row)
    parts = []
    if product and plan:
        split = f", with K split {plan.split} ways" if plan.split > 1 else ""
        whose = "Our kernel's tile is" if product.tile else "The model assumes a tile of"
        parts.append(f"{whose} {plan.tile_m}×{plan.tile_n}{split}.")
    if real:
        tile = f"a tile of {real.tile[0]}×{real.tile[1]}" if real.tile else "no tile in its name"
        split, grid = ", K split" if real.splits_k else "", "×".join(map(str, real.grid))
        parts.append(f"The kernel that ran has {tile}{split}, and a grid of {grid}.")
    return " ".join(parts)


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


def formula(row: Row, sheet: Datasheet | None, ceilings: Ceilings | None) -> list[str]:
    """The row's FLOPs, bytes, roofline and prediction with the numbers put in."""
    cost = row.cost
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
    elif row.card and (prediction := row.prediction):
        lines += [f"Python     = {unit_cost(each)}" for each in row.priced if each.time_s]
        causes_s = waterfall_s(row)
        if row.time_s:  # these two come from the measurement
            del causes_s["unexplained"]
            causes_s["throttling"] *= row.load == "sustained"
        terms = [f"{units.duration(s)} {cause}" for cause, s in causes_s.items() if abs(s) > 1e-9]
        total = " + ".join(terms).replace("+ -", "− ")
        lines += [
            f"prediction = {total} = {units.duration(prediction.time_s)}",
            f"90% range  = {range_text(prediction)}",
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
