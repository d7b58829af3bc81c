"""Sentences and formulas computed from a row's numbers."""

from perfcore import units
from perfcore.analytic.roofline import Ceilings
from perfcore.experiments.rows import Row
from perfcore.experiments.spec import Finding
from perfcore.hardware.catalogue import Datasheet

_LIMIT_NAMES = {"partial wave": "a partial wave", "launch": "launch cost"}
_AGREEMENT = 0.10  # a measurement this close to its prediction needs no further cause
_THROTTLED_GAPS = (1.05, 1.35)  # the slowdowns that a lowered clock can account for
_NOISY_SPREAD = 0.10  # quartile range over median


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


def _unexplained(row: Row, gap: float) -> str:
    if abs(gap - 1) <= _AGREEMENT:
        return ""
    if gap > 1:
        return f"The model misses {1 - 1 / gap:.0%} of the time."
    if row.prediction and row.prediction.limit == "memory":
        return "It beats the prediction, which assumes that no byte is served from cache."
    return "It beats the prediction, which assumes that launches and work never overlap."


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

    measured, limit = row.measurement, row.prediction.limit
    gap = row.time_s / row.prediction.time_s if row.time_s else None
    diagnosed = row.experiment.diagnose(row.case, limit, gap)
    finding = diagnosed or Finding(limit, "")
    remainder = _unexplained(row, gap) if gap and finding.limit == limit else ""
    waves_priced = finding.limit == "partial wave" and row.cost.steps[0].efficiency < 1
    if finding.limit != limit and gap is None and not waves_priced:
        remainder = "The prediction leaves part of this cost out."
    if measured and measured.throttle and gap and gap > _THROTTLED_GAPS[0]:
        note = f"NVML reported a lowered clock ({', '.join(measured.throttle)}) while it ran."
        if limit == "compute" and diagnosed is None and gap <= _THROTTLED_GAPS[1]:
            finding, remainder = Finding("power", note), ""
        else:
            remainder += f" {note}"
    if measured and measured.time_s and measured.time_high_s and measured.time_low_s:
        spread = (measured.time_high_s - measured.time_low_s) / measured.time_s
        if spread > _NOISY_SPREAD:
            remainder += f" The samples spread by {spread:.0%}; other work may be running."
    limit_name = _LIMIT_NAMES.get(finding.limit, finding.limit)
    # Where most of the time is unexplained, the model's limit is no more than an expectation.
    verb = "should be" if finding.limit == limit and (gap is None or gap > 2) else "is"
    lead = f"{row.variant} {verb} limited by {limit_name}: {_numbers(row)}."
    return Finding(finding.limit, " ".join(f"{lead} {finding.text} {remainder}".split()))


def formula(row: Row, sheet: Datasheet | None, ceilings: Ceilings | None) -> list[str]:
    """The row's FLOPs, bytes, roofline and prediction with the numbers put in."""
    cost = row.cost
    flops, traffic = units.work(cost.flops), units.size(cost.traffic_bytes)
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
    if ceilings and (prediction := row.prediction):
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
