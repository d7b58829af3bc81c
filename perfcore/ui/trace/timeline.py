"""The Timeline tab, and zooming it."""

from collections.abc import Callable

import streamlit as st

from perfcore import units
from perfcore.traces.timeline import Window
from perfcore.ui.charts.timeline import SELECTION, memory_chart, time_axis, timeline_chart
from perfcore.ui.trace.view import TraceView, zoom

_NARROWEST_S = 1e-7
_ZOOM_OUT = 4


def _span(end_s: float) -> tuple[float, float]:
    """The viewer's window, kept inside the trace."""
    first_s, last_s = st.session_state.get("trace.window", (0.0, end_s))
    width_s = max(min(last_s - first_s, end_s), _NARROWEST_S)
    first_s = max(0.0, min(first_s, end_s - width_s))
    return first_s, first_s + width_s


def _controls(view: TraceView, first_s: float, last_s: float) -> None:
    report, width_s = view.report, last_s - first_s
    at_start, at_end = first_s <= 0, last_s >= report.end_s * (1 - 1e-12)
    moves = {
        "Whole trace": ((0.0, report.end_s), at_start and at_end),
        "Zoom out": ((first_s, last_s, (_ZOOM_OUT - 1) / 2), at_start and at_end),
        "Zoom in": ((first_s, last_s, (1 / _ZOOM_OUT - 1) / 2), width_s <= _NARROWEST_S),
        "Earlier": ((first_s - width_s / 2, last_s - width_s / 2), at_start),
        "Later": ((first_s + width_s / 2, last_s + width_s / 2), at_end),
    }
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="center"):
        for label, (arguments, disabled) in moves.items():
            st.button(label, size="small", on_click=zoom, args=arguments, disabled=disabled)
        st.caption(f"Showing {units.duration(width_s)} of {units.duration(report.end_s)}")


def show(view: TraceView, look: Callable[[float, float], Window]) -> None:
    first_s, last_s = _span(view.report.end_s)
    window = look(first_s, last_s)
    _controls(view, first_s, last_s)
    key = f"{units.count(window.events, 'event')}. Drag across a stretch to zoom in."
    if window.binned:
        key += " Short events are counted into bins, which are paler where they are emptier."
    chart, name = timeline_chart(window, key), f"trace.timeline.{first_s}.{last_s}"
    scale = time_axis(window)[1]

    def on_drag() -> None:
        if span := st.session_state[name]["selection"][SELECTION].get("x"):
            zoom(min(span) / scale, max(span) / scale)

    view.page.chart(chart, key=name, on_select=on_drag)
    if window.left_out:
        st.caption(f"Not drawn, but in every table: {window.left_out}.")
    if window.memory:
        view.page.section("Memory", lambda: view.page.chart(memory_chart(window)))
    elif not window.has_memory:
        st.caption("For a memory curve, record with `profile_memory=True`.")
