"""The ladder of our matmul kernels at the selected point, with what each step gains."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import streamlit as st

from perfcore import units
from perfcore.analysis.causes import assumed_tile
from perfcore.analysis.rows import Row
from perfcore.costmodel.waterfall import is_padding
from perfcore.experiments.matmul import LADDER
from perfcore.experiments.results import NOTABLE_RATIO, Results, effect
from perfcore.findings import Finding, listed
from perfcore.results.types import Point
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis, Chart, row_tooltip, variant_colours
from perfcore.ui.frame.view import View

_NAMES = LADDER | {"torch": "cuBLAS"}


class Step(NamedTuple):
    row: Row
    gain: float  # the speed over that of the step before it
    origin: str  # of both times: no gain divides a measurement by a prediction


def steps(rows: Sequence[Row], measured: str) -> list[Step]:
    ours, found = [row for row in rows if row.variant in LADDER], []
    for pair in pairwise(ours):
        origin, (before_s, after_s) = Results([], measured=measured).figures(pair)
        found.append(Step(pair[1], before_s / after_s, origin))
    return found


def finding(climbed: Sequence[Step]) -> Finding | None:
    """The largest gain after the tensor cores', which is always the largest of all."""
    if not (later := [step for step in climbed if step.row.variant != "triton_pointers"]):
        return None
    row, gain, origin = max(later, key=lambda step: step.gain)
    said = "Once on tensor cores, this shape gains most from **{step}**: {ratio} as fast."
    if gain < NOTABLE_RATIO:
        said = "Once on tensor cores, this shape gains little from any further step."
    elif row.variant == "triton_128x128" and any(map(is_padding, row.cost.kernels)):
        said += " That step also copies misaligned rows into padded ones, which TMA needs."
    return effect(row, "largest gain", origin, said, step=LADDER[row.variant], ratio=gain)


def _plan_text(row: Row) -> str:
    if not (plan := assumed_tile(row)):
        return ""
    return f", {plan.tile_m}×{plan.tile_n}" + f", split {plan.split}" * (plan.split > 1)


def chart(rows: Sequence[Row], climbed: Sequence[Step], measured: str) -> Chart:
    # The key calls every gain predicted, unless some step has been timed.
    is_timed = any(row.time_s for row in rows if row.variant in LADDER)
    gains = {s.row.variant: units.times(s.gain) + f" {s.origin}" * is_timed for s in climbed}
    marks = []
    for row in rows:
        name, tip = _NAMES[row.variant], row_tooltip(row, "the selected point")
        rates = [
            row.cost.flops / time_s / 1e12 for time_s in (row.predicted_s, row.time_s) if time_s
        ]
        marks.append(plots.span(row.variant, name, 0, rates[0], tip, opacity=0.3))
        if row.time_s:
            marks.append(plots.point(row.variant, rates[-1], name, tip, "measured", size=110))
        if row.variant in gains:
            marks.append(plots.label(max(rates), name, f"{gains[row.variant]}{_plan_text(row)}"))
    key = f"Points: {measured}. " * any(row.time_s for row in rows)
    key += "Bars: predicted." if is_timed else "Bars and gains: predicted."
    key += " Labels: gain over the step above, and tile."
    colours = variant_colours([row.variant for row in rows])
    return plots.bars("The ladder", key, Axis("TFLOP/s"), colours, marks, 34, legend=False)


def show(view: View) -> None:
    selected = view.focus[0]
    point = Point(selected.experiment.name, selected.case.params, (*_NAMES,), selected.load)
    every = view.source.rows([point])
    rows = [row for row in every if row.predicted_s]
    climbed = steps(rows, view.measured)
    if rows:
        view.chart(chart(rows, climbed, view.measured), rows)
    if found := finding(climbed):
        st.markdown(found.text)
    missing: dict[str, list[str]] = {}
    for row in every:
        if row.reason:
            missing.setdefault(row.reason, []).append(f"**{_NAMES[row.variant]}**")
    for reason, names in missing.items():
        st.caption(f"{listed(names)}: {reason}.")
    if view.jobs:
        st.button(
            "Measure the ladder",
            help="Each kernel compiles on its first use, for a second or two.",
            disabled=view.jobs.running,
            on_click=view.jobs.measure_now,
            args=(every,),
        )
