"""What the simulated views share: the traffic's controls."""

from dataclasses import dataclass, replace

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.findings import misfit
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.serving import paging
from perfcore.llm.serving.engine import MAX_SLOTS
from perfcore.llm.serving.overheads import SCHEDULERS
from perfcore.llm.serving.server import Server
from perfcore.llm.serving.step_times import PredictedTimes, StepTimes
from perfcore.llm.serving.traffic import Traffic
from perfcore.ui.charts.style import BLUE, PURPLE
from perfcore.ui.inference import setup
from perfcore.ui.model_plan import Plan

MAX_TOKENS = 2**20
POLICY_COLOURS = {"static": PURPLE, "in-flight": BLUE}
SEED = Param("seed", "Seed", 0, "The same seed gives the same result", 2**32 - 1, low=0)

_SPREAD = Param("spread", "Spread, ±%", 80, "Lengths vary evenly by this much", 99, low=0)


@dataclass(frozen=True)
class Scene:
    deployment: Deployment
    traffic: Traffic
    slots: int
    engine: str

    def times(self, reused_tokens: int = 0) -> PredictedTimes:
        return PredictedTimes(self.deployment, self.engine, reused_tokens=reused_tokens)

    def server(self, times: StepTimes, policy: str) -> Server:
        return Server(self.traffic, times, self.slots, policy)

    def formulas(self, times: StepTimes) -> list[str]:
        prompt = self.traffic.prefix_tokens + self.traffic.prompt_tokens
        context = prompt + self.traffic.output_tokens / 2
        return [
            f"prefill of a mean prompt, {prompt:,} tokens = "
            f"{units.duration(times.step_s(0, 0, prompt, prompt))}, predicted",
            f"decode step at a context of {context:,.0f} = "
            f"{units.duration(times.step_s(1, context))} for one request and "
            f"{units.duration(times.step_s(self.slots, context))} for {self.slots}, predicted",
        ]


def choose_scene(plan: Plan, default_slots: int) -> Scene:
    engine, controls = setup.choose_engine(plan), plan.controls
    deployment = setup.choose_deployment(plan, under_engine=True)
    slots = Param("slots", "Slots", default_slots, "The most requests served at once", MAX_SLOTS)
    chosen = controls.number(slots, doublings(1, MAX_SLOTS))
    usual = max(1, min(512, plan.context_limit(MAX_TOKENS) // 8))
    prompt, output = controls.numbers(
        Param("prompt", "Mean prompt", usual, "Tokens", MAX_TOKENS),
        Param("output", "Mean answer", max(1, usual // 2), "Tokens", MAX_TOKENS),
    )
    spread, seed = controls.numbers(_SPREAD, SEED)
    return Scene(deployment, Traffic(prompt, output, spread / 100, seed=seed), chosen, engine)


def open_scene(plan: Plan, scene: Scene) -> Scene:
    """After the last control. There are no more slots than the paged cache holds requests."""
    deployment, longest = scene.deployment, scene.traffic.longest_tokens
    setup.ready(plan, deployment, longest, "simulated")
    if problem := misfit(StaticBatch(deployment, 1, longest)):
        st.warning(
            f"Nothing can be served, since one request may reach {longest:,} tokens. {problem.text}"
        )
        st.stop()
    traffic, reserves = scene.traffic, SCHEDULERS[scene.engine].reserves
    lengths = traffic.prefix_tokens + traffic.prompt_tokens, traffic.output_tokens
    if (slots := paging.room(deployment.memory, *lengths, reserves).requests) >= scene.slots:
        return scene
    st.warning(
        f"The cache holds only {units.count(slots, 'request')} of the mean size, so the simulation "
        f"has {units.count(slots, 'slot')} instead of {scene.slots}."
    )
    plan.controls.values["slots"] = slots  # so that exports say what was simulated
    return replace(scene, slots=slots)
