"""A profile's timeline, tables and download."""

from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.experiments.profiler import PROFILED_CALLS
from perfcore.results.types import Profile
from perfcore.traces.tables import TraceTables
from perfcore.ui import charts
from perfcore.ui.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, Chart, Spec
from perfcore.ui.shell import literal
from perfcore.ui.view import View

_KIND_COLOURS = {
    "operator": BLUE,
    "CUDA call": PURPLE,
    "kernel": ORANGE,
    "copy": GREEN,
    "profiler overhead": GREY,
}
_PIXELS_PER_CHARACTER = 6.5


@cache
def _timeline_spec(lanes: tuple[str, ...], kinds: tuple[str, ...]) -> Spec:
    base = alt.Chart().encode(
        alt.Y("row:N", title=None, sort=list(lanes))
        .scale(paddingInner=0.12)
        .axis(labelExpr="test(/, depth/, datum.value) ? '' : datum.value", ticks=False),
        tooltip=["name:N", "kind:N", "duration:N"],
    )
    x = alt.X("start_us:Q", title="µs from the first event").scale(nice=False)
    bars = base.mark_bar(clip=True, stroke="#ffffff66", strokeWidth=0.5).encode(
        x, charts.colour_by("kind", kinds, [_KIND_COLOURS[kind] for kind in kinds]), x2="end_us:Q"
    )
    zoom = alt.selection_interval(name="zoom", bind="scales", encodings=["x"])
    # A name is cut to the part of its bar that is in view, and hidden if little would be left.
    left = "max(scale('x', datum.start_us), 0)"
    room = f"min(scale('x', datum.end_us), width) - {left}"
    names = base.mark_text(
        align="left",
        color="white",
        fontSize=10,
        clip=True,
        x=alt.expr(f"{left} + 3"),
        limit=alt.expr(f"max({room} - 5, 1)"),
        opacity=alt.expr(f"{room} > {4 * _PIXELS_PER_CHARACTER} ? 1 : 0"),
    ).encode(text="name:N")
    return charts.to_spec([bars.add_params(zoom), names], height=170 + 22 * len(lanes))


def timeline_chart(trace: TraceTables) -> Chart:
    records = [
        {
            "row": event["lane"] + (f", depth {event['depth']}" if event["depth"] else ""),
            "kind": event["kind"],
            "name": event["name"],
            "start_us": event["start_s"] * 1e6,
            "end_us": (event["start_s"] + event["duration_s"]) * 1e6,
            "duration": units.duration(event["duration_s"]),
        }
        for event in trace.timeline
    ]
    lanes = tuple(sorted({record["row"] for record in records}))
    kinds = tuple(kind for kind in _KIND_COLOURS if any(r["kind"] == kind for r in records))
    key = f"{PROFILED_CALLS} eager calls. Scroll to zoom, drag to pan, double-click to reset."
    return Chart("Timeline", key, _timeline_spec(lanes, kinds), pd.DataFrame(records))


def show_summary(trace: TraceTables) -> None:
    top = trace.operators[0]
    if trace.kernels:
        share = top["self_gpu_s"] / trace.gpu_time_s
        limit = "the GPU sets the pace"
        if trace.gpu_time_s < 0.7 * trace.gpu_span_s:
            limit = "the GPU waits for the host to launch work, and the profiler slows the host"
        st.markdown(
            f"In this eager profile the GPU is busy for "
            f"**{units.percent(trace.gpu_time_s / trace.gpu_span_s)}** of the time from its first "
            f"kernel to its last: {limit}. {literal(top['name'])} takes {units.percent(share)} of "
            "GPU time. The time above is without the profiler, replayed from a CUDA graph."
        )
    else:
        share = top["self_cpu_s"] / sum(op["self_cpu_s"] for op in trace.operators)
        st.markdown(f"{literal(top['name'])} takes {units.percent(share)} of the CPU time.")


def show_tables(view: View, trace: TraceTables, profile: Profile) -> None:
    unused = () if trace.kernels else ("self_gpu_s", "gpu_s")
    view.table(
        "Operators", [{k: v for k, v in op.items() if k not in unused} for op in trace.operators]
    )
    if trace.kernels:
        view.table("Kernels", trace.kernels)
    if trace.disagreements:
        names = literal(", ".join(trace.disagreements[:5]))
        st.warning(f"These rows differ from torch's `key_averages()`: {names}")
    else:
        st.caption(
            f"Totals over {PROFILED_CALLS} calls, read from the trace. Every call count, CPU time "
            "and self GPU time was checked against torch's `key_averages()` and agrees."
        )
    st.download_button(
        "Download the Chrome trace",
        lambda: profile.trace or "",
        f"{profile.params['op']}-trace.json",
        "application/json",
        help="Opens in Perfetto and in chrome://tracing",
        on_click="ignore",
        icon=":material/download:",
    )
