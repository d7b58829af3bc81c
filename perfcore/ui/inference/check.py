"""The project's own decoder at the chosen load, beside the prediction."""

from collections.abc import Sequence

from perfcore import units
from perfcore.analysis.checks import Check
from perfcore.experiments.generate import GENERATE
from perfcore.experiments.linear import BITS
from perfcore.ui import checking
from perfcore.ui.frame.blocks import Card
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference.summary import Outlook

_PHASES = {"prefill": "First token", "decode": "Between tokens"}


def _bandwidth_card(plan: Plan, decoding: Check) -> Card:
    time_s = decoding.row.time_s
    rate = time_s and decoding.row.cost.traffic_bytes / time_s
    lines = ["weights and cache; no embedding table"]
    if rate and plan.sheet:
        share = units.percent(rate / plan.sheet.bandwidth_bytes_per_s)
        lines.insert(0, f"{share} of the datasheet's")
    return Card("**Decode bandwidth**, measured", units.bandwidth(rate), lines)


def show(plan: Plan, outlook: Outlook) -> None:
    def cards(found: Sequence[Check]) -> list[Card]:
        named = {(check.phase, check.row.variant): check for check in found}
        times = [
            checking.figure_card(
                label,
                named[phase, "graph"].time_s,
                units.duration,
                f"in eager mode {units.duration(named[phase, 'eager'].row.time_s)}",
            )
            for phase, label in _PHASES.items()
        ]
        return [*times, _bandwidth_card(plan, named["decode", "graph"])]

    deployment = outlook.deployment
    load = {"batch": outlook.batch, "context": outlook.context, "weights": deployment.weights}
    what = "Runs our own decoder with random weights, from a CUDA graph and in eager mode."
    if deployment.weights in BITS:
        what += " Its prediction is for our integer kernels, which are slower than those above."
    refusal = ""
    if deployment.ranks > 1:
        refusal = "Tensor parallelism is predicted only: choose one card to check."
    elif deployment.cache != "bf16":
        refusal = f"An {deployment.cache} cache is predicted only: choose bf16 to check."
    settings = [load | {"phase": phase} for phase in _PHASES]
    checking.show(plan, GENERATE, settings, what, cards, refusal)
