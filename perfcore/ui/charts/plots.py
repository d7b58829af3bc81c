"""The marks that pages draw, and the charts made of them: curves, bars and grids.

A filled point always means a measurement. Predictions are lines, bars and rings. Any mark takes
`opacity`, and a point also takes `size` (its area in pixels), `shape` and `jitter` (0 to 1).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from perfcore import units
from perfcore.ui.charts import layers
from perfcore.ui.charts.layers import Tip
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, Axis, Chart

Mark = layers.Mark
Place = float | str  # a name, on an axis of names

PART_COLOURS = {"memory": BLUE, "compute": ORANGE, "launch": PURPLE, "link": GREEN}
ROWS, SECONDS, BYTES = Axis("", names=True), Axis("", unit="s"), Axis("", unit="B")
_ROOM_PER_CHARACTER = 0.02  # of the longest bar, for the label at its end
_LONGEST_ROW_NAME = 56

curves = layers.draw


def point(
    series: str, x: Place, y: Place | None, tip: Tip = "", kind: str = "line", **look: Any
) -> Mark:
    """`kind` is a line (line, dotted, bound) or a single point (measured, ring, cross, tick)."""
    return {"kind": kind, "series": series, "x": x, "y": y, "tip": tip, **look}


def line(
    series: str, points: Iterable[tuple[float, float]], kind: str = "line", about: str = ""
) -> list[Mark]:
    """Its tooltips say what it is `about`, by default its series, in the units of the axes."""
    return [point(series, x, y, kind=kind, about=about or series) for x, y in points]


def label(
    x: Place,
    y: Place,
    text: str,
    series: str = "",
    side: Literal["right", "left", "above", "below"] = "right",
) -> Mark:
    return point(series, x, y, kind=f"label {side}", label=text)


def selected(x: float) -> Mark:
    return {"kind": "selected", "x": x}


def limit(series: str, x: float) -> Mark:
    """An upright rule, grey without a series."""
    return {"kind": "limit", "series": series, "x": x}


def level(y: float, text: str = "") -> Mark:
    return {"kind": "level", "y": y, "label": text}


def capacity(y: float, text: str = "") -> Mark:
    """A level in red, which must not be passed."""
    return {"kind": "capacity", "y": y, "label": text}


def cross(x: float, y: float, tip: Tip, series: str = "") -> Mark:
    return point(series, x, y, tip, "cross")


def shaded(start: float, stop: float, text: str) -> Mark:
    return {"kind": "shaded", "x": start, "x2": stop, "label": text}


def noise(x: float, low: float, high: float) -> Mark:
    return point("", x, low, kind="noise", y2=high)


def bound(row: str, x: float) -> Mark:
    """A grey tick across a bar."""
    return point("", x, row, kind="tick")


def span(series: str, row: Place, start: float, stop: float, tip: Tip, **look: Any) -> Mark:
    """A bar that lies anywhere in its row."""
    return point(series, min(start, stop), row, tip, "bar", x2=max(start, stop), **look)


def cell(series: str, x: Place, y: Place, text: str = "", tip: Tip = "", **look: Any) -> Mark:
    return point(series, x, y, tip, "cell", label=text, **look)


def outline(x: Place, y: Place) -> Mark:
    return point("", x, y, kind="outline")


def _piled(parts: Mapping[str, float]) -> Iterator[tuple[str, float, float]]:
    start = 0.0
    for name, size in parts.items():
        yield name, start, start + size
        start += size


def column(
    x: Place, parts: Mapping[str, float], tips: Mapping[str, Tip], kind: str = "column", **look: Any
) -> list[Mark]:
    """One upright bar of several parts, or with `kind="area"`, one step of a stacked area."""
    return [
        point(name, x, stop, tips[name], kind, y2=start, **look)
        for name, start, stop in _piled(parts)
    ]


def bars(
    title: str,
    key: str,
    axis: Axis,
    colours: Mapping[str, str],
    marks: Sequence[Mark],
    row_height: int = 20,
    *,
    legend: bool = True,
    shapes: Mapping[str, str] | None = None,
) -> Chart:
    """Bars or points in named rows, which stand in the order in which they come."""
    ends = [
        mark["x"] * (1 + _ROOM_PER_CHARACTER * len(mark["label"]))
        for mark in marks
        if mark.get("label")
    ]
    room = [{"kind": "room", "x": max(ends)}] if ends else []
    rows = {mark["y"] for mark in marks if "y" in mark}
    height = (150 if legend else 130) + row_height * len(rows)
    marks = [*marks, *room]
    return curves(title, key, (axis, ROWS), colours, marks, height, legend=legend, shapes=shapes)


def stacked_bars(
    title: str,
    key: str,
    axis: Axis,
    colours: Mapping[str, str],
    rows: Iterable[tuple[str, Mapping[str, float]]],
    row_height: int = 22,
    *,
    total_text: Callable[[float], str] | None = None,
    more: Iterable[Mark] = (),
) -> Chart:
    """Each row is a name, which may repeat, and the sizes of its parts. Its total ends its bar."""
    marks, taken = [], set()
    for name, parts in rows:
        row = units.clipped(name, _LONGEST_ROW_NAME)
        while row in taken:
            row += "\N{ZERO WIDTH SPACE}"
        taken.add(row)
        marks += [
            span(part, row, start, stop, "", about=f"{name}, {part}")
            for part, start, stop in _piled(parts)
            if start != stop
        ]
        total = sum(parts.values())
        marks.append(label(max(0, total), row, (total_text or axis.shown)(total)))
    return bars(title, key, axis, colours, [*marks, *more], row_height)


def grid(
    title: str,
    key: str,
    axis_titles: tuple[str | None, str],
    colours: Mapping[str, str],
    cells: Sequence[Mark],
    height: int = 330,
    *,
    origin: str = "",
) -> Chart:
    """Cells in columns and rows. With `None` for their title, the columns are not labelled."""
    across, down = (Axis(text or "", names=True) for text in axis_titles)
    across = replace(across, ticks={}) if axis_titles[0] is None else across
    return curves(title, key, (across, down), colours, cells, height, origin=origin)
