"""A built-in profile's timeline, tables and download."""

from dataclasses import dataclass
from functools import lru_cache

import streamlit as st

from perfcore.experiments.profiler import PROFILED_CALLS
from perfcore.findings import Finding
from perfcore.results.types import Profile
from perfcore.traces.model import Trace
from perfcore.traces.profiles import disagreements
from perfcore.traces.reader import read_text
from perfcore.traces.report import Report, Run
from perfcore.traces.timeline import Timeline, Window
from perfcore.ui.charts.timeline import timeline_chart
from perfcore.ui.frame.shell import literal
from perfcore.ui.frame.view import View
from perfcore.ui.trace import uploads


@dataclass(frozen=True)
class _Read:
    trace: Trace
    report: Report
    window: Window


@lru_cache(maxsize=8)
def _read(text: str) -> _Read:
    """These traces are small enough for the server itself to read."""
    trace = read_text(text)
    run = Run([trace])
    return _Read(trace, run.report(run.label_of(None)), Timeline(trace).window())


def show_timeline(view: View, profile: Profile) -> None:
    read = _read(profile.trace or "")
    key = f"{PROFILED_CALLS} eager calls. Scroll to zoom, drag to pan, double-click to reset."
    view.chart(timeline_chart(read.window, key, whole=True))


def takeaway(profile: Profile) -> Finding:
    """Where the profile's time goes. The limit is left to the timing, which had no profiler."""
    report = _read(profile.trace or "").report
    column = "self_gpu_s" if report.kernels else "self_cpu_s"
    top, total_s = report.ops[0], sum(op[column] for op in report.ops)
    found = Finding(literal(top["name"]), "largest operator").with_detail(
        "{subject} takes {top_share} of the {processor} time.",
        top_share=top[column] / total_s,
        processor="GPU" if report.kernels else "CPU",
    )
    if report.summary.limit == "host" and report.verdict:
        found = found.with_detail(
            "The timeline's gaps, {host_share} of it, are launches from Python, slowed by the "
            "profiler. The time above has none, because it is replayed from a CUDA graph.",
            **report.verdict.figures,
        )
    return found


def show_tables(view: View, profile: Profile) -> None:
    text = profile.trace or ""
    read, name = _read(text), f"{view.source.kind}-{profile.params['op']}-trace.json"
    unused = () if read.report.kernels else ("self_gpu_s", "gpu_s")
    view.table(
        "Operators", [{k: v for k, v in op.items() if k not in unused} for op in read.report.ops]
    )
    if read.report.kernels:
        view.table("Kernels", read.report.kernels)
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
        if st.button("Open its findings and roofline"):
            uploads.open_files([(name, text.encode())])
            st.rerun()
