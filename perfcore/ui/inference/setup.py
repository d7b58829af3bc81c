"""The controls that every view has: precision, cards and the link between them."""

import streamlit as st

from perfcore.costmodel.counts.collectives import ASSUMED_HOP_S, Link
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.precision import CACHE_DTYPES, WEIGHT_FORMATS
from perfcore.llm.inference.sharding import MAX_RANKS, possible_ranks
from perfcore.ui.frame.controls import Fractional
from perfcore.ui.frame.planning import Plan
from perfcore.ui.frame.shell import literal
from perfcore.ui.inference import wording

_WEIGHTS = Param(
    "weights",
    "Weights",
    "bf16",
    "\n".join(f"- **{name}**: {form.description}" for name, form in WEIGHT_FORMATS.items()),
    choices=(*WEIGHT_FORMATS,),
)
_CACHE = Param("cache", "KV cache", "bf16", "How keys and values are stored", choices=CACHE_DTYPES)
_CARDS = Param("cards", "Cards", 1, "Cards that split each layer: tensor parallelism", MAX_RANKS)
_HOP = Fractional(
    "hop_us", "Hop, µs", ASSUMED_HOP_S * 1e6, "Latency from one card to the next", 1000, low=0
)
_BATCH = Param("batch", "Batch", 8, "Sequences served together", 65_536)


def _link(plan: Plan, shown: bool) -> Link:
    gb_per_s, hop_us = plan.link.default, _HOP.default
    if shown:
        gb_per_s, hop_us = plan.controls.numbers(plan.link, _HOP)
    return Link(gb_per_s * 1e9, hop_us * 1e-6)


def choose_deployment(plan: Plan, *, link_from_ranks: int | None = 2) -> Deployment:
    """The link can be set from `link_from_ranks` cards on or, with None, not at all."""
    model, controls = plan.layers(), plan.controls
    weights, cache = controls.choice(_WEIGHTS), controls.choice(_CACHE)
    possible = possible_ranks(model)
    ranks = controls.number(_CARDS, possible)
    if ranks not in possible:
        choices = ", ".join(map(str, possible))
        raise InputError(f"this model's heads do not divide among {ranks} cards; choose {choices}")
    link = _link(plan, shown=link_from_ranks is not None and ranks >= link_from_ranks)
    return Deployment(model, plan.source.card(), link, weights, cache, ranks)


def context_limit(plan: Plan) -> int:
    return (plan.loaded and plan.loaded.max_context) or MAX_CONTEXT


def context_stops(plan: Plan) -> list[int]:
    last = min(context_limit(plan), 2**20)
    return sorted({*doublings(min(16, last), last), last})


def choose_load(plan: Plan) -> tuple[int, int]:
    """Batch and context."""
    meaning = "Tokens in each sequence: the prompt, and what each new token attends to"
    context = Param("context", "Context", min(2048, context_limit(plan)), meaning, MAX_CONTEXT)
    batch = plan.controls.number(_BATCH, doublings(1, 1024))
    return batch, plan.controls.number(context, context_stops(plan))


def ready(plan: Plan, deployment: Deployment, context: int) -> None:
    """After the last control: the model's line, and whatever stands in for what was asked."""
    plan.ready()
    if deployment.ranks > 1:
        plan.label = f"Predicted only, for {wording.hardware(deployment)}"
    name = literal(deployment.card.device.name)
    notes = [f"{name} {clause}." for clause in deployment.precision.substitutions]
    if context > context_limit(plan):
        notes.append(
            f"A sequence of {context:,} tokens is beyond the model's "
            f"{context_limit(plan):,} positions."
        )
    if notes:
        st.warning(" ".join(notes))
