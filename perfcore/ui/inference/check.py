"""The project's own decoder at the chosen load, beside the prediction."""

from collections.abc import Sequence

from perfcore import units
from perfcore.analysis.checks import Check
from perfcore.experiments.generate import GENERATE
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui import model_check
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan

_PHASES = {"prefill": "TTFT", "decode": "TPOT"}


def _bandwidth(plan: Plan, decoding: Check) -> Metric:
    time_s = decoding.row.time_s
    rate = time_s and decoding.row.cost.traffic_bytes / time_s
    lines = ["weights and cache; no embedding table"]
    if rate and plan.card.sheet:
        share = units.percent(rate / plan.card.sheet.bandwidth_bytes_per_s)
        lines.insert(0, f"{share} of the datasheet's")
    return Metric("**Decode bandwidth**, measured", units.bandwidth(rate), lines)


def show(plan: Plan, served: StaticBatch) -> None:
    def metrics(found: Sequence[Check]) -> list[Metric]:
        named = {(check.phase, check.row.variant): check for check in found}
        times = [
            model_check.figure_metric(
                label,
                named[phase, "graph"].time_s,
                units.duration,
                f"in eager mode {units.duration(named[phase, 'eager'].row.time_s)}",
            )
            for phase, label in _PHASES.items()
        ]
        return [*times, _bandwidth(plan, named["decode", "graph"])]

    deployment = served.deployment
    load = {"batch": served.batch, "context": served.context, "weights": deployment.weights}
    what = "Runs our own decoder with random weights, from a CUDA graph and in eager mode."
    if deployment.weights.startswith("int"):
        what += " Its prediction is for our integer kernels, which are slower than those above."
    refusal = ""
    if deployment.ranks > 1:
        refusal = "Tensor parallelism is predicted only: choose one card to check."
    elif deployment.cache != "bf16":
        refusal = f"An {deployment.cache} cache is predicted only: choose bf16 to check."
    settings = [load | {"phase": phase} for phase in _PHASES]
    plan.page.section(
        model_check.TITLE, model_check.show, plan, GENERATE, settings, what, metrics, refusal
    )
