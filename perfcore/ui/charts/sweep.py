"""The main chart: roofline, prediction and measurement along one axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore import units
from perfcore.analysis.rows import Row, capacity_bytes
from perfcore.experiments.readings import Reading
from perfcore.experiments.sweeps import Sweep
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import DASH, GREY, RED, Axis, Chart, Spec, marks

_COLUMNS = ["kind", "x", "y", "low", "high", "band", "label", "variant", "at"]
_COLUMNS += ["measured", "predicted", "roofline"]
_SHAPES: tuple[str, ...] = ("circle", "diamond", "square", "triangle-up", "triangle-down", "cross")
_SHAPES += ("triangle-left", "triangle-right")


@dataclass(frozen=True)
class Metric:
    title: str
    axis: Axis
    of_time: Callable[[Row, float], float] | None  # None for memory, which is not a time
    reading: Reading | None = None  # where it is measured apart from the time


@dataclass(frozen=True)
class Bands:
    """Colours for the points other than their variant's."""

    title: str
    colours: tuple[tuple[str, str], ...]
    of: Callable[[Row], str]


TIME = Metric("Time per call", Axis("Time", log=True, unit="s"), lambda row, time_s: time_s)
RATE = Metric("Arithmetic rate", Axis("TFLOP/s"), lambda row, s: row.cost.flops / s / 1e12)
BANDWIDTH = Metric(
    "Achieved bandwidth", Axis("GB/s"), lambda row, s: row.cost.traffic_bytes / s / 1e9
)
MEMORY = Metric("Peak memory", Axis("Beyond the inputs", log=True, unit="B"), None)


def metric_of(reading: Reading) -> Metric:
    axis = Axis(reading.axis, log=bool(reading.log_format), labels=reading.log_format or ",~f")
    if reading.taken or not (of_time := reading.of_time):
        return Metric(reading.title, axis, None, reading)
    return Metric(reading.title, axis, lambda row, time_s: reading.scale * of_time(row, time_s))


@lru_cache(maxsize=128)
def _spec(
    x_axis: Axis,
    y_axis: Axis,
    variants: tuple[str, ...],
    own_colours: tuple[str, ...],
    bands: Bands | None,
    height: int,
) -> Spec:
    x, y = x_axis.encode(alt.X, "x", zero=False), y_axis.encode(alt.Y, "y")
    colour, tooltip = charts.variant_colour(variants), charts.ROW_TOOLTIP
    if own_colours:
        colour = charts.colour_by("variant", variants, own_colours)
    shape = alt.Shape("variant:N", title=None, legend=charts.LEGEND).scale(
        domain=variants, range=_SHAPES[: len(variants)]
    )
    points = (
        marks("measured").mark_point(size=55, opacity=1, filled=True).encode(x, y, colour, shape)
    )
    if bands:
        names, colours = zip(*bands.colours, strict=True)
        fill = alt.Fill("band:N", title=bands.title, legend=charts.LEGEND).scale(
            domain=names, range=colours
        )
        points = marks("measured").mark_point(size=60, opacity=1, strokeWidth=1.2)
        points = points.encode(x, y, colour, shape, fill)
    low, high = y_axis.encode(alt.Y, "low"), alt.Y2("high:Q")
    top = alt.value(0)
    return charts.to_spec(
        [
            marks("boundary").mark_rule(color=GREY, strokeDash=[1, 3]).encode(x, tooltip="label:N"),
            marks("selected").mark_rule(color=GREY, strokeWidth=7, opacity=0.25).encode(x),
            marks("predicted").mark_area(opacity=0.13).encode(x, low, high, colour),
            marks("roofline")
            .mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5)
            .encode(x, y, detail="variant:N"),
            marks("predicted").mark_line(strokeWidth=1.8).encode(x, y, colour),
            marks("limit").mark_rule(color=RED).encode(y),
            marks("limit")
            .mark_text(color=RED, align="left", dx=4, dy=-7)
            .encode(y, x=top, text="label:N"),
            marks("measured").mark_rule().encode(x, low, high, colour),
            points.encode(tooltip=tooltip),
            marks("failure")
            .mark_text(fontSize=20, fontWeight="bold")
            .encode(x, y, colour, text="label:N", tooltip=tooltip),
        ],
        height,
    )


def _time_marks(row: Row, of_time: Callable[[Row, float], float]) -> Iterator[dict[str, Any]]:
    def mark(kind: str, *times_s: float | None) -> dict[str, Any]:
        values = [of_time(row, time_s) for time_s in times_s if time_s]
        return {"kind": kind, "y": values[0], "low": min(values), "high": max(values)}

    if row.roofline_s and row.status != "unsupported":
        yield mark("roofline", row.roofline_s)
    if prediction := row.prediction:
        yield mark("predicted", prediction.time_s, prediction.low_s, prediction.high_s)
    if row.measurement and row.time_s:
        yield mark("measured", row.time_s, row.measurement.time_low_s, row.measurement.time_high_s)


def _memory_marks(row: Row) -> Iterator[dict[str, Any]]:
    if row.predicted_memory_bytes:
        yield {"kind": "predicted", "y": row.predicted_memory_bytes}
    if row.peak_memory_bytes:
        yield {"kind": "measured", "y": row.peak_memory_bytes}


def _reading_marks(row: Row, reading: Reading) -> Iterator[dict[str, Any]]:
    figures = {"predicted": reading.predicted(row), "measured": reading.measured(row)}
    texts = {kind: reading.shown(y) if y else units.UNKNOWN for kind, y in figures.items()}
    for kind, y in figures.items():
        if y:
            yield {"kind": kind, "y": reading.scale * y, "roofline": units.UNKNOWN} | texts


def _marks(row: Row, metric: Metric) -> Iterator[dict[str, Any]]:
    if metric.reading:
        return _reading_marks(row, metric.reading)
    return _time_marks(row, metric.of_time) if metric.of_time else _memory_marks(row)


def _failure_mark(row: Row, metric: Metric) -> Iterator[dict[str, Any]]:
    """Running out of memory, drawn where the result would have been."""
    if row.status != "out_of_memory" or metric.reading:
        return
    if metric.of_time is None:
        y: float | None = row.cost.memory_bytes
    else:
        y = row.roofline_s and metric.of_time(row, row.roofline_s)
    if y:
        yield {"kind": "failure", "y": y, "label": "×"}


def _key(kinds: set[str]) -> str:
    meanings = {
        "measured": "Points: measured.",
        "predicted": "Lines: predicted.",
        "range": "Bands: 90%.",
        "nominal": "Bands: nominal range.",
        "roofline": "Dashed: roofline.",
        "boundary": "Dotted: a new wave.",
        "failure": "×: no memory.",
    }
    return " ".join(text for kind, text in meanings.items() if kind in kinds)


def sweep_chart(
    rows: Sequence[Row],
    sweep: Sweep,
    x_axis: Axis,
    metric: Metric,
    *,
    bands: Bands | None = None,
    boundaries: Sequence[int] = (),
    colours: Mapping[str, str] | None = None,
    height: int = 390,
) -> Chart:
    selected = sweep.position(sweep.focus)
    on_line = {*sweep.values, *sweep.span}
    records: list[dict[str, Any]] = [{"kind": "selected", "x": selected}]
    records += [{"kind": "boundary", "x": x, "label": f"a new wave from {x}"} for x in boundaries]
    for row in rows:
        x = sweep.position(row.case.params)
        for mark in (*_marks(row, metric), *_failure_mark(row, metric)):
            if mark["kind"] in ("measured", "failure"):
                mark = charts.row_tooltip(row, f"{x:,}") | mark | {"band": bands and bands.of(row)}
                if metric is MEMORY:
                    mark["predicted"] = units.size(row.predicted_memory_bytes)
                    mark["measured"] = (
                        units.size(row.peak_memory_bytes) if row.time_s else mark["measured"]
                    )
                    mark["roofline"] = units.UNKNOWN
            elif x not in on_line:
                continue
            records.append(mark | {"x": x, "variant": row.variant})
    if metric is MEMORY and rows:
        usable_bytes = capacity_bytes(rows[0].case.device)
        records.append(
            {"kind": "limit", "y": usable_bytes, "label": f"{units.size(usable_bytes)} usable"}
        )
    variants = tuple(dict.fromkeys(row.variant for row in rows if row.status != "unsupported"))
    kinds = {record["kind"] for record in records}
    kinds |= (
        {"range"} if metric.of_time and any(row.card and row.prediction for row in rows) else set()
    )
    kinds |= {"nominal"} if metric.of_time and any(row.by_terms for row in rows) else set()
    own_colours = tuple(colours[name] for name in variants) if colours else ()
    bands = bands if "measured" in kinds else None
    spec = _spec(x_axis, metric.axis, variants, own_colours, bands, height)
    return Chart(metric.title, _key(kinds), spec, pd.DataFrame(records, columns=_COLUMNS))
