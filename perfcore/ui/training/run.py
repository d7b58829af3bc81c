"""A whole training run: days, GPU-hours and cost, and the largest model whose state fits."""

from dataclasses import dataclass, replace
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.training.budget import FLOPS_PER_PARAMETER, Run, largest_model
from perfcore.llm.training.setup import PRECISIONS
from perfcore.results.types import Params
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, Axis, Chart
from perfcore.ui.frame.blocks import Card
from perfcore.ui.frame.controls import OWN_CHOICE, Fractional
from perfcore.ui.frame.planning import Plan, fit_verdict, parameter_count
from perfcore.ui.training.step import GPUS

_OWN_FIGURES = {"view": "run", "model": OWN_CHOICE}
PRESETS: dict[str, Params] = {
    "70B on 15T tokens": _OWN_FIGURES
    | {"parameters": 70, "tokens": 15_000, "gpus": 1024, "mfu": 50, "peak": 989.4},
    "8 × 80 GB": _OWN_FIGURES | {"gpus": 8, "memory": 80, "state": 16},
}
COLUMNS = {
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
    origin: str  # of the card's figures, where they are not the source's

    def largest_model(self, gpus: int) -> float:
        return largest_model(gpus, self.memory_bytes, self.bytes_per_parameter)


def budget_from_controls(plan: Plan) -> Budget:
    controls, loaded = plan.controls, plan.loaded
    if loaded:
        stored: float = loaded.parameters
        active = loaded.active_parameters or stored
    else:
        stored = active = controls.numbers(_PARAMETERS)[0] * _BILLION
    tokens, price = controls.numbers(_TOKENS, _PRICE)
    gpus = controls.number(replace(GPUS, default=64), doublings(1, 16384))
    mfu = controls.number(_MFU, range(5, 101, 5))
    peak_flops_per_s = plan.peak_flops_per_s(plan.half_dtype)
    own = [round(peak_flops_per_s / 1e12, 1), round(plan.device.memory_bytes / 1e9, 1)]
    card = controls.numbers(replace(_PEAK, default=own[0]), replace(_MEMORY, default=own[1]))
    (state,) = controls.numbers(_STATE)
    plan.ready()
    run = Run(active, tokens * _BILLION, gpus, card[0] * 1e12, mfu / 100, price)
    origin = (
        "" if card == own else f"Predicted for a card of {card[0]:g} TFLOP/s and {card[1]:g} GB"
    )
    return Budget(run, stored, card[1] * 1e9, state, origin)


def _days(run: Run) -> str:
    return f"{run.days:,.1f} days" if run.days >= 1 else f"{units.number(24 * run.days)} hours"


def cards(budget: Budget) -> list[Card]:
    run = budget.run
    counts = f"{parameter_count(run.parameters)} parameters, {parameter_count(run.tokens)} tokens"
    rate = f"{run.mfu:.0%} of {run.peak_flops_per_s / 1e12:g} TFLOP/s"
    each = f"{budget.bytes_per_parameter} B a parameter"
    return [
        Card("**Work**", f"{run.flops:.3g} FLOP".replace("e+", "e"), [counts]),
        Card("**Time**, predicted", _days(run), [f"{run.gpus:,} × {rate}"]),
        Card(
            "**Cost**, predicted",
            f"${units.number(run.cost)}",
            [f"{units.number(run.gpu_hours)} GPU-hours"],
        ),
        Card(
            "**Largest model**, state alone",
            parameter_count(budget.largest_model(run.gpus)),
            [f"{run.gpus:,} × {units.size(budget.memory_bytes)}, {each}"],
            "Weights, gradients and AdamW's state, fully sharded, with no room for activations.",
        ),
    ]


def sentence(budget: Budget) -> str:
    run = budget.run
    state = units.size(budget.stored_parameters * budget.bytes_per_parameter)
    verdict = fit_verdict(budget.stored_parameters, budget.largest_model(run.gpus))
    return (
        f"The model's {state} of state {verdict} these cards' memory, "
        f"before activations. More GPUs shorten the run at the same {units.number(run.gpu_hours)} "
        "GPU-hours only while the MFU holds."
    )


def records(budget: Budget) -> list[dict[str, Any]]:
    gpus = budget.run.gpus
    runs = [replace(budget.run, gpus=n) for n in sorted({gpus, *doublings(1, max(16384, gpus))})]
    return [
        {
            "gpus": run.gpus,
            "days": run.days,
            "gpu_hours": run.gpu_hours,
            "cost_dollars": run.cost,
            "largest_model_parameters": budget.largest_model(run.gpus),
        }
        for run in runs
    ]


def _line(budget: Budget, field: str, scale: float, unit: str) -> list[plots.Mark]:
    points = [(record["gpus"], record[field] / scale) for record in records(budget)]
    return [plots.selected(budget.run.gpus)] + [
        plots.point("predicted", x, y or None, f"{x:,} GPUs: {units.number(y)}{unit}")
        for x, y in points
    ]


def _chart(budget: Budget, title: str, key: str, y_title: str, rows: list[plots.Mark]) -> Chart:
    axes = Axis("GPUs", log=True, base=2), Axis(y_title, log=True)
    chart = plots.curves(title, key, axes, {"predicted": BLUE}, rows, height=350)
    return replace(chart, origin=budget.origin)


def days_chart(budget: Budget) -> Chart:
    key = f"At {budget.run.mfu:.0%} MFU throughout."
    return _chart(budget, "Time to train", key, "Days", _line(budget, "days", 1, " days"))


def size_chart(budget: Budget) -> Chart:
    rows = _line(budget, "largest_model_parameters", _BILLION, "B parameters")
    if stored := budget.stored_parameters:
        rows.append(plots.level(stored / _BILLION, f"this model: {parameter_count(stored)}"))
    key = f"State alone, at {budget.bytes_per_parameter} bytes a parameter."
    return _chart(budget, "Largest model", key, "Parameters, billions", rows)


def formulas(budget: Budget) -> list[str]:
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
