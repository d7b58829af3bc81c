"""Sentences that the page and the command line share. None holds a name from the trace."""

from perfcore import units
from perfcore.hardware import catalogue
from perfcore.traces.compare import Comparison
from perfcore.traces.findings.base import Evidence
from perfcore.traces.report import Report
from perfcore.traces.summary import Summary


def totals(summary: Summary) -> str:
    kernels = units.count(summary.kernel_count, "kernel")
    return (
        f"It ran {kernels} for {units.duration(summary.kernel_time_s)} in all, and with copies "
        f"was busy for {units.duration(summary.gpu_busy_s)}."
    )


def case_figures(case: Evidence) -> str:
    times = units.duration(case.time_s)
    if case.count > 1:
        times = f"{case.count:,} times, {times} in all"
    return f"{times}; gain about {units.duration(case.gain_s)}"


def coverage(report: Report) -> str:
    roofline = report.roofline
    if not roofline.rows:
        return ""
    covered = f"The roofline covers {units.percent(roofline.covered_share)} of GPU time."
    if report.gpu is None or roofline.recoverable_s is None:
        return covered
    share = units.percent(roofline.recoverable_s / report.summary.gpu_time_s)
    return (
        f"{covered} At the {catalogue.by_key(report.gpu).label}'s datasheet bounds, those "
        f"operators would save {units.duration(roofline.recoverable_s)}, or {share} of GPU time. "
        "That is an upper limit, as even tuned kernels stay short of their bound."
    )


def change(comparison: Comparison) -> str:
    total = comparison.totals[0]
    on_gpu = comparison.measure == "self_gpu_s"
    what = "Wall time" if on_gpu else "CPU time in operators"
    before, after = units.duration(total["before_s"]), units.duration(total["after_s"])
    share = "" if total["change_share"] is None else f" ({total['change_share']:+.1%})"
    each = " a step" if comparison.per_step else ""
    return (
        f"{what} went from {before} to {after}{each}{share}. "
        f"Rows give self {'GPU' if on_gpu else 'CPU'} time{each}, largest change first."
    )
