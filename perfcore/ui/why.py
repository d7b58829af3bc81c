"""Why the selected result takes what it takes, and what to change."""

from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.analysis import causes
from perfcore.analysis.advice import Advice, advise
from perfcore.analysis.explain import tile_sentence
from perfcore.analysis.rows import Row
from perfcore.results.types import Point
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, PURPLE, Axis, Chart, Spec
from perfcore.ui.frame.view import View

_COLOURS = {"bound": GREY, "adds": ORANGE, "saves": GREEN, "unexplained": PURPLE, "total": BLUE}
_LABEL_ROOM = 1.3  # how far the axis runs past the longest bar
_NEGLIGIBLE_SHARE = 0.0005


@cache
def _spec() -> Spec:
    time = Axis("Time per call", unit="s")
    rows = alt.Axis(labelOverlap=False, ticks=False, domain=False, labelLimit=160)
    y = alt.Y("cause:N", title=None, sort=alt.EncodingSortField("order", op="min"), axis=rows)
    base = alt.Chart().encode(
        y, tooltip=["cause:N", alt.Tooltip("label:N", title="time"), "meaning:N"]
    )
    colour = charts.colour_by("kind", list(_COLOURS), list(_COLOURS.values())).legend(None)
    bars = base.mark_bar(height=alt.RelativeBandSize(0.7), minBandSize=1)
    return charts.to_spec(
        [
            bars.encode(time.encode(alt.X, "from_s"), colour, x2="to_s:Q"),
            base.mark_text(color=GREY, align="left", dx=5).encode(
                time.encode(alt.X, "end_s"), text="label:N"
            ),
            base.mark_rule(opacity=0).encode(time.encode(alt.X, "room_s")),
        ],
        height=0,
    )


def _waterfall(row: Row, causes_s: dict[str, float], total: str) -> Chart:
    total_s, at_s = sum(causes_s.values()), 0.0
    records: list[dict[str, object]] = []
    for cause, time_s in causes_s.items():
        if abs(time_s) > _NEGLIGIBLE_SHARE * total_s or cause == "unexplained":
            kind = "saves" if time_s < 0 else "adds" if records or row.by_terms else "bound"
            sign = "−" if time_s < 0 else "+" if records else ""
            label = f"{sign}{units.duration(abs(time_s))} ({units.percent(abs(time_s) / total_s)})"
            records.append(
                {
                    "cause": cause,
                    "kind": cause if cause in _COLOURS else kind,
                    "label": label,
                    "from_s": at_s,
                    "to_s": at_s + time_s,
                    "meaning": causes.meaning(row, cause),
                }
            )
        at_s += time_s
    records.append(
        {
            "cause": total,
            "kind": "total",
            "label": units.duration(total_s),
            "from_s": 0.0,
            "to_s": total_s,
            "meaning": "All of the above",
        }
    )
    data = pd.DataFrame(records)
    data["order"], data["end_s"] = data.index, data[["from_s", "to_s"]].max(axis=1)
    data["room_s"] = _LABEL_ROOM * data["end_s"].max()
    key = "Causes are modelled; point at one for its meaning."
    spec = _spec() | {"height": 130 + 28 * len(records)}
    return Chart(f"Where the time of {row.variant} goes", key, spec, data)


def _show_advice(view: View, row: Row, advice: Advice) -> None:
    own = Point(row.experiment.name, row.case.params, (row.variant,), row.load)
    before, after = pair = view.source.rows([own, advice.point])
    with st.container(border=True, gap="xsmall"):
        st.markdown(advice.text[0].upper() + advice.text[1:] + ".")
        if before.time_s and after.time_s:
            ratio = before.time_s / after.time_s
            verdict = (
                f"{units.times(ratio)} faster" if ratio >= 1 else f"{units.times(1 / ratio)} slower"
            )
            took = f"{units.duration(before.time_s)} to {units.duration(after.time_s)}"
            st.markdown(f"**{view.measured.capitalize()}: {verdict}**, from {took}.")
            if any(each.contended for each in pair):
                st.warning("Another process was computing on the GPU, so this may be wrong.")
        elif after.measurement:
            st.caption(f"The check gave no time: {after.status.replace('_', ' ')}.")
        if view.measuring:
            st.button(
                "Check it again" if before.time_s and after.time_s else "Check it",
                key=f"check {advice.kind}",
                disabled=view.measuring.running,
                on_click=view.measuring.measure_now,
                args=(pair,),
            )


def _show_tile(view: View, row: Row) -> None:
    if sentence := tile_sentence(row):
        st.markdown(sentence)
    if real := causes.real_kernel(row):
        st.text(units.clipped(real.name, 140))
    elif sentence and view.measuring:
        st.button(
            "Find the real kernel",
            help="Run it once under torch.profiler, in a process of its own",
            disabled=view.measuring.running,
            on_click=view.measuring.profile_now,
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
    with st.container(horizontal=True, vertical_alignment="center"):
        first = next(iter(rows.values()))
        title = (
            "Why" if first.by_terms or not first.experiment.advises else "Why, and what to change"
        )
        st.subheader(title, anchor=False, width="content")
        chosen = st.segmented_control(
            "Variant",
            list(rows),
            default=next(iter(rows)),
            required=True,
            key=f"why {' '.join(rows)}",
            label_visibility="collapsed",
        )
    row = rows[chosen]
    picture, words = st.columns([3, 2])
    with picture:
        total = view.measured if row.time_s else "predicted"
        view.chart(_waterfall(row, causes.waterfall_s(row), total))
    with words:
        advice = advise(row, view.source.predict)
        for each in advice:
            _show_advice(view, row, each)
        if row.by_terms:
            _show_terms(row)
        elif row.card is None:
            st.caption("Tiles, waves and advice need a calibrated or catalogued GPU.")
        elif row.experiment.advises and not advice:
            st.caption("No nearby shape, dtype or variant is predicted to be 10% faster.")
        _show_tile(view, row)
