"""What the predicted views share: the two phases at the chosen load, as cards and as records."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.llm.inference.forward import decode, prefill
from perfcore.ui.charts import plots
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import setup, wording


@dataclass(frozen=True)
class Outlook:
    deployment: Deployment
    batch: int
    context: int

    @cached_property
    def first(self) -> PassTime:
        return self.deployment.time(prefill(self.batch, self.context))

    @cached_property
    def following(self) -> PassTime:
        return self.deployment.time(decode(self.batch, self.context))

    @cached_property
    def fits(self) -> bool:
        return self.deployment.memory.fits(self.batch, self.context)

    def record(self) -> dict[str, Any]:
        held = self.deployment.memory.footprint(self.batch, self.context)
        return {
            "fits": "yes" if self.fits else "no",
            "first_token_s": self.first.time_s,
            "between_tokens_s": self.following.time_s,
            "tokens_per_second": float(f"{self.following.tokens_per_s:.5g}"),
            "decode_limit": self.following.limit,
            "memory_bytes": held.total_bytes,
            "first_token_roofline_s": self.first.roofline_s,
            "between_tokens_roofline_s": self.following.roofline_s,
        }

    def formulas(self) -> list[str]:
        return [
            *wording.time_formulas(self.deployment, self.first),
            *wording.time_formulas(self.deployment, self.following),
            *wording.memory_formulas(self.deployment, self.batch, self.context),
        ]


def choose_outlook(plan: Plan, *, link_from_ranks: int | None = 2) -> Outlook:
    deployment = setup.choose_deployment(plan, link_from_ranks=link_from_ranks)
    return Outlook(deployment, *setup.choose_load(plan))


def time_bar(row: str, parts_s: dict[str, float], label: str) -> list[plots.Mark]:
    return plots.stack(row, parts_s, {k: units.duration(s) for k, s in parts_s.items()}, label)


def open_view(plan: Plan, outlook: Outlook) -> None:
    """After the last control: notices, and the headline numbers."""
    deployment, batch, context = outlook.deployment, outlook.batch, outlook.context
    setup.ready(plan, deployment, context)
    if problem := wording.misfit(deployment, batch, context):
        st.warning(f"{problem} The times are those of a card with room enough.")
    first, following, memory = outlook.first, outlook.following, deployment.memory
    limit = setup.context_limit(plan)
    longest = memory.largest_context(batch, limit)

    def timed(label: str, one: PassTime, meaning: str) -> Card:
        lines = [f"predicted; roofline {units.duration(one.roofline_s)}"]
        return Card(f"**{label}**", units.duration(one.time_s), lines, meaning)

    show_cards(
        [
            timed("First token", first, "Until every prompt of the batch has been fed"),
            timed("Between tokens", following, "One decode step of the whole batch"),
            Card(
                "**Throughput**",
                wording.token_rate(following.tokens_per_s),
                [f"predicted; {units.number(1 / following.time_s)} for each sequence"],
                "While decoding",
            ),
            Card(
                "**Largest batch**",
                f"{memory.largest_batch(context):,}",
                [f"predicted; longest context {longest:,}"],
                "The batch that fits at this context, and the context that fits at this batch"
                + (", which is the model's own limit" if longest == limit else ""),
            ),
        ]
    )


def show_limits(plan: Plan, outlook: Outlook) -> None:
    phases = (outlook.following, outlook.first)
    st.markdown("\n".join(f"- {wording.limit(outlook.deployment, one)}" for one in phases))
    st.caption(wording.basis(outlook.deployment, plan.rates))
