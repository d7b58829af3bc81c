"""A window of a trace: its events in rows, and its memory curve on the same time axis."""

import pandas as pd

from perfcore import units
from perfcore.traces.timeline import Window
from perfcore.ui.charts import layers, plots
from perfcore.ui.charts.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    RED,
    Axis,
    Chart,
    Spec,
)

SELECTION = "span"  # holds the stretch of `x` that was dragged across

_KIND_COLOURS = {
    "kernel": ORANGE,
    "communication": RED,
    "copy": GREEN,
    "annotation": "#5f7f95",
    "operator": BLUE,
    "CUDA call": PURPLE,
    "profiler overhead": GREY,
}
_LABEL_PIXELS = 160  # of both charts' rows, so that their times line up
_NAMED_SHARE = 0.02  # of the window, below which a bar has no room for its name
_THINNEST_SHARE = 1 / 1500  # of the window, below which a bar would vanish
# A name is cut to the part of its bar that is in view, and hidden if little would be left.
_LEFT = "max(scale('x', datum.x), 0)"
_ROOM = f"min(scale('x', datum.x2), width) - {_LEFT}"
_NAME = {"type": "text", "align": "left", "color": "white", "fontSize": 10, "clip": True} | {
    "x": {"expr": f"{_LEFT} + 3"},
    "limit": {"expr": f"max({_ROOM} - 5, 1)"},
    "opacity": {"expr": f"{_ROOM} > 26 ? 1 : 0"},
}
_BAR = {"type": "bar", "clip": True, "stroke": "#ffffff66"} | {
    "strokeWidth": {"expr": "datum.named ? 0.5 : 0"}
}


def time_axis(window: Window) -> tuple[Axis, float]:
    """With its units in a second."""
    unit, scale = ("ms", 1e3) if window.end_s > 0.01 else ("µs", 1e6)
    span = window.start_s * scale, window.end_s * scale
    return Axis(f"{unit} from the first event", span=span), scale


def _spec(window: Window, whole: bool) -> Spec:
    kinds = {mark["kind"] for mark in window.marks}
    colours = {kind: colour for kind, colour in _KIND_COLOURS.items() if kind in kinds}
    rows = layers.position(Axis("", names=True, pixels=_LABEL_PIXELS), "y", window.rows)
    rows["axis"]["labelExpr"] = "test(/, depth/, datum.value) ? '' : datum.value"
    tips = {"name": "name", "series": "kind", "duration": "duration"}
    both = {
        "y": rows | {"field": "y"},
        "tooltip": [{"field": field, "title": title} for field, title in tips.items()],
    }
    bars = both | {
        "x": layers.position(time_axis(window)[0], "x") | {"field": "x"},
        "x2": {"field": "x2"},
        "color": layers.by_series(colours, layers.legend_of([*colours], _LABEL_PIXELS)),
        "fillOpacity": {"field": "opacity", "type": "quantitative", "scale": None},
    }
    # With every event already in the browser it zooms by itself. Otherwise the server bins anew.
    selection: Spec = {"name": SELECTION, "select": {"type": "interval", "encodings": ["x"]}}
    selection |= {"bind": "scales"} if whole else {}
    names = {"mark": _NAME, "encoding": both | {"text": {"field": "name"}}}
    return {
        "layer": [
            {"name": "bars", "mark": _BAR, "encoding": bars, "params": [selection]},
            {"transform": [{"filter": "datum.named"}], **names},
        ],
        "height": 160 + 19 * len(window.rows),
    }


def timeline_chart(window: Window, key: str, *, whole: bool = False) -> Chart:
    scale, width_s, records = time_axis(window)[1], window.end_s - window.start_s, []
    for mark in window.marks:
        time_s, single = mark["end_s"] - mark["start_s"], mark["events"] == 1
        busy = "" if single else f"{units.percent(mark['busy_share'])} of "
        binned = "" if single else f"{mark['events']:,} events, the longest "
        drawn_s = time_s if whole else max(time_s, _THINNEST_SHARE * width_s)
        records.append(
            {
                "series": mark["kind"],
                "x": mark["start_s"] * scale,
                "x2": (mark["start_s"] + drawn_s) * scale,
                "y": mark["row"],
                "name": binned + mark["name"],
                "duration": busy + units.duration(time_s),
                "opacity": 0.15 + 0.85 * mark["busy_share"],
                "named": single and (whole or time_s > _NAMED_SHARE * width_s),
            }
        )
    # A window without events keeps its axis, so that it can be left again by dragging.
    blank = [{"x": None, "y": row, "named": False} for row in window.rows[:1]]
    return Chart("Timeline", key, _spec(window, whole), pd.DataFrame(records or blank))


def memory_chart(window: Window) -> Chart:
    across, scale = time_axis(window)
    marks = [
        plots.point(level["device"], level["time_s"] * scale, level[name], kind=kind)
        for level in window.memory
        for name, kind in (("allocated_bytes", "steps"), ("reserved_bytes", "dashed steps"))
        if level[name] is not None
    ]
    key = "Solid: allocated. Dashed: reserved by the allocator."
    if len(marks) == len(window.memory):
        key = "The change since profiling began: this trace records no totals."
    highest_bytes = max(level["allocated_bytes"] for level in window.memory)
    key += f" The highest here is {units.size(highest_bytes)}."
    colours = dict(zip(dict.fromkeys(mark["series"] for mark in marks), PALETTE, strict=False))
    axes = across, Axis("", unit="B", pixels=_LABEL_PIXELS)
    return plots.curves("Memory", key, axes, colours, marks, 300, legend=True)
