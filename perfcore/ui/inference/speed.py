"""Time to the first token, time between tokens and throughput, against batch or context."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, PURPLE, Axis, Chart
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import check, setup, summary, wording
from perfcore.ui.inference.summary import Outlook

_AXES = {"batch": "Batch", "context": "Context"}
_AXIS = Param("axis", "Sweep", "batch", "What the charts vary", choices=(*_AXES,))
_HELD = {"weights": BLUE, "cache": ORANGE, "state": GREEN, "activations": PURPLE, "runtime": GREY}

Figure = Callable[[Outlook], tuple[float, float | None]]  # the prediction, and the roofline


def _throughput(outlook: Outlook) -> tuple[float, float | None]:
    timed = outlook.following
    return timed.tokens_per_s, timed.roofline_s and outlook.batch / timed.roofline_s


_FIGURES: dict[str, tuple[Figure, str, Callable[[float], str]]] = {
    "Time to first token": (lambda o: (o.first.time_s, o.first.roofline_s), "s", units.duration),
    "Time between tokens": (
        lambda o: (o.following.time_s, o.following.roofline_s),
        "s",
        units.duration,
    ),
    "Tokens per second": (_throughput, "", wording.token_rate),
}


def _sweep_chart(
    title: str, axis: str, swept: Mapping[int, Outlook], extras: list[plots.Mark]
) -> Chart:
    figure, unit, text = _FIGURES[title]
    rows = list(extras)
    for x, outlook in swept.items():
        predicted, roofline = figure(outlook)
        rows.append(plots.point("predicted", x, predicted, f"{axis} {x:,}: {text(predicted)}"))
        if roofline:
            rows.append(plots.point("", x, roofline, f"roofline: {text(roofline)}", "bound"))
    axes = Axis(_AXES[axis], log=True, base=2), Axis("", log=True, unit=unit)
    key = "Dashed: roofline." if roofline else ""
    return plots.curves(title, key, axes, {"predicted": BLUE}, rows, height=280)


def _memory_chart(outlook: Outlook) -> Chart:
    memory = outlook.deployment.memory
    held = memory.footprint(outlook.batch, outlook.context)
    sizes = (held.weight_bytes, held.cache_bytes, held.state_bytes, held.activation_bytes)
    parts = dict(zip(_HELD, (*sizes, held.runtime_bytes), strict=True))
    tips = {name: units.size(size) for name, size in parts.items()}
    rows = plots.stack("needed", parts, tips, units.size(held.total_bytes))
    capacity = units.size(memory.capacity_bytes)
    rows += plots.stack("the card", {"card": memory.capacity_bytes}, {"card": capacity}, capacity)
    colours = _HELD | {"card": "#8a909944"}
    return plots.bars("Memory of one card", "", Axis("", unit="B"), colours, rows, 24)


def show(plan: Plan) -> None:
    outlook = summary.choose_outlook(plan)
    axis = plan.controls.choice(_AXIS, _AXES)
    summary.open_view(plan, outlook)

    memory, batch, context = outlook.deployment.memory, outlook.batch, outlook.context
    if axis == "batch":
        at, stops, largest = batch, doublings(1, 1024), memory.largest_batch(context)
    else:
        at, stops = context, setup.context_stops(plan)
        largest = memory.largest_context(batch, max(at, stops[-1]))
    values = sorted({at, *stops})
    extras = [plots.selected(at)]
    if largest < values[-1]:
        extras.append(plots.shaded(max(largest, values[0]), values[-1], "does not fit"))
    swept = {
        x: replace(outlook, batch=x) if axis == "batch" else replace(outlook, context=x)
        for x in values
    }
    for title, column in zip(_FIGURES, st.columns(len(_FIGURES)), strict=True):
        with column:
            plan.chart(_sweep_chart(title, axis, swept, extras))
    summary.show_limits(plan, outlook)
    plan.chart(_memory_chart(outlook))
    plan.formulas(outlook.formulas())
    check.show(plan, outlook)
    plan.table(f"Predictions by {axis}", [{axis: x} | one.record() for x, one in swept.items()])
