"""The Roofline tab: operators ranked by the time above their bound."""

from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.hardware import catalogue
from perfcore.traces import wording
from perfcore.traces.model import Record
from perfcore.traces.report import Report
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.roofline import roof_labels, roofs
from perfcore.ui.charts.style import DASH, GREY, ORANGE, PALETTE, Axis, Chart, Spec, marks
from perfcore.ui.frame import blocks
from perfcore.ui.trace.bars import bar_chart
from perfcore.ui.trace.sheet import Sheet, search_box

_FAMILIES = (
    "matmul",
    "attention",
    "pointwise",
    "convolution",
    "softmax",
    "norm",
    "reduction",
    "compiled",
)
_COLOURS = (*PALETTE, "#c9a227", "#17a2b8", "#a0714f")
_MOST_POINTS = 2000
_LEAST_SHARE = 0.005  # of the largest point; smaller ones would only stretch the axes
_RANKED = 12
_FORMULA = """bound = max(FLOPs / peak, bytes / bandwidth), from the dense datasheet
recoverable = self GPU time − calls × bound
bytes = every input read once and every output written once

matmul       2 · M · N · K
convolution  2 · outputs · input channels per group · filter size, for each pass
attention    4 · batch · heads · queries · keys · head size; half if causal; 2.5× backward
others       one FLOP per element, so their traffic sets the bound"""


@cache
def _spec(families: tuple[str, ...]) -> Spec:
    x = Axis("Arithmetic intensity (FLOP per byte)", log=True).encode(alt.X, "x")
    y = Axis("FLOP/s", log=True, unit="").encode(alt.Y, "y")
    colour = charts.colour_by("family", families, [_COLOURS[_FAMILIES.index(f)] for f in families])
    size = alt.Size("time_s:Q", legend=None).scale(range=[15, 700])
    tooltip = [f"{name}:N" for name in ("name", "shapes", "calls", "time", "roofline")]
    return charts.to_spec(
        [
            marks("datasheet")
            .mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5)
            .encode(x, y, detail="label:N"),
            marks("label").mark_text(color=GREY, align="left", dx=6).encode(x, y, text="label:N"),
            marks("operator").mark_circle(opacity=0.7).encode(x, y, colour, size, tooltip=tooltip),
        ],
        height=430,
    )


def _scatter(report: Report, rows: list[Record]) -> Chart:
    least_s = _LEAST_SHARE * max(row["self_gpu_s"] for row in rows)
    rows = [row for row in rows if row["self_gpu_s"] >= least_s][:_MOST_POINTS]
    records: list[Record] = [
        {name: row[name] for name in ("name", "shapes", "calls", "family")}
        | {
            "kind": "operator",
            "x": row["flops"] / row["traffic_bytes"],
            "y": row["rate_flops_per_s"],
        }
        | {"time_s": row["self_gpu_s"], "time": units.duration(row["self_gpu_s"])}
        | {"roofline": units.duration(row["roofline_s"])}
        for row in rows
    ]
    key = "A point for each operator and shape, sized by its time; the very smallest are left out."
    if report.gpu:
        card = catalogue.by_key(report.gpu)
        peaks = {row["dtype"]: card.peak_flops_per_s[row["dtype"]] for row in rows}
        reach = [0.05, 2000, *(record["x"] for record in records)]
        span = min(reach), 1.5 * max(reach)
        records += roofs("datasheet", peaks, card.bandwidth_bytes_per_s, "", span)
        records += roof_labels(peaks, span[1])
        key += f" Dashed: the {card.label}'s dense datasheet."
    families = tuple(family for family in _FAMILIES if any(r["family"] == family for r in rows))
    return Chart("Operators on the roofline", key, _spec(families), pd.DataFrame(records))


def _ranking(rows: list[Record]) -> Chart:
    bars = [
        (
            f"{row['name'].removeprefix('aten::')} {row['shapes']}",
            [row["recoverable_s"], row["self_gpu_s"] - row["recoverable_s"]],
        )
        for row in rows[:_RANKED]
    ]
    parts = {"recoverable": ORANGE, "roofline bound": GREY}
    key = "The whole bar is the time in the trace."
    return bar_chart("Most recoverable time", key, parts, bars, "Self GPU time of all calls")


def show(sheet: Sheet) -> None:
    report, roofline = sheet.report, sheet.report.roofline
    if report.roofline_note:
        st.info(report.roofline_note)
    if roofline.rows:
        st.markdown(wording.coverage(report))
        if report.gpu:
            sheet.chart(_ranking(roofline.rows))
        if computing := [row for row in roofline.rows if row["flops"]]:
            sheet.chart(_scatter(report, computing))
        blocks.show_formulas(_FORMULA, "The formulas")
        sheet.searched_table(search_box("roofline"), "Roofline by operator", roofline.rows)
    if roofline.uncovered:
        sheet.table("Not covered", roofline.uncovered)
