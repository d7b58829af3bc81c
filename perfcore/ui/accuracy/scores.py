"""Predicted against measured on random cases: the picture, the scores and the worst of them."""

from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis import accuracy
from perfcore.analysis.rows import Row
from perfcore.results.calibrations import constant_records
from perfcore.results.export import Provenance, Records
from perfcore.sources import Source
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import WIDE_PALETTE, Axis, Chart, row_tooltip
from perfcore.ui.frame import blocks, tables
from perfcore.ui.frame.blocks import Card
from perfcore.ui.frame.view import source_label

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


def _cards(overall: dict[str, float]) -> list[Card]:
    timings = units.count(int(overall["timings"]), "timing")
    return [
        Card(
            "**Mean error**",
            units.percent(overall["mean_error"]),
            [f"over {timings}"],
            "|predicted − measured| / measured",
        ),
        Card(
            "**In the 90% range**",
            units.percent(overall["in_range_share"]),
            ["should be 85% to 95%"],
        ),
        Card(
            "**The roofline's error**",
            units.percent(overall["roofline_error"]),
            ["from the datasheet alone"],
        ),
    ]


def _table(title: str, records: Records, provenance: Callable[[], Provenance]) -> None:
    blocks.show_table(title, tables.frame(records), lambda: records, provenance)


def show_scores(rows: _Rows, source: Source, provenance: Callable[[], Provenance]) -> None:
    scored = [pair for pair in rows if accuracy.is_scored(pair[1])]
    if left_out := sum(bool(row.measurement) for _, row in rows) - len(scored):
        st.warning(f"{units.count(left_out, 'timing')} failed or shared the GPU, and are left out.")
    if not scored:
        st.info("None of these cases has a sound timing yet. The button above measures them.")
        return
    scores = accuracy.scores(rows, scaled=source.card().kind == "uncalibrated")
    blocks.show_cards(_cards(scores[-1]))
    ours, plain = st.columns(2)
    with ours:
        chart = _scatter(scored, "Predicted", lambda row: row.predicted_s)
        blocks.show_chart(chart, source_label(source), provenance)
    with plain:
        chart = _scatter(scored, "Roofline", lambda row: row.roofline_s)
        if source.sheet:
            blocks.show_chart(chart, source_label(source), provenance)
        else:
            st.caption("This card is not in the catalogue, so it has no roofline.")
    if missed := [
        s["family"] for s in scores if s["mean_error"] > (s["target_error"] or float("inf"))
    ]:
        st.markdown(f"Over their targets here: **{', '.join(missed)}**.")
    _table("Error by family", scores, provenance)
    _table("The worst cases", accuracy.worst(rows), provenance)
    every = st.expander("Every case", icon=":material/list:", on_change="rerun")
    if every.open:
        with every:
            shown = tables.results_frame([row for _, row in rows])
            blocks.show_table(
                "Cases",
                shown,
                lambda: [{"family": f} | row.record() for f, row in rows],
                provenance,
            )


def show_constants(source: Source, provenance: Callable[[], Provenance]) -> None:
    if card := source.basis().card:
        _table("The model's constants", constant_records(card), provenance)
