"""The project's own decoder at the chosen load, beside the prediction."""

from collections.abc import Sequence
from functools import partial

from perfcore import units
from perfcore.analysis.checks import Check
from perfcore.experiments.generate import CUBLAS, GENERATE, suits_matvecs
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


def _metrics(plan: Plan, found: Sequence[Check]) -> list[Metric]:
    named, times = {(check.phase, check.row.variant): check for check in found}, []
    for phase, label in _PHASES.items():
        eager = f"in eager mode {units.duration(named[phase, 'eager'].row.time_s)}"
        graph = named[phase, "graph"].time_s
        times.append(model_check.figure_metric(label, graph, units.duration, eager))
    if library := named.get(("decode", CUBLAS)):
        usual = "the kernels that this page assumes"
        times.append(
            model_check.figure_metric("TPOT with cuBLAS", library.time_s, units.duration, usual)
        )
    return [*times, _bandwidth(plan, named["decode", "graph"])]


def show(plan: Plan, served: StaticBatch) -> None:
    deployment = served.deployment
    load = {"batch": served.batch, "context": served.context, "weights": deployment.weights}
    what = "Runs our own decoder with random weights, from a CUDA graph and in eager mode."
    if deployment.weights.startswith("int"):
        what += " Its prediction is for our integer kernels, which are slower than those above."
    refusal = ""
    if plan.loaded and plan.loaded.stand_in:
        refusal = "A model whose layers have a stand-in is predicted only."
    elif deployment.ranks > 1:
        refusal = "Tensor parallelism is predicted only: choose one card to check."
    elif deployment.cache != "bf16":
        refusal = f"An {deployment.cache} cache is predicted only: choose bf16 to check."
    settings = [load | {"phase": phase} for phase in _PHASES]
    if plan.loaded and suits_matvecs(plan.loaded, settings[-1], plan.card.device):
        settings[-1]["variants"] = (*GENERATE.choose_variants(), CUBLAS)
        what += (
            " At batch 1 it decodes on matrix-vector kernels of its own. The TPOT above assumes"
            " cuBLAS's, so the step is timed both ways."
        )
    model_check.show(plan, GENERATE, settings, what, partial(_metrics, plan), refusal)
