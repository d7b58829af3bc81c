"""A built-in profile's timeline, tables and download."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import streamlit as st

from perfcore.experiments.profiler import PROFILED_CALLS
from perfcore.findings import Finding
from perfcore.results.types import Profile
from perfcore.traces.model import Trace
from perfcore.traces.profiles import disagreements
from perfcore.traces.reader import read_text
from perfcore.traces.report import Report, Run
from perfcore.traces.summary import LIMITING_SHARE
from perfcore.traces.timeline import Timeline, Window
from perfcore.ui.charts.timeline import timeline_chart
from perfcore.ui.frame.messages import literal
from perfcore.ui.frame.view import View
from perfcore.ui.trace import slots
from perfcore.ui.trace.view import operator_records


class _Read(NamedTuple):
    trace: Trace
    report: Report
    window: Window


@lru_cache(maxsize=8)
def _read(text: str) -> _Read:
    """These traces are small enough for the server itself to read."""
    trace = read_text(text)
    run = Run([trace])
    return _Read(trace, run.report(run.label_of(None)), Timeline(trace).window())


def show_timeline(view: View, profile: Profile, *, nested: bool) -> None:
    """Without the `nested` operators, it leaves room on the screen for their table."""
    window = _read(profile.trace or "").window
    if not nested:
        rows = [row for row in window.rows if not any(w in row for w in ("depth", "annotations"))]
        window = replace(window, rows=rows, marks=[m for m in window.marks if m["row"] in rows])
    key = f"{PROFILED_CALLS} eager calls. Scroll to zoom, drag to pan, double-click to reset."
    chart = timeline_chart(window, key, whole=True)
    view.chart(replace(chart, title="Timeline of every operator") if nested else chart)


def takeaway(profile: Profile) -> Finding:
    """Where the profile's time goes. The limit is left to the timing, which had no profiler."""
    report = _read(profile.trace or "").report
    top = operator_records(report)[0]
    found = Finding(literal(top["name"]), "largest operator").with_detail(
        "{subject} takes {top_share} of the {processor} time.",
        top_share=top["share"],
        processor="GPU" if report.kernels else "CPU",
    )
    if report.verdict and report.verdict.figures["host_share"] > LIMITING_SHARE:
        found = found.with_detail(
            "The GPU's gaps, {host_share} of the timeline, are Python's launches under the "
            "profiler. The time and limit above are those of a CUDA graph, which has no gaps.",
            **report.verdict.figures,
        )
    return found


def show_tables(view: View, profile: Profile) -> None:
    text = profile.trace or ""
    read, name = _read(text), f"{view.source.kind}-{profile.params['op']}-trace.json"
    view.table("Operators", operator_records(read.report))
    if differing := disagreements(read.trace, profile.key_averages or []):
        names = literal(", ".join(differing[:5]))
        st.warning(f"These rows differ from torch's `key_averages()`: {names}")
    else:
        st.caption(
            f"Totals over {PROFILED_CALLS} calls, read from the trace. Every call count and self "
            "time was checked against torch's `key_averages()` and agrees."
        )
    with st.container(horizontal=True):
        st.download_button(
            "Download the Chrome trace",
            lambda: text,
            f"{profile.params['op']}-trace.json",
            "application/json",
            help="Opens in Perfetto and in chrome://tracing",
            on_click="ignore",
            icon=":material/download:",
        )
        file = [(name, text.encode())]
        st.button("Open its findings and roofline", on_click=slots.open_files, args=(file,))
    if read.report.kernels:
        view.table("Kernels", read.report.kernels, folded=True)
