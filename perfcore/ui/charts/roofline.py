"""The log-log roofline, with a roof per dtype and every result beneath it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.roofline import attainable_flops_per_s, ridge_flops_per_byte
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.working_set import L2_TERM, in_l2
from perfcore.sources import Source
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import DASH, GREY, WIDE_PALETTE, Axis, Chart, Spec, marks

_MOST_POINTS = 4000
_INTENSITY_SPAN = (0.05, 20_000.0)
_ROOF = "#5b8db8"
_SHAPES = ("circle", "triangle", "square")
_COLUMNS = 6
_LEGEND = alt.Legend(orient="bottom", columns=_COLUMNS, symbolOpacity=1, symbolSize=70, offset=6)


@lru_cache(maxsize=32)
def _spec(drawn: tuple[str, ...]) -> Spec:
    x = Axis("Arithmetic intensity (FLOP per byte)", log=True).encode(alt.X, "x")
    y = Axis("FLOP/s", log=True, unit="").encode(alt.Y, "y")
    roof = {"detail": "label:N", "opacity": alt.Opacity("weight:Q", scale=None)}
    colour = charts.colour_by("experiment", drawn, WIDE_PALETTE).legend(_LEGEND)
    # There are more experiments than colours.
    shapes = [_SHAPES[place // len(WIDE_PALETTE) % len(_SHAPES)] for place in range(len(drawn))]
    scale = alt.Scale(domain=list(drawn), range=shapes)
    shape = alt.Shape("experiment:N", scale=scale, legend=_LEGEND, title=None)
    return charts.to_spec(
        [
            marks("selected").mark_rule(color=GREY, strokeWidth=7, opacity=0.25).encode(x),
            marks("datasheet")
            .mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5)
            .encode(x, y, **roof),
            marks("attained").mark_line(color=_ROOF, strokeWidth=2).encode(x, y, **roof),
            marks("cache").mark_line(color=_ROOF, strokeDash=[2, 3]).encode(x, y),
            marks("label").mark_text(color=GREY, align="left", dx=6).encode(x, y, text="label:N"),
            marks("result")
            .mark_point(size=34, opacity=0.75, filled=True)
            .encode(x, y, colour, shape, tooltip=["experiment:N", *charts.ROW_TOOLTIP]),
        ],
        height=420 + 30 * ceil_div(len(drawn), _COLUMNS),  # the legend takes its rows from it
    )


def roofs(
    kind: str, peaks: Mapping[str, float], bandwidth: float, dtype: str, span: tuple[float, float]
) -> list[dict[str, Any]]:
    return [
        {
            "kind": kind,
            "label": name,
            "weight": 1.0 if name == dtype else 0.3,
            "x": x,
            "y": attainable_flops_per_s(x, peak, bandwidth),
        }
        for name, peak in peaks.items()
        for x in (span[0], ridge_flops_per_byte(peak, bandwidth), span[1])
    ]


def l2_roof(source: Source, peak: float | None, span: tuple[float, float]) -> list[dict[str, Any]]:
    """The slope for data that stay in L2, at the working-set experiment's rate."""
    if not (peak and source.device.is_gpu):
        return []
    (row,) = source.predict([in_l2(source.device)])
    priced = next((each for each in row.priced if each.term.name == L2_TERM), None)
    if priced is None or (ridge := peak * priced.each_s) <= span[0]:
        return []
    key = f"Dotted: L2, {priced.origin}."
    return [
        {"kind": "cache", "x": x, "y": x / priced.each_s, "label": key} for x in (span[0], ridge)
    ]


def roof_labels(peaks: Mapping[str, float], x: float) -> list[dict[str, Any]]:
    """One label for roofs that are too close to tell apart."""
    labels: list[dict[str, Any]] = []
    for name, peak in sorted(peaks.items(), key=lambda item: item[1]):
        if labels and peak < 1.3 * labels[-1]["y"]:
            labels[-1]["label"] += f", {name}"
        else:
            labels.append({"kind": "label", "label": name, "x": x, "y": peak})
    return labels


def roofline_chart(source: Source, rows: Sequence[Row], dtype: str, intensity: float) -> Chart:
    records: list[dict[str, Any]] = [
        charts.row_tooltip(row, " ".join(f"{k}={v}" for k, v in row.case.params.items()))
        | {"kind": "result", "experiment": row.experiment.name}
        | {"x": row.cost.intensity_flops_per_byte, "y": row.cost.flops / row.time_s}
        for row in rows[-_MOST_POINTS:]
        if row.time_s
    ]
    keys = ["Points: measured."] if records else []
    keys += [f"(The last {_MOST_POINTS:,}.)"] if len(rows) > _MOST_POINTS else []
    records.append({"kind": "selected", "x": intensity, "y": None})
    reach = [*_INTENSITY_SPAN, *(record["x"] for record in records)]
    span = min(reach), max(reach)
    ceilings, sheet = source.ceilings(), source.sheet
    if ceilings and ceilings.origin != "datasheet":
        records += roofs(
            "attained", ceilings.peak_flops_per_s, ceilings.bandwidth_bytes_per_s, dtype, span
        )
        keys.append(f"Solid: {ceilings.origin} ceilings.")
    if sheet:
        records += roofs(
            "datasheet", sheet.peak_flops_per_s, sheet.bandwidth_bytes_per_s, dtype, span
        )
        keys.append("Dashed: dense datasheet.")
    if top := sheet or ceilings:
        records += roof_labels(top.peak_flops_per_s, span[1])
    if ceilings and (cached := l2_roof(source, ceilings.peak_flops_per_s.get(dtype), span)):
        records += cached
        keys.append(cached[0]["label"])
    drawn = tuple(name for name in EXPERIMENTS if any(row.experiment.name == name for row in rows))
    return Chart("Roofline", " ".join(keys), _spec(drawn), pd.DataFrame(records))
