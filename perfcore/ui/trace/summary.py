"""The Summary tab: where the time went, by operator, step and rank, and the longest gaps."""

from collections.abc import Sequence
from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.findings import words
from perfcore.traces.layers import PARTS
from perfcore.traces.model import Record
from perfcore.traces.module_tree import by_type
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, RED
from perfcore.ui.frame.layout import Metric
from perfcore.ui.trace.view import TraceView, operator_records, zoom

_COLOURS = {"compute": ORANGE, "exposed communication": RED, "copies": GREEN, "idle": GREY}
_PARTS = dict(zip(_COLOURS, PARTS, strict=True))
_MEANINGS = (
    "Any kernel runs, other than communication",
    "Only collectives run, such as NCCL's. That includes waiting for other ranks",
    "Only copies or memsets run",
    "Nothing runs on the GPU",
)
_MOST_BARS = 24
_MOST_BARS_ON_TOP = 4  # more would push the operators off the screen
_TOP_OPERATORS = 8
_TOP_FINDINGS = 3


def _breakdown(view: TraceView, title: str, rows: Sequence[Record], label: str) -> None:
    on_gpu = [row for row in rows if row.get(PARTS[0]) is not None]
    bars = [(row[label], {name: row[part] for name, part in _PARTS.items()}) for row in on_gpu]
    key = "Each moment counts once, under the first of these that applies."
    if len(bars) > _MOST_BARS:
        key += f" The first {_MOST_BARS} of {len(bars):,}; the table has all."
    chart = plots.stacked_bars(title, key, plots.SECONDS, _COLOURS, bars[:_MOST_BARS])
    across_files = label == "trace" and len(rows) > 1
    view.page.chart(replace(chart, origin=f"From {len(rows)} traces" * across_files))


def _headline(view: TraceView) -> None:
    summary = view.report.summary
    notes = (
        units.count(summary.kernel_count, "kernel"),
        f"{units.duration(summary.communication_s)} with the hidden part"
        * bool(summary.communication_s),
        "",
        f"{units.duration(summary.waiting_for_host_s)} waiting for the host" * bool(summary.idle_s),
    )
    cards = []
    for label, part, note, meaning in zip(_COLOURS, PARTS, notes, _MEANINGS, strict=True):
        time_s = getattr(summary, part)
        share = f"{units.percent(time_s / (summary.wall_s or 1))} of wall time"
        cards.append(
            Metric(f"**{label.capitalize()}**", units.duration(time_s), [share, note], meaning)
        )
    view.page.headline(cards)


def _takeaway(view: TraceView) -> None:
    report = view.report
    heading, colon, rest = words(report.verdict).partition(":")
    text = f"**{heading}**{colon}{rest}" if heading else ""
    if report.kernels and not text:
        text = report.summary.totals.text
    if findings := report.findings[:_TOP_FINDINGS]:
        gains = (f"{found.title}, {units.duration(found.gain_s)}" for found in findings)
        text += f" **The largest estimated gains**, under Findings: {'; '.join(gains)}."
    view.page.takeaway(text.strip())


def _gaps(view: TraceView) -> None:
    gaps = view.report.gaps

    def show() -> None:
        # By its label, since the table may have been sorted.
        gap = gaps[int(st.session_state["trace.gap"]["label"].split()[-1]) - 1]
        zoom(gap["start_s"], gap["start_s"] + gap["idle_s"], margin_share=0.5)

    button = st.column_config.ButtonColumn("", on_click=show, key="trace.gap", type="tertiary")
    numbered = [{"gap": f"Show {number}"} | gap for number, gap in enumerate(gaps, 1)]
    view.table("Longest gaps", numbered, {"gap": button}, folded=True)


def _layers(view: TraceView) -> None:
    kinds = list(by_type(view.report.layers).items())[:_TOP_OPERATORS]
    bars = [(kind, {"self GPU": time_s}) for kind, time_s in kinds]
    title, key = "GPU time by kind of layer", "Forward and backward, less the layers inside each."
    view.page.chart(plots.stacked_bars(title, key, plots.SECONDS, {"self GPU": BLUE}, bars))
    view.table("Layers", view.report.layers, titled=False)


def _cpu_operators(view: TraceView) -> None:
    top = view.report.ops[:_TOP_OPERATORS]
    bars = [(operator["name"], {"self CPU": operator["self_cpu_s"]}) for operator in top]
    title, key = "Operators by CPU time", "Time in each, less the operators that it calls."
    view.page.chart(plots.stacked_bars(title, key, plots.SECONDS, {"self CPU": BLUE}, bars))


def show(view: TraceView) -> None:
    report = view.report
    steps = [step for step in report.steps if step["trace"] == report.label]
    several = len(report.ranks) > 1
    if report.kernels:
        _headline(view)
        own = [row for row in report.ranks if row["trace"] == report.label]
        on_top = report.ranks if len(report.ranks) <= _MOST_BARS_ON_TOP else own
        _breakdown(view, "The GPU's time", on_top, "trace")
    elif report.ops:
        _cpu_operators(view)
    _takeaway(view)
    if report.predicted:
        st.markdown(report.predicted.text)
    if report.ops:
        view.table("Operators", operator_records(report))
    if report.layers:
        view.page.section("Layers", _layers, view)
    if gains := [{"finding": f.title, "gain_s": f.gain_s} for f in report.findings]:
        view.table("Estimated gains", gains, folded=True)
    if report.kernels:
        view.table("Predictions and the profiler's cost", [report.estimates], folded=True)
    if report.gaps:
        _gaps(view)

    def breakdown(title: str, drawn: Sequence[Record], rows: Sequence[Record], label: str) -> None:
        if report.kernels and drawn:
            _breakdown(view, f"Time by {title[:-1].lower()}", drawn, label)
        view.table(title, rows, hidden=() if several else ("trace",), titled=False)

    if several:
        view.page.section("Ranks", breakdown, "Ranks", report.ranks, report.ranks, "trace")
    elif report.kernels:
        view.table("Totals", report.ranks, hidden=("trace",), folded=True)
    if report.steps:
        view.page.section("Steps", breakdown, "Steps", steps, report.steps, "step")
    elif report.ops:
        st.caption("For a row per step, give the profiler a `schedule` and call its `step()`.")
