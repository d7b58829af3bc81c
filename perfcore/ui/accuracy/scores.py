"""Predicted against measured on random cases: the picture, the scores and the worst of them."""

from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis import accuracy
from perfcore.analysis.rows import Row
from perfcore.findings import Finding
from perfcore.results.export import Records
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import WIDE_PALETTE, Axis, Chart, row_tooltip
from perfcore.ui.frame import tables
from perfcore.ui.frame.layout import Metric, Page

_Rows = Sequence[tuple[str, Row]]
_MOST_POINTS = 4000
_POINT: dict[str, Any] = {"size": 30, "opacity": 0.7}


def _scatter(rows: _Rows, title: str, time_of: Callable[[Row], float | None]) -> Chart:
    marks = []
    for family, row in rows[:: 1 + len(rows) // _MOST_POINTS]:
        tip = {"family": family} | row_tooltip(row, accuracy.command(row))
        marks.append(plots.point(family, row.time_s or 0, time_of(row), tip, "measured", **_POINT))
    # Both charts span the same times, so that they can be compared by eye.
    every = [s for _, row in rows for s in (row.time_s, row.predicted_s) if s]
    marks += [plots.point("", end, end, kind="bound") for end in (min(every), max(every))]
    axes = Axis("Measured", log=True, unit="s"), Axis(title, log=True, unit="s")
    colours = dict(zip(accuracy.FAMILIES, WIDE_PALETTE, strict=False))
    key = "Below the dashed line, it ran slower than this said."
    return plots.curves(f"{title} against measured", key, axes, colours, marks, 440)


def _headline(overall: dict[str, float]) -> list[Metric]:
    timings = units.count(int(overall["timings"]), "timing")
    return [
        Metric(
            "**Mean error**",
            units.percent(overall["mean_error"]),
            [f"over {timings}"],
            "|predicted − measured| / measured",
        ),
        Metric(
            "**In the 90% range**",
            units.percent(overall["in_range_share"]),
            ["should be 85% to 95%"],
        ),
        Metric(
            "**The roofline's error**",
            units.percent(overall["roofline_error"]),
            ["from the datasheet alone"],
        ),
    ]


def finding(scores: Records) -> Finding:
    *families, overall = scores
    found = Finding("Predictions", "accuracy").with_detail(
        "{subject} are off by **{mean_share}** on average.", mean_share=overall["mean_error"]
    )
    targets = [each for each in families if each["target_error"]]
    if missed := [each["family"] for each in targets if each["mean_error"] > each["target_error"]]:
        return found.with_detail("Over their targets here: **{missed}**.", missed=missed)
    return found.with_detail("Every family that has a target meets it.") if targets else found


def _every_case(rows: _Rows) -> Records:
    records = tables.result_records([row for _, row in rows])
    return [{"family": family} | record for (family, _), record in zip(rows, records, strict=True)]


def show(page: Page, rows: _Rows) -> None:
    scored = [pair for pair in rows if accuracy.is_scored(pair[1])]
    if left_out := sum(bool(row.measurement) for _, row in rows) - len(scored):
        st.warning(f"{units.count(left_out, 'timing')} failed or shared the GPU, and are left out.")
    if not scored:
        st.info("None of these cases has a sound timing yet. The button above measures them.")
        return
    scores = accuracy.scores(rows, scaled=page.source.card().kind == "uncalibrated")
    page.headline(_headline(scores[-1]))
    page.chart(_scatter(scored, "Predicted", lambda row: row.predicted_s))
    page.takeaway(finding(scores).text)
    if page.source.sheet:
        page.section(
            "The roofline alone",
            lambda: page.chart(_scatter(scored, "Roofline", lambda row: row.roofline_s)),
        )
    else:
        st.caption("This card is not in the catalogue, so it has no roofline.")
    page.table("Error by family", scores, folded=True)
    page.table("The worst cases", lambda: accuracy.worst(rows), folded=True)
    whole = {"Run file": lambda: [{"family": family} | row.record() for family, row in rows]}
    page.table("Every case", lambda: _every_case(rows), folded=True, complete=whole)
