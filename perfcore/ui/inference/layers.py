"""Each kind of kernel on the roofline, and where a pass spends its time."""

from functools import cache
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.ui.charts import plots
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.roofline import roofs
from perfcore.ui.charts.style import BLUE, DASH, GREY, ORANGE, Axis, Chart, Spec, marks
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import summary

_PHASES = {"decode": BLUE, "prefill": ORANGE}
_PHASE = Param("phase", "Phase", "decode", "The pass whose time is split", choices=(*_PHASES,))
_MOST_BARS = 10


def _records(deployment: Deployment, phase: str, timed: PassTime) -> list[dict[str, Any]]:
    """The longest first."""
    records: list[dict[str, Any]] = []
    for step in timed.cost.kernels:
        prediction = deployment.predict(step)
        records.append(
            {
                "phase": phase,
                "kernel": step.name,
                "launches": step.count,
                "predicted_s": prediction.time_s,
                "share": prediction.time_s / timed.time_s,
                "limit": prediction.limit,
                "flops_per_byte": round(step.flops / step.traffic_bytes, 3),
                "rate_flops_per_s": step.count * step.flops / prediction.time_s,
                "moved_bytes": step.count * step.traffic_bytes,
                "unit": step.unit if step.flops else None,
            }
        )
    return sorted(records, key=lambda record: -record["predicted_s"])


@cache
def _roofline_spec() -> Spec:
    x = Axis("FLOP per byte", log=True).encode(alt.X, "x")
    y = Axis("FLOP/s", log=True, unit="").encode(alt.Y, "y")
    colour = charts.colour_by("phase", list(_PHASES), list(_PHASES.values()))
    size = alt.Size("share:Q", scale=alt.Scale(domain=[0, 1], range=[30, 900]), legend=None)
    return charts.to_spec(
        [
            marks("roof")
            .mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5)
            .encode(x, y, detail="label:N"),
            marks("kernel")
            .mark_point(fill="transparent", strokeWidth=2, opacity=0.9)
            .encode(x, y, colour, size, tooltip=alt.Tooltip("tip:N")),
            marks("longest").mark_text(dy=24).encode(x, y, colour, text="kernel:N"),
            marks("attention")
            .mark_text(align="right", dx=-6, dy=-12)
            .encode(x, y, colour, text="kernel:N"),
        ],
        height=350,
    )


def _roofline(deployment: Deployment, records: list[dict[str, Any]]) -> Chart:
    products = [record for record in records if record["flops_per_byte"]]
    rows = [
        {
            "kind": "kernel",
            "phase": record["phase"],
            "kernel": record["kernel"],
            "x": record["flops_per_byte"],
            "y": record["rate_flops_per_s"],
            "share": record["share"],
            "tip": f"{record['kernel']}: {units.duration(record['predicted_s'])} in "
            f"{record['launches']:,} launches, limited by {record['limit']}",
        }
        for record in products
    ]
    labels: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows:  # in each phase, the longest attention and the longest of the rest
        kind = "attention" if row["kernel"].partition(",")[0] == "attention" else "longest"
        labels.setdefault((row["phase"], kind), row | {"kind": kind})
    rows += labels.values()
    roof = deployment.card.sheet or deployment.card.ceilings
    peaks = {record["unit"]: roof.peak_flops_per_s[record["unit"]] for record in products}
    reach = [1, 10_000, *(row["x"] for row in rows)]
    rows += roofs("roof", peaks, roof.bandwidth_bytes_per_s, "", (min(reach), max(reach)))
    key = f"Rings: kernels, sized by time. Dashed: the peaks of {', '.join(sorted(peaks))}."
    return Chart("Layers on the roofline", key, _roofline_spec(), pd.DataFrame(rows))


def _time_chart(deployment: Deployment, phase: str, timed: PassTime) -> Chart:
    groups = sorted(
        ((step.name, deployment.predict(step)) for step in timed.cost.kernels),
        key=lambda group: -group[1].time_s,
    )
    if len(groups) > _MOST_BARS:
        shown = dict(groups[: _MOST_BARS - 1])
        rest = [step for step in timed.cost.kernels if step.name not in shown]
        groups = [*shown.items(), (f"{len(rest)} others", deployment.predict(*rest))]
    split_s = {name: one.parts_s for name, one in groups}
    if timed.link_s:
        split_s["collectives"] = {"link": timed.link_s}
    rows = [
        mark
        for name, parts in split_s.items()
        for mark in summary.time_bar(name, parts, units.percent(sum(parts.values()) / timed.time_s))
    ]
    key = "Summed over all layers."
    return plots.bars(f"Time in {phase}", key, Axis("", unit="s"), plots.PART_COLOURS, rows)


def show(plan: Plan) -> None:
    outlook = summary.choose_outlook(plan)
    phase = plan.controls.choice(_PHASE)
    summary.open_view(plan, outlook)
    deployment, passes = outlook.deployment, {"decode": outlook.following, "prefill": outlook.first}
    records = [row for name, timed in passes.items() for row in _records(deployment, name, timed)]
    left, right = st.columns(2)
    with left:
        plan.chart(_roofline(deployment, records))
    with right:
        plan.chart(_time_chart(deployment, phase, passes[phase]))
    summary.show_limits(plan, outlook)
    plan.formulas(outlook.formulas())
    plan.table("Predictions by kernel", records)
