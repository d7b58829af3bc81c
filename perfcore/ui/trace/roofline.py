"""The Roofline tab: operators ranked by the time above their bound."""

import streamlit as st

from perfcore import units
from perfcore.findings import words
from perfcore.hardware import catalogue
from perfcore.traces.model import Record
from perfcore.traces.report import Report
from perfcore.ui.charts import plots
from perfcore.ui.charts.roofline import Roof, roofline, share_size
from perfcore.ui.charts.style import BROWN, GOLD, GREY, ORANGE, PALETTE, TEAL, Axis, Chart
from perfcore.ui.trace.view import TraceView, search_box

_FAMILIES = "matmul attention pointwise convolution softmax norm reduction compiled"
_COLOURS = dict(zip(_FAMILIES.split(), (*PALETTE, GOLD, TEAL, BROWN), strict=True))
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


def _scatter(report: Report, rows: list[Record]) -> Chart:
    longest_s = max(row["self_gpu_s"] for row in rows)
    rows = [row for row in rows if row["self_gpu_s"] >= _LEAST_SHARE * longest_s][:_MOST_POINTS]
    marks = []
    for row in rows:
        tip = {name: row[name] for name in ("name", "shapes", "calls")}
        tip["time"], tip["roofline"] = map(units.duration, (row["self_gpu_s"], row["roofline_s"]))
        x, y = row["flops"] / row["traffic_bytes"], row["rate_flops_per_s"]
        size = share_size(row["self_gpu_s"] / longest_s)
        marks.append(plots.point(row["family"], x, y, tip, "measured", size=size, opacity=0.7))
    roofs = []
    if report.gpu:
        card = catalogue.by_key(report.gpu)
        peaks = {row["dtype"]: card.peak_flops_per_s[row["dtype"]] for row in rows}
        roofs.append(Roof(f"the {card.label}'s datasheet", peaks, card.bandwidth_bytes_per_s))
    key = "A point for each operator and shape but the smallest, sized by its time."
    return roofline("Operators on the roofline", key, roofs, _COLOURS, marks, 430)


def _ranking(rows: list[Record]) -> Chart:
    bars = []
    for row in rows[:_RANKED]:
        name, above_s = row["name"].removeprefix("aten::"), row["recoverable_s"]
        parts = {"recoverable": above_s, "roofline bound": row["self_gpu_s"] - above_s}
        bars.append((f"{name} {row['shapes']}", parts))
    colours = {"recoverable": ORANGE, "roofline bound": GREY}
    key, axis = "The whole bar is the time in the trace.", Axis("Self GPU time", unit="s")
    return plots.stacked_bars("Most recoverable time", key, axis, colours, bars)


def _show_table(view: TraceView, title: str) -> None:
    view.table(title, view.report.roofline.rows, search=search_box("roofline"), titled=False)


def _show_slower(view: TraceView) -> None:
    view.table("Slower than predicted", view.report.slower, titled=False)
    st.caption(
        "These kernels ran well past the cost model's range for their shapes on the trace's card. "
        "The library may have chosen a poor kernel, other work may have shared the GPU, or the "
        "model may not know this case."
    )


def show(view: TraceView) -> None:
    page, report, rows = view.page, view.report, view.report.roofline.rows
    computing = [row for row in rows if row["flops"]]
    if report.roofline_note:
        st.info(report.roofline_note)
    if rows:
        if report.gpu:
            page.chart(_ranking(rows))
        elif computing:
            page.chart(_scatter(report, computing))
        page.takeaway(words(report.coverage))
        if report.slower:
            page.section("Slower than predicted", _show_slower, view)
        if report.gpu and computing:
            page.section("The roofline", lambda: page.chart(_scatter(report, computing)))
        page.section("Roofline by operator", _show_table, view, "Roofline by operator")
        page.formulas([_FORMULA], "The formulas")
    if report.roofline.uncovered:
        view.table("Not covered", report.roofline.uncovered, folded=bool(rows))
