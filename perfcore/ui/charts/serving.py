"""A serving plan's charts, which the Inference page and the Python API both draw."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from perfcore import units
from perfcore.llm.serving.plan import ServingPlan
from perfcore.llm.serving.search import label
from perfcore.llm.serving.step_times import RooflineTimes
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, RED, Axis, Chart

Row = Mapping[str, Any]


def _place(plan: ServingPlan, tpot_s: float, tokens_per_s: float) -> tuple[float, float]:
    return 1 / tpot_s, tokens_per_s / plan.settings.tp


def _curve(name: str, plan: ServingPlan, roofline: bool = False) -> list[plots.Mark]:
    times = RooflineTimes(plan.deployment, plan.settings.engine) if roofline else None
    marks = []
    for clients, each in plan.frontier(times):
        at = _place(plan, each.tpot_s, each.requests_per_s * plan.settings.output_tokens)
        about = f"{name}, {units.count(clients, 'client')}"
        about += "" if roofline else f", TTFT {units.duration(each.ttft_s)}"
        marks += plots.line(name, [at], "bound" if roofline else "line", about)
    return marks


def frontier(curves: Mapping[str, ServingPlan], rows: Mapping[str, Sequence[Row]]) -> Chart:
    """Each plan from one client to a full server, and the first one's roofline. `rows` are
    ringed on the curve of that name, and any measurement of theirs is a point."""
    first = next(iter(curves.values()))
    marks = _curve("roofline", first, roofline=True)
    for name, plan in curves.items():
        marks += _curve(name, plan)
        for row in (row for row in rows.get(name, ()) if row["tpot_s"]):
            run = row.get("run", "as set")
            at = _place(plan, row["tpot_s"], row["tokens_per_s"])
            marks.append(plots.point(name, *at, kind="ring", about=f"{run}, predicted"))
            if row.get("measured_tpot_s") and row.get("measured_tokens_per_s"):
                at = _place(plan, row["measured_tpot_s"], row["measured_tokens_per_s"])
                marks.append(plots.point(name, *at, kind="measured", about=f"{run}, measured"))
    measured = any(mark["kind"] == "measured" for mark in marks)
    whose = f" of {next(iter(curves))}" * (len(curves) > 1)
    key = f"More clients go up and left. Dashed: roofline{whose}. "
    key += "Filled: measured. Rings: predicted for those runs." if measured else "Ring: as set."
    axes = Axis("Tokens/s per user", log=True, base=2), Axis("Tokens/s per GPU", log=True)
    colours = dict(zip(curves, cycle((BLUE, ORANGE, GREEN, PURPLE, RED))))
    return plots.curves("Throughput against speed", key, axes, colours, marks, 380)


def offers(plans: Sequence[ServingPlan], rows: Sequence[Row], has_demand: bool) -> Chart:
    """By the figure that ranks them."""
    title, field = {
        (True, True): ("Price per hour", "price_per_hour"),
        (True, False): ("Price per million output tokens", "price_per_million_tokens"),
        (False, True): ("GPUs needed", "gpus"),
        (False, False): ("Tokens/s per GPU", "gpu_tokens_per_s"),
    }[bool(rows[0]["price_per_hour"]), has_demand]
    bars = [(label(plan), {"predicted": row[field]}) for plan, row in zip(plans, rows, strict=True)]
    key = "The best plan for each card and format."
    return plots.stacked_bars(
        title, key, Axis(""), {"predicted": BLUE}, bars, total_text=units.number
    )
