"""A whole training run: days, GPU-hours and cost, and the largest model whose state fits."""

from dataclasses import replace

import streamlit as st

from perfcore.analysis import training
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding, filled
from perfcore.llm.training.budget import BILLION, Run
from perfcore.results.types import Params
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, Axis, Chart
from perfcore.ui.frame.controls import OWN_CHOICE
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan, parameter_count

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
_HEADLINE = (
    Metric("**Work**", "{work} FLOP", ["{parameter_count} parameters, {token_count} tokens"]),
    Metric("**Time**", "{time}", ["predicted; {gpus} × {mfu:.0%} of {peak_tflops:g} TFLOP/s"]),
    Metric("**Cost**", "${cost_dollars}", ["predicted; {gpu_hours} GPU-hours"]),
    Metric(
        "**Largest model**",
        "{largest}",
        ["state alone, in {gpus} × {memory_bytes}"],
        "Weights, gradients and AdamW's state, fully sharded, with no room for activations.",
    ),
)
_FORMULAS = """\
FLOPs = 6 · {parameters:,.0f} active parameters · {tokens:,.0f} tokens = {work}
attention's own FLOPs are left out; the step view counts them
time = FLOPs / ({gpus} GPUs · {peak_tflops:g} TFLOP/s · {mfu:.0%} MFU) = {time}
cost = {gpu_hours:,.1f} GPU-hours · ${price_per_gpu_hour:g} = ${cost_dollars:,.2f}
largest model = {gpus} GPUs · {memory_bytes} / {bytes_per_parameter} B = {largest}"""


def _choose(plan: Plan) -> Run:
    controls, params = plan.controls, training.run_params(plan.card)
    if not plan.loaded:
        controls.numbers(params["parameters"])
    controls.numbers(params["tokens"], params["price"])
    gpus = controls.number(params["gpus"], doublings(1, 16384))
    controls.number(params["mfu"], range(5, 101, 5))
    peak, gb = controls.numbers(params["peak"], params["memory"])
    controls.numbers(params["state"])
    plan.ready(gpus)
    if (peak, gb) != (params["peak"].default, params["memory"].default):
        plan.cite("predicted", f"{gpus:,} × {peak:g} TFLOP/s, {gb:g} GB", on_this_card=False)
    return training.run_of(plan.loaded, controls.values)


def _chart(title: str, key: str, y_title: str, ys: dict[int, float], *marks: plots.Mark) -> Chart:
    line = plots.line("predicted", ys.items())
    axes = Axis("GPUs", log=True, base=2), Axis(y_title, log=True)
    return plots.curves(title, key, axes, {"predicted": BLUE}, [*marks, *line], height=380)


def _size_chart(run: Run, runs: list[Run]) -> Chart:
    marks = [plots.selected(run.gpus)]
    if stored := run.stored_parameters:
        marks.append(plots.level(stored / BILLION, f"this model: {parameter_count(stored)}"))
    key = f"State alone, at {run.bytes_per_parameter} bytes a parameter."
    sizes = {one.gpus: one.largest_model / BILLION for one in runs}
    return _chart("Largest model", key, "Parameters, billions", sizes, *marks)


def _finding(run: Run) -> Finding:
    cause = "fits" if run.stored_parameters <= run.largest_model else "does not fit"
    return Finding("The model's state", cause, figures=run.record()).with_detail(
        f"The model's {{state_bytes}} of state **{cause}** in these cards' {{all_memory_bytes}}, "
        "before activations. More GPUs shorten the run at the same cost only while the MFU holds."
    )


def show(plan: Plan) -> None:
    run, page = _choose(plan), plan.page
    runs = [replace(run, gpus=n) for n in sorted({run.gpus, *doublings(1, max(16384, run.gpus))})]
    figures = {
        **vars(run),
        **run.record(),
        "work": f"{run.flops:.3g}".replace("e+", "e"),
        "time": f"{run.days:,.1f} days" if run.days >= 1 else f"{24 * run.days:.3g} hours",
        "peak_tflops": run.peak_flops_per_s / 1e12,
        "parameter_count": parameter_count(run.parameters),
        "token_count": parameter_count(run.tokens),
        "largest": parameter_count(run.largest_model),
    }
    plan.headline(figures, *_HEADLINE)
    days, key = {one.gpus: one.days for one in runs}, f"At {run.mfu:.0%} MFU throughout."
    page.chart(_chart("Time to train", key, "Days", days, plots.selected(run.gpus)))
    page.takeaway(_finding(run).text)
    if plan.loaded and plan.loaded.active_parameters is None:
        st.warning("Every parameter counts as active, which overstates a mixture of experts.")
    page.section("Largest model", lambda: page.chart(_size_chart(run, runs)))
    plan.table("By number of GPUs", [one.record() for one in runs], _COLUMNS)
    page.formulas([filled(_FORMULAS, figures)])
