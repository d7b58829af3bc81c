"""The timeline and the memory curve, and zooming them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.traces.timeline import Window
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import (
    BLUE,
    DASH,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    RED,
    Chart,
    Spec,
)
from perfcore.ui.trace.sheet import Sheet, zoom

_KIND_COLOURS = {
    "kernel": ORANGE,
    "communication": RED,
    "copy": GREEN,
    "annotation": "#5f7f95",
    "operator": BLUE,
    "CUDA call": PURPLE,
    "profiler overhead": GREY,
}
_PIXELS_PER_CHARACTER = 6.5
_LABEL_PIXELS = 160  # both charts' axes, so that their times line up
_LABEL_ROOM: dict[str, Any] = dict.fromkeys(("minExtent", "maxExtent"), _LABEL_PIXELS)
_NARROWEST_S = 1e-7
_ZOOM_OUT = 4
_NAMED_SHARE = 0.02  # of the window, below which a bar has no room for its name


def _time_axis(field: str) -> alt.X:
    return (
        alt.X(f"{field}:Q")
        .scale(nice=False)
        .axis(format=",~f", tickCount=8, labelOverlap=True, labelSeparation=8)
    )


def _in_window(spec: Spec, window: Window) -> tuple[Spec, float]:
    """The spec with its time axis set to the window, and the axis's units in a second."""
    unit, scale = ("ms", 1e3) if window.end_s > 0.01 else ("µs", 1e6)
    first, *others = spec["layer"]
    x = first["encoding"]["x"] | {"title": f"{unit} from the first event"}
    x["scale"] = x["scale"] | {"domain": [window.start_s * scale, window.end_s * scale]}
    return spec | {"layer": [first | {"encoding": first["encoding"] | {"x": x}}, *others]}, scale


@lru_cache(maxsize=32)
def _timeline_spec(rows: tuple[str, ...], kinds: tuple[str, ...], whole: bool) -> Spec:
    base = alt.Chart().encode(
        alt.Y("row:N", title=None)
        .scale(domain=list(rows), paddingInner=0.12)
        .axis(
            labelExpr="test(/, depth/, datum.value) ? '' : datum.value",
            ticks=False,
            labelLimit=_LABEL_PIXELS,
            **_LABEL_ROOM,
        ),
        tooltip=["name:N", "kind:N", "duration:N"],
    )
    bars = base.mark_bar(
        clip=True, stroke="#ffffff66", strokeWidth=alt.expr("datum.named ? 0.5 : 0")
    ).encode(
        _time_axis("start"),
        charts.colour_by("kind", kinds, [_KIND_COLOURS[kind] for kind in kinds]),
        x2="end:Q",
        fillOpacity=alt.FillOpacity("weight:Q", scale=None),
    )
    # With every event already in the browser it zooms by itself. Otherwise the server bins anew.
    selection = alt.selection_interval(
        name="span", encodings=["x"], bind="scales" if whole else alt.Undefined
    )
    # A name is cut to the part of its bar that is in view, and hidden if little would be left.
    left = "max(scale('x', datum.start), 0)"
    room = f"min(scale('x', datum.end), width) - {left}"
    names = (
        base.transform_filter("datum.named")
        .mark_text(
            align="left",
            color="white",
            fontSize=10,
            clip=True,
            x=alt.expr(f"{left} + 3"),
            limit=alt.expr(f"max({room} - 5, 1)"),
            opacity=alt.expr(f"{room} > {4 * _PIXELS_PER_CHARACTER} ? 1 : 0"),
        )
        .encode(text="name:N")
    )
    return charts.to_spec([bars.add_params(selection), names], height=170 + 21 * len(rows))


def timeline_chart(window: Window, key: str, *, whole: bool = False) -> Chart:
    kinds = tuple(kind for kind in _KIND_COLOURS if any(m["kind"] == kind for m in window.marks))
    spec, scale = _in_window(_timeline_spec(tuple(window.rows), kinds, whole), window)
    width_s, records = window.end_s - window.start_s, []
    for mark in window.marks:
        time_s, single = mark["end_s"] - mark["start_s"], mark["events"] == 1
        busy = f"{units.percent(mark['busy_share'])} of {units.duration(time_s)}"
        drawn_s = time_s if whole else max(time_s, width_s / 1500)  # else it would vanish
        records.append(
            {
                "row": mark["row"],
                "kind": mark["kind"],
                "name": mark["name"]
                if single
                else f"{mark['events']:,} events, the longest {mark['name']}",
                "start": mark["start_s"] * scale,
                "end": (mark["start_s"] + drawn_s) * scale,
                "duration": units.duration(time_s) if single else busy,
                "weight": 0.15 + 0.85 * mark["busy_share"],
                "named": single and (whole or time_s > _NAMED_SHARE * width_s),
            }
        )
    columns = ["row", "kind", "name", "start", "end", "duration", "weight", "named"]
    return Chart("Timeline", key, spec, pd.DataFrame(records, columns=columns))


@lru_cache(maxsize=8)
def _memory_spec(devices: tuple[str, ...]) -> Spec:
    colour = charts.colour_by("device", devices, PALETTE[: len(devices)])

    def line(field: str, dash: list[int]) -> alt.Chart:
        y = alt.Y(f"{field}:Q", title=None)
        y = y.axis(labelExpr="format(datum.value, '~s') + 'B'", tickCount=5, **_LABEL_ROOM)
        drawn = alt.Chart().mark_line(
            interpolate="step-after", clip=True, strokeWidth=1.5, strokeDash=dash
        )
        encoded: alt.Chart = drawn.encode(_time_axis("time"), y, colour)
        return encoded

    return charts.to_spec([line("allocated_bytes", []), line("reserved_bytes", DASH)], height=300)


def _memory_chart(window: Window) -> Chart:
    data = pd.DataFrame(window.memory).astype({"reserved_bytes": float})
    spec, scale = _in_window(_memory_spec(tuple(data["device"].unique())), window)
    key = "Solid: allocated. Dashed: reserved by the allocator."
    if data["reserved_bytes"].isna().all():
        key = "The change since profiling began: this trace records no totals."
    key += f" The highest here is {units.size(data['allocated_bytes'].max())}."
    return Chart("Memory", key, spec, data.assign(time=data["time_s"] * scale))


def _span(end_s: float) -> tuple[float, float]:
    """The viewer's window, kept inside the trace."""
    first_s, last_s = st.session_state.get("trace.window", (0.0, end_s))
    width_s = max(min(last_s - first_s, end_s), _NARROWEST_S)
    first_s = max(0.0, min(first_s, end_s - width_s))
    return first_s, first_s + width_s


def _controls(sheet: Sheet, first_s: float, last_s: float) -> None:
    report, width_s = sheet.report, last_s - first_s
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


def show(sheet: Sheet, look: Callable[[float, float], Window]) -> None:
    first_s, last_s = _span(sheet.report.end_s)
    window = look(first_s, last_s)
    _controls(sheet, first_s, last_s)
    key = f"{units.count(window.events, 'event')}. Drag across a stretch to zoom in."
    if window.binned:
        key += " Short events are counted into bins, which are paler where they are emptier."
    chart, name = timeline_chart(window, key), f"trace.timeline.{first_s}.{last_s}"
    scale = _in_window(chart.spec, window)[1]

    def on_drag() -> None:
        if span := st.session_state[name]["selection"]["span"].get("start"):
            zoom(min(span) / scale, max(span) / scale)

    sheet.chart(chart, key=name, on_select=on_drag)
    if window.left_out:
        st.caption(f"Not drawn, but in every table: {window.left_out}.")
    if window.memory:
        sheet.chart(_memory_chart(window))
    elif not window.has_memory:
        st.caption("For a memory curve, record with `profile_memory=True`.")
