"""The main chart: roofline, prediction and measurement along one axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.experiments.readings import Reading
from perfcore.experiments.sweeps import Sweep
from perfcore.ui.charts import plots
from perfcore.ui.charts.plots import Mark
from perfcore.ui.charts.style import SHAPES, Axis, Chart, row_tooltip, variant_colours


@dataclass(frozen=True)
class Metric:
    title: str
    axis: Axis
    of_time: Callable[[Row, float], float] | None  # None for memory, which is not a time
    reading: Reading | None = None  # where it is measured apart from the time


@dataclass(frozen=True)
class Bands:
    """Classes of points, told apart by shape. Colour always means the variant."""

    names: Sequence[str]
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


def _time_marks(row: Row, of_time: Callable[[Row, float], float]) -> Iterator[Mark]:
    def mark(kind: str, *times_s: float | None) -> Mark:
        values = [of_time(row, time_s) for time_s in times_s if time_s]
        return {"kind": kind, "y": values[0], "low": min(values), "high": max(values)}

    if row.roofline_s:
        yield mark("roofline", row.roofline_s) | {"group": row.variant}
    if prediction := row.prediction:
        yield mark("predicted", prediction.time_s, prediction.low_s, prediction.high_s)
    if row.measurement and row.time_s:
        yield mark("measured", row.time_s, row.measurement.time_low_s, row.measurement.time_high_s)
    if row.status == "out_of_memory" and row.roofline_s:
        yield mark("cross", row.roofline_s)  # where the result would have been


def _marks(row: Row, metric: Metric, x: int) -> Iterator[Mark]:
    tip = row_tooltip(row, f"{x:,}")
    if metric.of_time:
        yield from (mark | {"tip": tip} for mark in _time_marks(row, metric.of_time))
        return
    figures: dict[str, float | None]
    if reading := metric.reading:
        figures = {"predicted": reading.predicted(row), "measured": reading.measured(row)}
    else:
        figures = {"predicted": row.predicted_memory_bytes, "measured": row.peak_memory_bytes}
    shown, scale = (reading.shown, reading.scale) if reading else (units.size, 1)
    tip = {"variant": row.variant, "at": tip["at"]}
    tip |= {kind: shown(y) if y else units.UNKNOWN for kind, y in figures.items()}
    yield from ({"kind": kind, "y": scale * y, "tip": tip} for kind, y in figures.items() if y)
    if row.status == "out_of_memory" and not reading:
        tip = tip | {"measured": "out of memory"}
        yield {"kind": "cross", "y": row.cost.memory_bytes, "tip": tip}


def _key(kinds: set[str], boundary: str) -> str:
    meanings = {
        "measured": "Points: measured.",
        "predicted": "Lines and hollow points: predicted."
        if "ring" in kinds
        else "Lines: predicted.",
        "range": "Bands: 90%.",
        "nominal": "Bands: nominal range.",
        "roofline": "Dashed: roofline.",
        "boundary": f"Dotted: {boundary}.",
        "cross": "×: no memory.",
    }
    return " ".join(text for kind, text in meanings.items() if kind in kinds)


def sweep_chart(
    rows: Sequence[Row],
    sweep: Sweep,
    x_axis: Axis,
    metric: Metric,
    *,
    bands: Bands | None = None,
    boundaries: Mapping[int, str] | None = None,
    colours: Mapping[str, str] | None = None,
    height: int = 410,
) -> Chart:
    """The lines join the sweep's own sizes and the selected one. Any other size is predicted by a
    hollow point, since joining misaligned sizes to their neighbours would draw a saw."""
    rows = [row for row in rows if row.status != "unsupported"]
    selected = sweep.position(sweep.focus)
    on_line, edges = {*sweep.values, selected}, boundaries or {}
    marks = [plots.selected(selected)]
    marks += [{"kind": "boundary", "x": x, "tip": f"{what} from {x}"} for x, what in edges.items()]
    for row in rows:
        x = sweep.position(row.case.params)
        for mark in _marks(row, metric, x):
            if x not in on_line and mark["kind"] == "roofline":
                continue
            if x not in on_line and mark["kind"] == "predicted":
                mark["kind"] = "ring"
            if bands and mark["kind"] in ("ring", "measured"):
                mark["shape"] = bands.of(row)
            marks.append(mark | {"x": x, "series": row.variant})
    if rows and not (metric.of_time or metric.reading):
        usable_bytes = rows[0].case.device.capacity_bytes
        marks.append(plots.capacity(usable_bytes, f"{units.size(usable_bytes)} usable"))
    kinds = {mark["kind"] for mark in marks}
    if metric.of_time:
        kinds |= {"range" for row in rows if row.modelled and row.prediction}
        kinds |= {"nominal" for row in rows if row.by_terms}
    variants = list(dict.fromkeys(row.variant for row in rows))
    return plots.curves(
        metric.title,
        _key(kinds, next(iter(edges.values()), "")),
        (replace(x_axis, zero=False), metric.axis),
        colours or variant_colours(variants),
        marks,
        height,
        shapes=dict(zip(bands.names if bands else variants, cycle(SHAPES))),
        legend=True,
    )
