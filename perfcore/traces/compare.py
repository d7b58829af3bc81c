"""Two traces side by side, by operator and by kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perfcore import units
from perfcore.findings import Finding
from perfcore.traces.layers import PARTS
from perfcore.traces.model import Record
from perfcore.traces.names import short_name
from perfcore.traces.report import Report

_STRAY_SHARE = 0.05


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    per_step: bool  # whether each side is divided by its number of steps
    measure: str  # self_gpu_s or, if either has no GPU work, self_cpu_s
    totals: list[Record]
    ops: list[Record]
    kernels: list[Record]
    notices: list[str]

    @property
    def finding(self) -> Finding:
        total, on_gpu = self.totals[0], self.measure == "self_gpu_s"
        share = "" if total["change_share"] is None else " ({change_share:+.1%})"
        return Finding("Wall time" if on_gpu else "CPU time in operators", "change").with_detail(
            "{subject} went from {before_s} to {after_s}{each}" + share + ". "
            "Rows give self {processor} time{each}, largest change first.",
            each=" a step" * self.per_step,
            processor="GPU" if on_gpu else "CPU",
            **total,
        )


def _change(before_s: float, after_s: float) -> Record:
    return {
        "change_s": after_s - before_s,
        "before_s": before_s,
        "after_s": after_s,
        "change_share": (after_s - before_s) / before_s if before_s else None,
    }


def _by_name(sides: Iterable[list[Record]], measure: str, divisors: list[int]) -> list[Record]:
    """Largest change first. A name that one side lacks counts as 0 there."""
    totals: dict[str, list[float]] = {}
    for side, (records, divisor) in enumerate(zip(sides, divisors, strict=True)):
        for record in records:
            total = totals.setdefault(record["name"], [0.0] * 4)
            total[side] += record[measure] / divisor
            total[2 + side] += record["calls"] / divisor
    rows = [
        {"name": name, **_change(before_s, after_s), "calls_before": before, "calls_after": after}
        for name, (before_s, after_s, before, after) in totals.items()
        if before_s or after_s
    ]
    return sorted(rows, key=lambda row: -abs(row["change_s"]))


def counterpart(labels: Sequence[str], label: str) -> str:
    """The same rank in the other run, if it is there."""
    return label if label in labels else labels[0]


def compare(before: Report, after: Report) -> Comparison:
    sides, notices = (before, after), [f"Before: {notice}" for notice in before.notices]
    counts = [side.step_count for side in sides]
    per_step = all(counts)
    divisors = counts if per_step else [1, 1]
    if any(counts) and not per_step:
        notices.append("Only one trace marks its steps, so totals are compared, not steps.")
    for side, when in ((before, "before"), (after, "after")):
        if per_step and side.outside_steps_share > _STRAY_SHARE:
            share = units.percent(side.outside_steps_share)
            notices.append(
                f"{share} of the GPU time {when} is outside the steps, and inflates them."
            )
    on_gpu = all(side.kernels for side in sides)
    if not on_gpu and any(side.kernels for side in sides):
        notices.append("Only one trace has GPU work, so CPU time is compared.")
    if before.device and after.device and before.device != after.device:
        notices.append("The traces name different GPUs.")
    measure = "self_gpu_s" if on_gpu else "self_cpu_s"
    times_s = {"self_cpu_s": [sum(op["self_cpu_s"] for op in side.ops) for side in sides]}
    if on_gpu:
        names = ("wall_s", *PARTS)
        times_s = {n: [getattr(side.summary, n) for side in sides] for n in names} | times_s
    totals = [
        {
            "name": units.title(name),
            **_change(old_s / divisors[0], new_s / divisors[1]),
        }
        for name, (old_s, new_s) in times_s.items()
    ]
    ops = _by_name((side.ops for side in sides), measure, divisors)
    kernels = _by_name((side.kernels for side in sides), measure, divisors) if on_gpu else []
    kernels = [{"kernel": short_name(row["name"])} | row for row in kernels]
    return Comparison(before.file, after.file, per_step, measure, totals, ops, kernels, notices)
