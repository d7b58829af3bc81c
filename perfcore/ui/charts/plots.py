"""The planning pages' two general charts: curves, and stacked bars. Nothing on them is measured,
so neither draws the filled points that mean a measurement elsewhere."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import (
    BLUE,
    DASH,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    Axis,
    Chart,
    Spec,
    marks,
)

Mark = dict[str, Any]

PART_COLOURS = {"memory": BLUE, "compute": ORANGE, "launch": PURPLE, "link": GREEN}
_LABEL_ROOM = 1.15  # how far the axis runs past the longest bar


def point(series: str, x: float, y: float | None, tip: str, kind: str = "line") -> Mark:
    """`kind` is line, dotted or bound."""
    return {"kind": kind, "series": series, "x": x, "y": y, "tip": tip}


def selected(x: float) -> Mark:
    return {"kind": "selected", "x": x}


def limit(series: str, x: float) -> Mark:
    return {"kind": "limit", "series": series, "x": x}


def level(y: float, label: str) -> Mark:
    return {"kind": "level", "y": y, "tip": label}


def cross(x: float, y: float, tip: str) -> Mark:
    return {"kind": "cross", "x": x, "y": y, "tip": tip}


def shaded(start: float, stop: float, label: str) -> Mark:
    return {"kind": "shaded", "x": start, "x2": stop, "tip": label}


def _by_series(colours: tuple[tuple[str, str], ...]) -> alt.Color:
    return charts.colour_by("series", [name for name, _ in colours], [c for _, c in colours])


@lru_cache(maxsize=64)
def _curves_spec(across: Axis, up: Axis, colours: tuple[tuple[str, str], ...], height: int) -> Spec:
    x, y = across.encode(alt.X, "x"), up.encode(alt.Y, "y")
    colour = _by_series(colours)
    colour = colour if len(colours) > 1 else colour.legend(None)
    tip = alt.Tooltip("tip:N")
    return charts.to_spec(
        [
            marks("shaded").mark_rect(color=RED, opacity=0.1).encode(x, x2="x2:Q"),
            marks("shaded")
            .mark_text(color=RED, align="right", baseline="top", dx=-4, dy=4)
            .encode(across.encode(alt.X, "x2"), y=alt.value(0), text="tip:N"),
            marks("selected").mark_rule(color=GREY, strokeWidth=7, opacity=0.25).encode(x),
            marks("limit").mark_rule(opacity=0.5).encode(x, colour),
            marks("bound").mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5).encode(x, y),
            marks("dotted").mark_line(strokeDash=[2, 3], strokeWidth=2).encode(x, y, colour),
            marks("line").mark_line(strokeWidth=2).encode(x, y, colour),
            marks("level").mark_rule(color=GREY).encode(y),
            marks("level")
            .mark_text(color=GREY, align="left", dx=4, dy=-7)
            .encode(y, x=alt.value(0), text="tip:N"),
            marks("cross").mark_text(text="×", fontSize=22, color=RED).encode(x, y),
            alt.Chart()
            .transform_filter("isValid(datum.x) && isValid(datum.y)")
            .mark_square(size=250, opacity=0)
            .encode(x, y, tooltip=tip),
        ],
        height,
    )


def curves(
    title: str,
    key: str,
    axes: tuple[Axis, Axis],
    colours: Mapping[str, str],
    rows: Sequence[Mark],
    height: int = 320,
) -> Chart:
    spec = _curves_spec(*axes, tuple(colours.items()), height)
    return Chart(title, key, spec, pd.DataFrame(rows, columns=[*point("", 0, 0, ""), "x2"]))


def stack(row: str, parts: Mapping[str, float], tips: Mapping[str, str], label: str) -> list[Mark]:
    """One bar, with `label` at its end."""
    pieces, start = [], 0.0
    for name, size in parts.items():
        if size:
            piece = {"series": name, "x": start, "x2": start + size, "tip": f"{name}: {tips[name]}"}
            pieces.append({"kind": "bar", "row": row, **piece})
            start += size
    return [*pieces, {"kind": "label", "row": row, "x": start, "tip": label}]


def bound(row: str, x: float) -> Mark:
    return {"kind": "bound", "row": row, "x": x}


@lru_cache(maxsize=64)
def _bars_spec(across: Axis, colours: tuple[tuple[str, str], ...]) -> Spec:
    x = across.encode(alt.X, "x")
    rows = alt.Axis(labelLimit=220, labelOverlap=False, labelFlush=False, ticks=False, domain=False)
    y = alt.Y("row:N", title=None, sort=alt.EncodingSortField("order", op="min"), axis=rows)
    colour = _by_series(colours)
    return charts.to_spec(
        [
            marks("bar")
            .mark_bar(height=alt.RelativeBandSize(0.7))
            .encode(x, y, colour, x2="x2:Q", tooltip=alt.Tooltip("tip:N")),
            marks("bound").mark_tick(color=GREY, thickness=2, opacity=1).encode(x, y),
            marks("end").mark_rule(opacity=0).encode(x),
            marks("label").mark_text(color=GREY, align="left", dx=5).encode(x, y, text="tip:N"),
        ],
        height=0,
    )


def bars(
    title: str,
    key: str,
    axis: Axis,
    colours: Mapping[str, str],
    rows: Sequence[Mark],
    row_height: int = 20,
) -> Chart:
    """Bars stand in the order in which their rows come."""
    end = {"kind": "end", "row": rows[0]["row"], "x": _LABEL_ROOM * max(row["x"] for row in rows)}
    data = pd.DataFrame([*rows, end])
    data["order"] = pd.factorize(data["row"])[0]
    drawn = {row.get("series") for row in rows}
    spec = _bars_spec(axis, tuple(pair for pair in colours.items() if pair[0] in drawn))
    return Chart(title, key, spec | {"height": 150 + row_height * data["row"].nunique()}, data)
