"""A whole training run: days, GPU-hours and cost, and the largest model whose state fits."""

from dataclasses import dataclass, replace
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
from perfcore.llm.training.budget import FLOPS_PER_PARAMETER, Run, largest_model
from perfcore.llm.training.forecast import half_dtype, peak_flops_per_s
from perfcore.llm.training.setup import PRECISIONS
from perfcore.results.types import Params
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, Axis, Chart
from perfcore.ui.frame.controls import OWN_CHOICE, Fractional
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan, parameter_count
from perfcore.ui.training.step import GPUS

PRESETS: dict[str, Params] = {
    "70B on 15T tokens": {"view": "run", "model": OWN_CHOICE}
    | {"parameters": 70, "tokens": 15_000, "gpus": 1024, "mfu": 50, "peak": 989.4},
    "8 × 80 GB": {"view": "run", "gpus": 8, "memory": 80, "state": 16},
}
_COLUMNS = {
    "days": st.column_config.NumberColumn(format="%,.2f"),
    "GPU hours": st.column_config.NumberColumn("GPU-hours", format="%,.0f"),
    "largest model parameters": st.column_config.NumberColumn(format="%,.0f"),
    "cost dollars": st.column_config.NumberColumn("cost ($)", format="%,.0f"),
}

_BILLION = 1e9
_PARAMETERS = Fractional("parameters", "Parameters, billions", 7.0, "", 10**6, 0)
_TOKENS = Fractional("tokens", "Tokens, billions", 1000.0, "", 10**7, 0)
_MFU = Param("mfu", "MFU, %", 40, "An assumption. The step view predicts its upper limit.", 100)
_PRICE = Fractional("price", "$ a GPU-hour", 2.0, "", 10**4, 0)
_PEAK = Fractional("peak", "Peak, TFLOP/s", 0.0, "", 10**6)
_MEMORY = Fractional("memory", "Card, GB", 0.0, "", 10**5)
_STATE = Param("state", "Bytes a parameter", PRECISIONS["autocast"].state_bytes, "", 64)


@dataclass(frozen=True)
class Budget:
    run: Run
    stored_parameters: float
    memory_bytes: float
    bytes_per_parameter: int

    def largest_model(self, gpus: int) -> float:
        return largest_model(gpus, self.memory_bytes, self.bytes_per_parameter)


def _budget(plan: Plan) -> Budget:
    controls, loaded = plan.controls, plan.loaded
    if loaded:
        stored: float = loaded.parameters
        active = loaded.active_parameters or stored
    else:
        stored = active = controls.numbers(_PARAMETERS)[0] * _BILLION
    tokens, price = controls.numbers(_TOKENS, _PRICE)
    gpus = controls.number(replace(GPUS, default=64), doublings(1, 16384))
    mfu = controls.number(_MFU, range(5, 101, 5))
    peak = peak_flops_per_s(plan.card, half_dtype(plan.card))
    own = [round(peak / 1e12, 1), round(plan.card.device.memory_bytes / 1e9, 1)]
    card = controls.numbers(replace(_PEAK, default=own[0]), replace(_MEMORY, default=own[1]))
    (state,) = controls.numbers(_STATE)
    plan.ready(gpus)
    if card != own:
        plan.cite(
            "predicted", f"{gpus:,} × {card[0]:g} TFLOP/s, {card[1]:g} GB", on_this_card=False
        )
    run = Run(active, tokens * _BILLION, gpus, card[0] * 1e12, mfu / 100, price)
    return Budget(run, stored, card[1] * 1e9, state)


def _days(run: Run) -> str:
    return f"{run.days:,.1f} days" if run.days >= 1 else f"{units.number(24 * run.days)} hours"


def _headline(budget: Budget) -> list[Metric]:
    run = budget.run
    counts = f"{parameter_count(run.parameters)} parameters, {parameter_count(run.tokens)} tokens"
    rate = f"{run.mfu:.0%} of {run.peak_flops_per_s / 1e12:g} TFLOP/s"
    each = f"{budget.bytes_per_parameter} B a parameter"
    return [
        Metric("**Work**", f"{run.flops:.3g} FLOP".replace("e+", "e"), [counts]),
        Metric("**Time**, predicted", _days(run), [f"{run.gpus:,} × {rate}"]),
        Metric(
            "**Cost**, predicted",
            f"${units.number(run.cost)}",
            [f"{units.number(run.gpu_hours)} GPU-hours"],
        ),
        Metric(
            "**Largest model**, state alone",
            parameter_count(budget.largest_model(run.gpus)),
            [f"{run.gpus:,} × {units.size(budget.memory_bytes)}, {each}"],
            "Weights, gradients and AdamW's state, fully sharded, with no room for activations.",
        ),
    ]


def _state(budget: Budget, gpus: int) -> dict[str, float]:
    state_bytes = budget.stored_parameters * budget.bytes_per_parameter
    return {"state_bytes": state_bytes, "all_memory_bytes": gpus * budget.memory_bytes}


def _finding(budget: Budget) -> Finding:
    figures = _state(budget, budget.run.gpus)
    cause = "fits" if figures["state_bytes"] <= figures["all_memory_bytes"] else "does not fit"
    return Finding("The model's state", cause, figures=figures).with_detail(
        f"The model's {{state_bytes}} of state **{cause}** in these cards' {{all_memory_bytes}}, "
        "before activations. More GPUs shorten the run at the same cost only while the MFU holds."
    )


def _records(budget: Budget) -> list[dict[str, Any]]:
    gpus = budget.run.gpus
    runs = [replace(budget.run, gpus=n) for n in sorted({gpus, *doublings(1, max(16384, gpus))})]
    return [
        {
            "gpus": run.gpus,
            "days": run.days,
            "gpu_hours": run.gpu_hours,
            "cost_dollars": run.cost,
            "largest_model_parameters": budget.largest_model(run.gpus),
            **_state(budget, run.gpus),
        }
        for run in runs
    ]


def _line(budget: Budget, field: str, scale: float, unit: str) -> list[plots.Mark]:
    points = [(record["gpus"], record[field] / scale) for record in _records(budget)]
    return [plots.selected(budget.run.gpus)] + [
        plots.point("predicted", x, y or None, f"{x:,} GPUs: {units.number(y)}{unit}")
        for x, y in points
    ]


def _chart(title: str, key: str, y_title: str, rows: list[plots.Mark]) -> Chart:
    axes = Axis("GPUs", log=True, base=2), Axis(y_title, log=True)
    return plots.curves(title, key, axes, {"predicted": BLUE}, rows, height=380)


def _days_chart(budget: Budget) -> Chart:
    key = f"At {budget.run.mfu:.0%} MFU throughout."
    return _chart("Time to train", key, "Days", _line(budget, "days", 1, " days"))


def _size_chart(budget: Budget) -> Chart:
    rows = _line(budget, "largest_model_parameters", _BILLION, "B parameters")
    if stored := budget.stored_parameters:
        rows.append(plots.level(stored / _BILLION, f"this model: {parameter_count(stored)}"))
    key = f"State alone, at {budget.bytes_per_parameter} bytes a parameter."
    return _chart("Largest model", key, "Parameters, billions", rows)


def _formulas(budget: Budget) -> list[str]:
    run = budget.run
    return [
        f"FLOPs = {FLOPS_PER_PARAMETER} · {run.parameters:,.0f} active parameters · "
        f"{run.tokens:,.0f} tokens = {run.flops:.4g}",
        "attention's own products are left out; the step view counts them",
        f"time = FLOPs / ({run.gpus:,} GPUs · {run.peak_flops_per_s / 1e12:g} TFLOP/s · "
        f"{run.mfu:.0%} MFU) = {_days(run)}",
        f"cost = {run.gpu_hours:,.1f} GPU-hours · ${run.price_per_gpu_hour:g} = ${run.cost:,.2f}",
        f"largest model = {run.gpus:,} GPUs · {units.size(budget.memory_bytes)} / "
        f"{budget.bytes_per_parameter} B = {parameter_count(budget.largest_model(run.gpus))}",
    ]


def show(plan: Plan) -> None:
    budget, page = _budget(plan), plan.page
    page.headline(_headline(budget))
    page.chart(_days_chart(budget))
    page.takeaway(_finding(budget).text)
    if plan.loaded and plan.loaded.active_parameters is None:
        st.warning("Every parameter counts as active, which overstates a mixture of experts.")
    page.section("Largest model", lambda: page.chart(_size_chart(budget)))
    plan.table("By number of GPUs", _records(budget), _COLUMNS)
    page.formulas(_formulas(budget))
