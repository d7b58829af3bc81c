"""The controls that every view has: precision, cards and the link between them."""

from dataclasses import replace

import streamlit as st

from perfcore.costmodel.timing.collectives import usual_link
from perfcore.errors import InputError
from perfcore.experiments import serving_settings as params
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.sharding import possible_expert_ranks, possible_ranks
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.serving.overheads import SCHEDULERS
from perfcore.llm.serving.plan import usual_cache
from perfcore.ui import link_settings
from perfcore.ui.frame.messages import as_text
from perfcore.ui.model_plan import Plan

TTFT = "Time to first token: until a prompt, or a static batch of them, has been prefilled"
TPOT = "Time per output token: the mean time from one token of an answer to the next"

_CARDS = replace(params.TP, name="cards")
_BATCH = Param("batch", "Batch", 8, "Sequences served together", 65_536)


def choose_engine(plan: Plan) -> str:
    return plan.controls.choice(params.ENGINE, params.ENGINE.choice_labels)


def choose_deployment(
    plan: Plan, *, link_from_ranks: int | None = 2, under_engine: bool = False
) -> Deployment:
    """The link can be set from `link_from_ranks` cards on or, with None, not at all.

    `under_engine`, the cache starts as `perfcore infer` has it.
    """
    model, controls, loaded = plan.layers(), plan.controls, plan.loaded
    assert loaded is not None, "its layers have been found"
    weights = controls.choice(replace(params.WEIGHTS, default=loaded.weights))
    usual = usual_cache(plan.card, weights) if under_engine else params.CACHE.default
    cache = controls.choice(replace(params.CACHE, default=usual))
    possible = possible_ranks(model)
    ranks, groups = controls.number(_CARDS, possible), 1
    if ranks not in possible:
        choices = ", ".join(map(str, possible))
        raise InputError(f"This model's heads do not divide among {ranks} cards; choose {choices}")
    if (possible := possible_expert_ranks(model, ranks))[1:]:
        groups = controls.number(params.EP, possible)
        if groups not in possible:
            choices = ", ".join(map(str, possible))
            raise InputError(
                f"ep must divide both the {ranks} cards and the experts; choose {choices}"
            )
    link = usual_link(plan.card.sheet)
    if link_from_ranks is not None and ranks >= link_from_ranks:
        link = link_settings.choose(controls, plan.card, "all_reduce", ranks)
    return Deployment(model, plan.card, link, weights, cache, ranks, groups, loaded.checkpoint)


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
    if plan.loaded and plan.loaded.packed_bytes is None:
        st.warning(f"The checkpoint's format is not known, so {deployment.weights} stands in.")
    for clause in deployment.precision.substitutions:
        st.warning(f"{as_text(plan.card.device.name)} {clause}.")


def link_basis(deployment: Deployment) -> str:
    link = link_settings.described(deployment.link, "all_reduce", deployment.ranks)
    return f"Tensor parallelism is predicted only, {link}."


def show_basis(plan: Plan, deployment: Deployment, what: str = "", engine: str = "") -> None:
    """`engine` names the one whose overheads are added."""
    how = "are for fused kernels in a CUDA graph, with no host time"
    how = f"include {SCHEDULERS[engine].label}'s overheads" if engine else how
    text = f"{what} {plan.basis} They {how}."
    if deployment.ranks > 1:
        text += f" Work and memory are per card. {link_basis(deployment)}"
    st.caption(text)
