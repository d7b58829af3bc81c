"""From marks to Vega-Lite. A chart is one table of marks, with a layer for each kind of mark.

Specs are plain dictionaries, because Altair takes 150 ms to build a layered one. Names, labels and
tips go in the table or in a scale's domain, never in an expression, so any text is safe in them.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from perfcore.ui.charts.style import DASH, GREY, ORANGE, RED, Axis, Chart, Spec

# A mark has a `kind`, a position (`x`, `y`, `x2`, `y2`, `low`, `high`), a `series` that colours it,
# and optionally a `tip`, `label`, `group`, `opacity`, `size`, `shape` and `jitter`. Where it
# says what it is `about`, its tip is made of that and of its values on the axes.
Mark = dict[str, Any]
Tip = str | Mapping[str, object]

_CHARACTER_PIXELS, _SYMBOL_PIXELS, _AXIS_PIXELS = 7, 30, 75
_LONGEST_NAME_PIXELS = 340
_POINT_AREA = 55
_OWN_LOOKS = {"point": ("opacity", "size", "shape"), "text": (), "square": ()}  # by type of mark
_TIP = "tip: "  # starts the name of each column of a tooltip


def _layer(mark: str, channels: str, **look: Any) -> tuple[Spec, list[str]]:
    """A channel is `name` or `name=column`."""
    return {"type": mark, **look}, channels.split()


_CELL = {"width": {"band": 0.9}, "height": {"band": 0.85}}
_LINE = _layer("line", "x y color detail=group", strokeWidth=2)
_DASHED = _layer("line", "x y detail=group", strokeDash=DASH, strokeWidth=1.5)
_HOVER = _layer("square", "x y tooltip", size=250, opacity=0)
_STEPS = {"interpolate": "step-after", "strokeWidth": 1.5}
_POINT = "x y color tooltip"
_ABOVE_RULE = {"align": "left", "x": 4, "dy": -7}

# In drawing order. Layers are grey unless they say otherwise or their marks have a series.
_LAYERS = {
    "shaded": [
        _layer("rect", "x x2", color=RED, opacity=0.1),
        _layer("text", "x=x2 text=label", color=RED, align="right", dx=-4, y=10),
    ],
    "selected": [_layer("rule", "x", strokeWidth=7, opacity=0.25)],
    "boundary": [_layer("rule", "x tooltip", strokeDash=[2, 3], opacity=0.6)],
    "limit": [_layer("rule", "x color", opacity=0.6)],
    "room": [_layer("rule", "x", opacity=0)],
    "area": [_layer("area", "x y y2 color tooltip", interpolate="step")],
    # The extra pixel keeps the shortest bar visible.
    "bar": [_layer("bar", "x x2 y color tooltip", height={"band": 0.75}, x2Offset=1)],
    "column": [_layer("bar", "x y y2 color tooltip")],
    "cell": [
        _layer("rect", "x y color tooltip", **_CELL),
        _layer("text", "x y text=label tooltip", color="white", fontSize=12, fontWeight="bold"),
    ],
    "outline": [_layer("rect", "x y", **_CELL, filled=False, color=ORANGE, strokeWidth=3)],
    "noise": [_layer("rule", "x y y2", strokeWidth=5, opacity=0.3)],
    "tick": [_layer("tick", "x y tooltip", thickness=2, opacity=1)],
    "bound": [_DASHED, _HOVER],
    "roofline": [_DASHED],
    "ceiling": [_layer("line", "x y detail=group", strokeWidth=1.5)],
    "dotted": [_layer("line", "x y color", strokeDash=[2, 3], strokeWidth=2), _HOVER],
    "line": [_LINE, _HOVER],
    "steps": [_layer("line", "x y color", **_STEPS)],
    "dashed steps": [_layer("line", "x y color", **_STEPS, strokeDash=DASH)],
    "predicted": [_layer("area", "x y=low y2=high color", opacity=0.13), _LINE, _HOVER],
    "level": [_layer("rule", "y"), _layer("text", "y text=label", **_ABOVE_RULE)],
    "capacity": [
        _layer("rule", "y", color=RED, strokeWidth=1.5),
        _layer("text", "y text=label", color=RED, **_ABOVE_RULE),
    ],
    "spread": [_layer("rule", "x x2 y color", strokeWidth=2)],
    "ring": [
        _layer("point", _POINT, size=_POINT_AREA, opacity=0.9, strokeWidth=1.5, fill="transparent")
    ],
    "measured": [
        _layer("rule", "x y=low y2=high color"),
        _layer("point", _POINT, size=_POINT_AREA, opacity=1, filled=True),
    ],
    "cross": [_layer("text", _POINT, text="×", fontSize=22, color=RED)],
    "label right": [_layer("text", "x y color text=label", align="left", dx=8)],
    "label left": [_layer("text", "x y color text=label", align="right", dx=-6, dy=-12)],
    "label above": [_layer("text", "x y color text=label", dy=-8)],
    "label below": [_layer("text", "x y color text=label", dy=24)],
}


def position(axis: Axis, channel: str, values: Sequence[Any] = ()) -> Spec:
    """How `channel` (x or y) is encoded, but for its field."""
    guide: Spec = {"labelOverlap": True, "labelSeparation": 8, "labelFlush": False}
    scale: Spec = {"zero": axis.zero, "nice": axis.zero, "padding": 0 if axis.zero else 10}
    if axis.names:
        names = list(dict.fromkeys(values))
        numbered = not any(isinstance(name, str) for name in names)
        scale = {"domain": [*map(str, sorted(names) if numbered else names)]}
        guide |= {"labelOverlap": numbered, "labelSeparation": 2, "labelAngle": 0, "ticks": False}
        guide |= {"domain": False, "labelLimit": _LONGEST_NAME_PIXELS, "labelPadding": 5}
    elif axis.unit is None:
        guide |= {"format": axis.labels, "tickCount": 8}
    else:
        guide |= {"labelExpr": f"format(datum.value, '~s') + '{axis.unit}'", "tickCount": 8}
    if axis.log:
        whole = channel == "y" and not axis.ticks  # rounding out leaves at least two labels
        scale = {"type": "log", "base": axis.base, "nice": whole, "padding": 0 if whole else 14}
        guide["values"] = [float(axis.base) ** power for power in range(-18, 41)]
        guide["labelBound"] = False if whole else 12  # drops a label that the edge would cut
        del guide["tickCount"]
    if axis.ticks is not None:
        labels, places = json.dumps([*axis.ticks.values()]), [*axis.ticks]
        guide |= {"values": places, "labelExpr": f"{labels}[indexof({places}, datum.value)]"}
        guide.pop("tickCount", None)
    if axis.span:
        scale |= {"domain": list(axis.span), "nice": False, "zero": False}
    if axis.pixels:
        guide |= dict.fromkeys(("minExtent", "maxExtent", "labelLimit"), axis.pixels)
    # Vega-Lite copies a field's title into an expression, but not an axis's.
    guide["title"] = axis.title or None
    return {"type": "ordinal" if axis.names else "quantitative", "scale": scale, "axis": guide}


def by_series(looks: Mapping[str, str], legend: Spec | None = None) -> Spec:
    scale = {"domain": [*looks], "range": [*looks.values()]}
    return {"field": "series", "type": "nominal", "scale": scale, "legend": legend}


def legend_of(names: Sequence[str], indent_pixels: float = _AXIS_PIXELS) -> Spec:
    """A legend with as many columns as the chart's width on screen allows."""
    widths = [_SYMBOL_PIXELS + _CHARACTER_PIXELS * len(name) for name in names]
    room = f"(containerSize()[0] || width) - {indent_pixels}"
    columns = f"{room} > {sum(widths)} ? 0 : max(1, floor(({room}) / {max(widths, default=1)}))"
    look = {"symbolOpacity": 1, "symbolSize": 70, "offset": 6, "padding": 0, "labelLimit": 0}
    look |= {"labelFontSize": 12, "rowPadding": 3, "columnPadding": 12, "symbolStrokeWidth": 0}
    return {"orient": "bottom", "title": None, "columns": {"expr": columns}, **look}


def _legend_layer(colours: Mapping[str, str], shapes: Mapping[str, str], indent: float) -> Spec:
    """It draws no mark. A shape that belongs to no series is listed in grey."""
    names = list({**colours, **shapes})
    looks = {"fill": {name: colours.get(name, GREY) for name in names}}
    if shapes:
        looks["shape"] = {name: shapes.get(name, "circle") for name in names}
    # Vega-Lite merges the legends of one field or one domain, and the series' own is turned off.
    legend = legend_of(names, indent)
    encoding = {name: by_series(look, legend) | {"field": "entry"} for name, look in looks.items()}
    mark = {"type": "point" if shapes else "square", "filled": True}
    return {"transform": [{"filter": "false"}], "mark": mark, "encoding": encoding}


def _layers(kind: str, columns: Sequence[str], shared: Mapping[str, Spec]) -> Iterator[Spec]:
    """The layers of one kind of mark, less those that its marks have no `columns` for."""
    tips = [{"field": c, "title": c.removeprefix(_TIP)} for c in columns if c.startswith(_TIP)]
    tooltip = tips or ({"field": "tip"} if "tip" in columns else None)
    for layer in _LAYERS[kind]:
        mark, channels = layer
        fields = {name: column or name for name, _, column in (c.partition("=") for c in channels)}
        needed = {column for name, column in fields.items() if name in ("x", "y", "text")}
        if not needed <= {*columns} or (layer is _HOVER and not tooltip):
            continue
        encoding: Spec = {
            name: shared.get(name, {}) | {"field": column}
            for name, column in fields.items()
            if column in columns
        }
        if "color" in fields and "series" in columns:
            encoding["color"] = shared["color"]
        if "tooltip" in fields and tooltip:
            encoding["tooltip"] = tooltip
        looks = _OWN_LOOKS.get(mark["type"], ("opacity",))
        mark = mark | {name: {"expr": f"datum.{name}"} for name in looks if name in columns}
        if "jitter" in columns:
            scale = {"domain": [-0.25, 1.25]}
            encoding["yOffset"] = {"field": "jitter", "type": "quantitative", "scale": scale}
        only = [{"filter": f"datum.kind == '{kind}'"}]
        yield {"transform": only, "mark": {"color": GREY} | mark, "encoding": encoding}


def _tip(about: str, mark: Mark, across: Axis, up: Axis) -> str:
    if "x2" in mark:
        return f"{about}: {across.shown(mark['x2'] - mark['x'])}"
    place = f"{across.title} {across.shown(mark['x'])}".strip()
    return f"{about}: {up.shown(mark['y'])} ({place})"


def _record(mark: Mark, axes: Mapping[str, Axis], shapes: Mapping[str, str]) -> Mark:
    record = {name: value for name, value in mark.items() if value is not None and value != ""}
    if (about := record.pop("about", None)) and "y" in record:
        record["tip"] = _tip(about, record, axes["x"], axes["y"])
    if not isinstance(record.get("tip", ""), str):
        record |= {_TIP + name: str(value) for name, value in record.pop("tip").items()}
    if shapes:
        record["shape"] = shapes.get(mark.get("shape") or mark.get("series", ""), "circle")
    for channel, axis in axes.items():
        if channel in record and axis.names:
            record[channel] = str(record[channel])
        elif channel in record and axis.log and record[channel] <= 0:
            del record[channel]  # it would blank the whole chart
    return record


def draw(
    title: str,
    key: str,
    axes: tuple[Axis, Axis],
    colours: Mapping[str, str],
    marks: Sequence[Mark],
    height: int = 320,
    *,
    origin: str = "",
    shapes: Mapping[str, str] | None = None,
    legend: bool | None = None,
) -> Chart:
    """Any marks on two axes. `shapes` gives a point's shape by its `shape`, else by its series.

    The legend lists the series that are drawn, by default if there is more than one to tell apart.
    """
    shapes, by_channel = shapes or {}, dict(zip("xy", axes, strict=True))
    records = [_record(mark, by_channel, shapes) for mark in marks]
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        columns[record["kind"]] |= dict.fromkeys(record)
    shared = {"color": by_series({**colours, "": GREY})} | {
        channel: position(axis, channel, [m[channel] for m in marks if m.get(channel) is not None])
        for channel, axis in by_channel.items()
    }
    kinds = sorted(columns, key=[*_LAYERS].index)
    layers = [layer for kind in kinds for layer in _layers(kind, [*columns[kind]], shared)]
    drawn = {mark.get(name) for mark in marks for name in ("series", "shape")}
    listed = [{n: look for n, look in each.items() if n in drawn} for each in (colours, shapes)]
    if any(listed) and (len(colours) > 1 if legend is None else legend):
        names = shared["y"]["scale"]["domain"] if axes[1].names else []
        longest = _CHARACTER_PIXELS * max(map(len, names), default=0)
        indent = max(_AXIS_PIXELS, axes[1].pixels, min(longest, _LONGEST_NAME_PIXELS) + 20)
        layers.append(_legend_layer(listed[0], listed[1], indent))
    usual = {"series": "", "opacity": 1.0, "size": _POINT_AREA}
    records = [usual | record for record in records]
    every = dict.fromkeys(["kind", "series", "x", "y", *(n for c in columns.values() for n in c)])
    data = pd.DataFrame(records, columns=[*every])
    return Chart(title, key, {"layer": layers, "height": height}, data, origin)
