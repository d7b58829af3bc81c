"""TTFT, TPOT and throughput against batch or context."""

from collections.abc import Mapping
from dataclasses import replace

from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, PURPLE, Axis, Chart
from perfcore.ui.inference import check, setup, summary
from perfcore.ui.model_plan import Plan

_AXES = {"batch": "Batch", "context": "Context"}
_AXIS = Param("axis", "Sweep", "batch", "What the chart varies", choices=(*_AXES,))
_FIGURES = {"tpot": "TPOT", "ttft": "TTFT", "throughput": "Throughput"}
_FIGURE = Param("chart", "Chart", "tpot", "What the chart shows", choices=(*_FIGURES,))
_HELD = {"weights": BLUE, "cache": ORANGE, "state": GREEN, "activations": PURPLE, "runtime": GREY}


def _sweep_chart(
    figure: str, axis: str, swept: Mapping[int, StaticBatch], at: int, largest: int
) -> Chart:
    is_rate, marks = figure == "throughput", [plots.selected(at)]
    if largest < max(swept):
        marks.append(plots.shaded(max(largest, min(swept)), max(swept), "does not fit"))
    passes = {x: one.prefill if figure == "ttft" else one.decode for x, one in swept.items()}
    predicted = {x: timed.time_s for x, timed in passes.items()}
    bounds = {x: timed.roofline_s for x, timed in passes.items() if timed.roofline_s}
    for series, times_s, kind in (("predicted", predicted, "line"), ("roofline", bounds, "bound")):
        points = ((x, swept[x].batch / s if is_rate else s) for x, s in times_s.items())
        marks += plots.line(series, points, kind)
    y_axis = Axis("Tokens/s" if is_rate else "", log=True, unit="" if is_rate else "s")
    axes = Axis(_AXES[axis], log=True, base=2), y_axis
    key = "Dashed: roofline." if bounds else ""
    title = f"{_FIGURES[figure]} against {axis}"
    return plots.curves(title, key, axes, {"predicted": BLUE}, marks, height=310)


def _memory_chart(served: StaticBatch) -> Chart:
    held, capacity_bytes = served.footprint, served.deployment.memory.capacity_bytes
    sizes = (held.weight_bytes, held.cache_bytes, held.state_bytes, held.activation_bytes)
    parts = dict(zip(_HELD, (*sizes, held.runtime_bytes), strict=True))
    rows = [("needed", parts), ("the card", {"card": capacity_bytes})]
    colours = _HELD | {"card": "#8a909944"}
    return plots.stacked_bars("Peak memory of one card", "", plots.BYTES, colours, rows)


def show(plan: Plan) -> None:
    served, page = setup.choose_batch(plan), plan.page
    figure, axis = plan.controls.choice(_FIGURE, _FIGURES), plan.controls.choice(_AXIS, _AXES)
    summary.open_view(plan, served)
    memory, batch, context = served.deployment.memory, served.batch, served.context
    if axis == "batch":
        at, largest = batch, memory.largest_batch(context)
        swept = {x: replace(served, batch=x) for x in sorted({at, *doublings(1, 1024)})}
    else:
        at, stops = context, sorted({context, *setup.context_stops(plan)})
        largest = memory.largest_context(batch, stops[-1])
        swept = {x: replace(served, context=x) for x in stops}
    page.chart(_sweep_chart(figure, axis, swept, at, largest))
    summary.show_limits(plan, served)
    page.section("Check on this GPU", check.show, plan, served)
    page.section("Peak memory", lambda: page.chart(_memory_chart(served)))
    plan.table(f"Predictions by {axis}", lambda: [{axis: x} | s.record() for x, s in swept.items()])
    summary.show_details(plan, served)
