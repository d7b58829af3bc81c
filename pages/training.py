"""Training: the memory and time of one step, and the days and cost of a whole run."""

import streamlit as st

from perfcore.experiments.spec import Param
from perfcore.llm.configs.style import is_checked
from perfcore.ui import model_picker
from perfcore.ui.frame.blocks import show_cards
from perfcore.ui.frame.planning import Planning
from perfcore.ui.frame.shell import one_line_errors
from perfcore.ui.training import check, run, step, step_charts, step_words

VIEWS = {"step": "One step", "run": "Whole run"}
DEFAULT_MODEL = "llama-3.2-1b"

plan = Planning("training", "Training", "Does it fit, how long will it take, and at what cost?")


def one_step() -> None:
    loaded = plan.pick_model(DEFAULT_MODEL)
    forecast = step.forecast_from_controls(plan, loaded)
    checked = is_checked(loaded)
    show_cards(step.cards(forecast, plan, checked=checked))
    left, right = st.columns(2)
    with left:
        plan.chart(step_charts.memory_chart(forecast))
    with right:
        plan.chart(step_charts.time_chart(forecast))
    st.markdown(f"- {step_words.memory_sentence(forecast)}\n- {step_words.time_sentence(forecast)}")
    notes = step_words.caveats(forecast, checked=checked)
    st.caption(" ".join([f"Times come from {plan.rates}.", *notes]))
    plan.formulas(step_words.formulas(forecast, plan.peak_flops_per_s(forecast.setup.matmul_dtype)))
    check.show(plan, forecast.setup)
    plan.table(
        "One change at a time", step.alternatives(forecast), columns=step.ALTERNATIVE_COLUMNS
    )
    if forecast.setup.gpus == 1:
        st.caption(step_words.link_basis(forecast))
    plan.chart(step_charts.timeline_chart(forecast))
    plan.table("Memory at the peak", step.parts(forecast))
    plan.table("Operators", step.operators(forecast), columns=step.OPERATOR_COLUMNS)


def whole_run() -> None:
    plan.loaded = model_picker.pick_model(plan.controls, DEFAULT_MODEL, "Just a parameter count")
    budget = run.budget_from_controls(plan)
    show_cards(run.cards(budget))
    left, right = st.columns(2)
    with left:
        plan.chart(run.days_chart(budget))
    with right:
        plan.chart(run.size_chart(budget))
    st.markdown(run.sentence(budget))
    if plan.loaded and plan.loaded.active_parameters is None:
        st.warning("Every parameter counts as active, which overstates a mixture of experts.")
    plan.formulas(run.formulas(budget))
    plan.table("By number of GPUs", run.records(budget), columns=run.COLUMNS)


plan.controls.presets(run.PRESETS)
view = plan.controls.choice(Param("view", "Plan", "step", "What to plan", choices=(*VIEWS,)), VIEWS)
with one_line_errors():
    {"step": one_step, "run": whole_run}[view]()
