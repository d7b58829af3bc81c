"""The controls that every view has: precision, cards and the link between them."""

import streamlit as st

from perfcore.costmodel.timing.collectives import usual_link
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.precision import CACHE_DTYPES, WEIGHT_FORMATS
from perfcore.llm.inference.sharding import MAX_RANKS, possible_ranks
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui import link_settings
from perfcore.ui.frame.messages import as_text
from perfcore.ui.model_plan import Plan

TTFT = "Time to first token: until a prompt, or a static batch of them, has been prefilled"
TPOT = "Time per output token: the mean time from one token of an answer to the next"

_WEIGHTS = Param(
    "weights",
    "Weights",
    "bf16",
    "\n".join(f"- **{name}**: {form.description}" for name, form in WEIGHT_FORMATS.items()),
    choices=(*WEIGHT_FORMATS,),
)
_CACHE = Param("cache", "KV cache", "bf16", "How keys and values are stored", choices=CACHE_DTYPES)
_CARDS = Param("cards", "Cards", 1, "Cards that split each layer: tensor parallelism", MAX_RANKS)
_BATCH = Param("batch", "Batch", 8, "Sequences served together", 65_536)


def choose_deployment(plan: Plan, *, link_from_ranks: int | None = 2) -> Deployment:
    """The link can be set from `link_from_ranks` cards on or, with None, not at all."""
    model, controls = plan.layers(), plan.controls
    weights, cache = controls.choice(_WEIGHTS), controls.choice(_CACHE)
    possible = possible_ranks(model)
    ranks = controls.number(_CARDS, possible)
    if ranks not in possible:
        choices = ", ".join(map(str, possible))
        raise InputError(f"This model's heads do not divide among {ranks} cards; choose {choices}")
    link = usual_link(plan.card.sheet)
    if link_from_ranks is not None and ranks >= link_from_ranks:
        link = link_settings.choose(controls, plan.card, "all_reduce", ranks)
    return Deployment(model, plan.card, link, weights, cache, ranks)


def context_stops(plan: Plan) -> list[int]:
    last = min(plan.context_limit(MAX_CONTEXT), 2**20)
    return sorted({*doublings(min(16, last), last), last})


def choose_batch(plan: Plan, *, link_from_ranks: int | None = 2) -> StaticBatch:
    deployment = choose_deployment(plan, link_from_ranks=link_from_ranks)
    meaning = "Tokens in each sequence: the prompt, and what each new token attends to"
    context = Param("context", "Context", min(2048, plan.context_limit(2048)), meaning, MAX_CONTEXT)
    batch = plan.controls.number(_BATCH, doublings(1, 1024))
    return StaticBatch(deployment, batch, plan.controls.number(context, context_stops(plan)))


def ready(plan: Plan, deployment: Deployment, context: int, kind: str = "predicted") -> None:
    """After the last control: the model's line, and whatever stands in for what was asked."""
    plan.ready(deployment.ranks, context, kind)
    for clause in deployment.precision.substitutions:
        st.warning(f"{as_text(plan.card.device.name)} {clause}.")


def link_basis(deployment: Deployment) -> str:
    link = link_settings.described(deployment.link, "all_reduce", deployment.ranks)
    return f"Tensor parallelism is predicted only, {link}."


def show_basis(plan: Plan, deployment: Deployment, what: str = "") -> None:
    text = f"{what} {plan.basis} They are for fused kernels in a CUDA graph, with no host time."
    if deployment.ranks > 1:
        text += f" Work and memory are per card. {link_basis(deployment)}"
    st.caption(text)
