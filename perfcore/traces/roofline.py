"""Each operator against its bound on a card, ranked by the time between the two."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfcore.costmodel.aten.call import Work
from perfcore.costmodel.predict import Prediction
from perfcore.costmodel.roofline import roofline_s
from perfcore.hardware.catalogue import Datasheet
from perfcore.traces import tables
from perfcore.traces.model import NONE, Record, Trace
from perfcore.traces.prediction import Pricer
from perfcore.traces.work import Group, Groups, Trait, unit_of

_L2_SPEEDUP = 6  # over DRAM; a generous assumption


@dataclass(frozen=True)
class Roofline:
    rows: list[Record]
    uncovered: list[Record]
    covered_share: float  # of GPU time
    recoverable_s: float | None


def experiment_of(group: Group, sheet: Datasheet | None) -> Mapping[str, Any] | None:
    """The live experiment for this shape."""
    if not (group.work and group.work.experiment):
        return None
    params = dict(group.work.params)
    if group.work.experiment == "matmul":
        params["dtype"] = unit_of(group, group.work, sheet)
    return {"name": group.work.experiment, "params": params}


def _above_the_roof(group: Group, work: Work, sheet: Datasheet, peak: float) -> str:
    """L2 can hold inputs from before a kernel, and outputs until after it."""
    cached_bytes = 2 * (sheet.l2_bytes or 0)
    traffic_bytes = max(work.traffic_bytes / _L2_SPEEDUP, work.traffic_bytes - cached_bytes)
    least_s = roofline_s(work.flops, traffic_bytes, peak, sheet.bandwidth_bytes_per_s)
    if group.time_s >= least_s * group.calls:
        return "L2"
    return "Winograd or FFT" if Trait.FEWER_MULTIPLIES in group.traits else "unexplained"


def _row(
    group: Group, work: Work, sheet: Datasheet | None, prediction: Prediction | None
) -> Record:
    unit, time_s = unit_of(group, work, sheet), group.time_s
    row: Record = {"name": group.name, "shapes": group.shapes, "calls": group.calls}
    row |= dict.fromkeys(("recoverable_s", "self_gpu_s", "predicted_s", "roofline_s"))
    row |= dict.fromkeys(("roof_share", "limit"))
    if prediction:
        row["predicted_s"] = prediction.time_s * group.calls
    above = None
    if sheet:
        peak = sheet.peak_flops_per_s[unit]
        each_s = roofline_s(work.flops, work.traffic_bytes, peak, sheet.bandwidth_bytes_per_s)
        bound_s = each_s * group.calls
        row |= {
            "recoverable_s": max(0.0, time_s - bound_s),
            "roofline_s": bound_s,
            "roof_share": bound_s / time_s,
            "limit": "compute" if each_s == work.flops / peak else "memory",
        }
        above = _above_the_roof(group, work, sheet, peak) if time_s < bound_s else None
    return row | {
        "self_gpu_s": time_s,
        "rate_flops_per_s": work.flops * group.calls / time_s,
        "bandwidth_bytes_per_s": work.traffic_bytes * group.calls / time_s,
        "family": work.family,
        "dtype": unit,
        "flops": work.flops,
        "traffic_bytes": work.traffic_bytes,
        "above_roof": above,
        "assumed": work.assumed or None,
        "experiment": experiment_of(group, sheet),
    }


def _obstacle(group: Group, sheet: Datasheet | None) -> str:
    if group.work is None:
        return group.reason
    if not (group.time_s and group.work.traffic_bytes):
        return "it took no time or moved no data"
    unit = unit_of(group, group.work, sheet)
    return (
        f"{sheet.label} has no {unit} peak" if sheet and unit not in sheet.peak_flops_per_s else ""
    )


def _merged(groups: list[Group]) -> dict[int, Group]:
    """Scalars that change nothing, such as a slice's offset, do not split a row."""
    same: dict[object, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        work = group.work and (
            group.work.flops,
            group.work.traffic_bytes,
            group.work.assumed,
            *group.work.params.items(),
        )
        same[group.name, group.shapes, group.traits, group.reason, work].append(number)
    return {
        alike[0]: replace(
            groups[alike[0]],
            calls=sum(groups[number].calls for number in alike),
            time_s=sum(groups[number].time_s for number in alike),
        )
        for alike in same.values()
    }


def roofline(trace: Trace, groups: Groups, pricer: Pricer | None) -> Roofline:
    """Without a card there are rates but no bounds, and rows go by their time."""
    rows, left_s = [], defaultdict[tuple[str, str], float](float)
    sheet, predictions = (pricer.sheet, pricer.predictions) if pricer else (None, {})
    left_calls: Counter[tuple[str, str]] = Counter()
    for number, group in _merged(groups.all).items():
        if obstacle := _obstacle(group, sheet):
            left_s[group.name, obstacle] += group.time_s
            left_calls[group.name, obstacle] += group.calls
        elif group.work:
            rows.append(_row(group, group.work, sheet, predictions.get(number)))
    ungrouped = replace(trace, gpu=trace.gpu.take(groups.of_gpu_event == NONE))
    for loose in tables.without_operator(ungrouped):
        key = loose["name"], "it has no operator, and so no shapes"
        left_s[key], left_calls[key] = loose["self_gpu_s"], loose["calls"]
    covered_s = sum(row["self_gpu_s"] for row in rows)
    all_s = (covered_s + sum(left_s.values())) or 1.0
    uncovered = [
        {"name": name, "calls": left_calls[name, reason], "self_gpu_s": time_s}
        | {"share": time_s / all_s, "reason": reason}
        for (name, reason), time_s in sorted(left_s.items(), key=lambda item: -item[1])
    ]
    rows.sort(key=lambda row: (-(row["recoverable_s"] or 0), -row["self_gpu_s"]))
    recoverable_s = sum(row["recoverable_s"] for row in rows) if sheet and rows else None
    return Roofline(rows, uncovered, covered_s / all_s, recoverable_s)
