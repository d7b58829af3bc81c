"""The Summary tab: where the time went, by step and by rank, and the longest gaps."""

from collections.abc import Sequence
from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.findings import words
from perfcore.traces.layers import PARTS
from perfcore.traces.model import Record
from perfcore.ui.charts.bars import time_bars
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, RED
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.trace.sheet import Sheet, zoom

_COLOURS = {"compute": ORANGE, "exposed communication": RED, "copies": GREEN, "idle": GREY}
_MEANINGS = (
    "Any kernel runs, other than communication",
    "Only NCCL or RCCL kernels run. That includes waiting for other ranks",
    "Only copies or memsets run",
    "Nothing runs on the GPU",
)
_MOST_BARS = 24
_TOP_OPERATORS = 12
_TOP_FINDINGS = 3


def _breakdown(sheet: Sheet, title: str, rows: Sequence[Record], label: str) -> None:
    on_gpu = [row for row in rows if row.get(PARTS[0]) is not None]
    bars = [(row[label], [row[part] for part in PARTS]) for row in on_gpu]
    key = "Each moment counts once, under the first of these that applies."
    if len(bars) > _MOST_BARS:
        key += f" The first {_MOST_BARS} of {len(bars):,}; the table has all."
    chart = time_bars(title, key, _COLOURS, bars[:_MOST_BARS])
    across_files = label == "trace" and len(rows) > 1
    sheet.chart(replace(chart, origin=f"From {len(rows)} traces" * across_files))


def _headline(sheet: Sheet) -> None:
    summary = sheet.report.summary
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
            Card(f"**{label.capitalize()}**", units.duration(time_s), [share, note], meaning)
        )
    show_cards(cards)
    heading, colon, rest = words(sheet.report.verdict).partition(":")
    st.markdown(f"**{heading}**{colon}{rest}" if heading else summary.totals.text)
    _largest_gains(sheet)


def _largest_gains(sheet: Sheet) -> None:
    if findings := sheet.report.findings[:_TOP_FINDINGS]:
        gains = (f"{found.title}, {units.duration(found.gain_s)}" for found in findings)
        st.markdown(f"**The largest estimated gains**, under Findings: {'; '.join(gains)}.")


def _gaps(sheet: Sheet) -> None:
    gaps = sheet.report.gaps

    def show() -> None:
        gap = gaps[st.session_state["trace.gap"]["row"]]
        zoom(gap["start_s"], gap["start_s"] + gap["idle_s"], margin_share=0.5)

    button = st.column_config.ButtonColumn("", on_click=show, key="trace.gap", type="tertiary")
    sheet.table("Longest gaps", gaps, columns={"show": button}, extra={"show": "Show"})


def _cpu_operators(sheet: Sheet) -> None:
    top = sheet.report.ops[:_TOP_OPERATORS]
    bars = [(operator["name"], [operator["self_cpu_s"]]) for operator in top]
    key = "Time in each, less the operators that it calls."
    sheet.chart(time_bars("Operators by CPU time", key, {"self CPU": BLUE}, bars))


def show(sheet: Sheet) -> None:
    report = sheet.report
    steps = [step for step in report.steps if step["trace"] == report.label]
    several = len(report.ranks) > 1
    if report.kernels:
        _headline(sheet)
        if several or not steps:
            _breakdown(
                sheet, "Time by rank" if several else "The GPU's time", report.ranks, "trace"
            )
        if steps:
            _breakdown(sheet, "Time by step", steps, "step")
    elif report.ops:
        _largest_gains(sheet)
        _cpu_operators(sheet)
    if report.gaps:
        _gaps(sheet)
    if several:
        sheet.table("Ranks", report.ranks)
    if report.steps:
        sheet.table("Steps", report.steps, hidden=() if several else ("trace",))
    elif report.ops:
        st.caption("For a row per step, give the profiler a `schedule` and call its `step()`.")
