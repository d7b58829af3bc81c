"""What the views of a static batch share: the headline, and the blocks beneath the chart."""

from typing import Any

import streamlit as st

from perfcore.findings import words
from perfcore.llm.inference import findings
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import formulas, setup
from perfcore.ui.model_plan import Plan

PHASES = {"decode": "TPOT", "prefill": "TTFT"}
_HEADLINE = (
    Metric("**TTFT**", "{ttft_s}", ["predicted", "roofline {ttft_roofline_s}"], setup.TTFT),
    Metric("**TPOT**", "{tpot_s}", ["predicted", "roofline {tpot_roofline_s}"], setup.TPOT),
    Metric("**Tokens/s**", "{tokens_per_s}", ["predicted, in decode", "{each_per_s} a sequence"]),
)


def record(plan: Plan, served: StaticBatch) -> dict[str, Any]:
    return served.record() | plan.room(served.deployment.memory, served.batch, served.context)


def open_view(plan: Plan, served: StaticBatch) -> None:
    """After the last control: notices, and the headline."""
    setup.ready(plan, served.deployment, served.context)
    if problem := findings.misfit(served):
        st.warning(f"{problem.text} The times are those of a card with room enough.")
    room = plan.room_metrics(served.deployment.memory, served.batch, served.context)
    plan.headline(served.record() | {"each_per_s": 1 / served.decode.time_s}, *_HEADLINE, *room)


def show_limits(plan: Plan, served: StaticBatch) -> None:
    plan.page.takeaway(*(words(findings.limit(served, phase), bold=True) for phase in PHASES))
    setup.show_basis(plan, served.deployment)


def show_details(plan: Plan, served: StaticBatch) -> None:
    changes = {"as set": served} | served.alternatives
    plan.table(
        "What a change would do",
        lambda: [{"change": name} | record(plan, other) for name, other in changes.items()],
    )
    plan.table("Decode and prefill", [findings.phase_figures(served, phase) for phase in PHASES])
    plan.page.formulas(formulas.of_batch(served))
