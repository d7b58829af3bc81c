"""Why the selected result takes what it takes, and what to change."""

from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.analysis import causes
from perfcore.analysis.advice import Advice, advise
from perfcore.analysis.explain import slowest_kernel, tile_sentence
from perfcore.analysis.rows import Row
from perfcore.findings import Finding, faster
from perfcore.results.types import Point
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, PURPLE, Axis, Chart
from perfcore.ui.frame import widgets
from perfcore.ui.frame.messages import as_text
from perfcore.ui.frame.view import View

_COLOURS = {"bound": GREY, "adds": ORANGE, "saves": GREEN, "unexplained": PURPLE, "total": BLUE}
_NEGLIGIBLE_SHARE = 0.0005


def waterfall(row: Row, total: str) -> Chart:
    """Each cause starts where the one before it ends. The `total` starts at zero."""
    causes_s = causes.waterfall_s(row)
    total_s, end_s = sum(causes_s.values()), 0.0
    marks: list[plots.Mark] = []
    for cause, time_s in causes_s.items():
        if abs(time_s) > _NEGLIGIBLE_SHARE * total_s or cause == "unexplained":
            kind = "saves" if time_s < 0 else "adds" if marks or row.by_terms else "bound"
            sign = "−" if time_s < 0 else "+" if marks else ""
            text = f"{sign}{units.duration(abs(time_s))} ({units.percent(abs(time_s) / total_s)})"
            series, name = cause if cause in _COLOURS else kind, causes.cause_name(cause)
            start_s, end_s = end_s, end_s + time_s
            marks.append(plots.span(series, name, start_s, end_s, causes.meaning(row, cause)))
            marks.append(plots.label(max(start_s, end_s), name, text))
    marks.append(plots.span("total", total, 0, total_s, "All of the above"))
    marks.append(plots.label(total_s, total, units.duration(total_s)))
    title = f"Where the time of {row.variant} goes"
    key = "Causes are modelled. Point at a cause for its meaning."
    axis = Axis("Time per call", unit="s")
    return plots.bars(title, key, axis, _COLOURS, marks, 28, legend=False)


def check_outcome(before: Row, after: Row) -> Finding | None:
    """What measuring a piece of advice has shown: a speedup, or the side that gave no time."""
    if before.time_s and after.time_s:
        said = "{verdict}, from {before_s} to {after_s}."
        verdict = faster(before.time_s / after.time_s)
        times_s = {"before_s": before.time_s, "after_s": after.time_s}
        return before.case.finding("checked", said, verdict=verdict, **times_s)
    for row, which in ((after, "with"), (before, "without")):
        if row.measurement and row.status != "ok":
            said = f"The check gave no time {which} the change: {{status}}."
            return row.case.finding("not checked", said, status=row.status.replace("_", " "))
    return None


def _show_advice(view: View, row: Row, advice: Advice) -> None:
    own = Point(row.experiment.name, row.case.params, (row.variant,), row.load)
    before, after = pair = view.source.rows([own, advice.point])
    with st.container(border=True, gap="xsmall"):
        st.markdown(advice.text)
        if (outcome := check_outcome(before, after)) and outcome.cause == "checked":
            st.markdown(f"**{replace(outcome, origin=view.measured).text}**")
            if any(each.contended for each in pair):
                st.warning("Another process was computing on the GPU, so this may be wrong.")
        elif outcome:
            st.caption(outcome.text)
        if view.jobs:
            st.button(
                "Check it again" if before.time_s and after.time_s else "Check it",
                key=f"check {advice.cause}",
                disabled=view.jobs.running,
                on_click=view.jobs.measure_now,
                args=(pair,),
            )


def _show_tile(view: View, row: Row) -> None:
    if sentence := tile_sentence(row):
        st.markdown(sentence)
    if real := causes.real_kernel(row):
        st.text(units.clipped(real.name, 140))
        if (tile := real.tile) and tile[0] != tile[1] and f"{tile[1]}x{tile[0]}" in real.name:
            st.caption("cuBLAS is column-major, so this name has the same tile with N first.")
    elif sentence and view.jobs:
        st.button(
            "Find the real kernel",
            help="Run it once under torch.profiler, in a process of its own",
            disabled=view.jobs.running,
            on_click=view.jobs.profile_now,
            args=([row],),
        )


def _show_terms(row: Row) -> None:
    lines = (f"- **{p.term.name}**: {causes.unit_cost(p)}" for p in row.priced if p.time_s)
    st.markdown("\n".join(lines))
    st.caption(
        "The amounts come from formulas. Each cost is assumed unless a probe has measured or "
        "recorded it, at another size than those on the charts."
    )


def show(view: View) -> None:
    rows = {row.variant: row for row in view.focus if row.prediction and row.status == "ok"}
    if not rows:
        return
    names = [*rows]
    row = rows[widgets.pick("Variant", names, f"why {' '.join(names)}") if names[1:] else names[0]]
    picture, words = st.columns([3, 2])
    with picture:
        view.chart(waterfall(row, view.measured if row.time_s else "predicted"))
    with words:
        advice = advise(row, view.source.predict)
        for each in advice:
            _show_advice(view, row, each)
        if row.by_terms:
            _show_terms(row)
        elif not row.modelled:
            st.caption("Tiles, waves and advice need a calibrated or catalogued GPU.")
        elif row.experiment.advises and not advice:
            st.caption("No nearby shape, dtype or variant is predicted to be 10% faster.")
        if slowest := slowest_kernel(row):
            st.markdown(as_text(slowest.text))
        _show_tile(view, row)
