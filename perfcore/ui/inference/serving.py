"""What the simulated views share: the traffic's controls."""

from dataclasses import dataclass, replace

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.findings import misfit
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.serving.server import MAX_SLOTS, Server
from perfcore.llm.serving.step_times import StepTimes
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

    def server(self, times: StepTimes, policy: str) -> Server:
        return Server(self.traffic, times, self.slots, policy)

    def formulas(self, times: StepTimes) -> list[str]:
        prompt = self.traffic.prefix_tokens + self.traffic.prompt_tokens
        context = prompt + self.traffic.output_tokens / 2
        return [
            f"prefill of a mean prompt, {prompt:,} tokens = "
            f"{units.duration(times.prefill_s(prompt))}, predicted",
            f"decode step at a context of {context:,.0f} = "
            f"{units.duration(times.decode_s(1, context))} for one request and "
            f"{units.duration(times.decode_s(self.slots, context))} for {self.slots}, predicted",
        ]


def choose_scene(plan: Plan, default_slots: int) -> Scene:
    deployment, controls = setup.choose_deployment(plan), plan.controls
    slots = Param("slots", "Slots", default_slots, "The most requests served at once", MAX_SLOTS)
    chosen = controls.number(slots, doublings(1, MAX_SLOTS))
    usual = max(1, min(512, plan.context_limit(MAX_TOKENS) // 8))
    prompt, output = controls.numbers(
        Param("prompt", "Mean prompt", usual, "Tokens", MAX_TOKENS),
        Param("output", "Mean answer", max(1, usual // 2), "Tokens", MAX_TOKENS),
    )
    spread, seed = controls.numbers(_SPREAD, SEED)
    return Scene(deployment, Traffic(prompt, output, spread / 100, seed=seed), chosen)


def open_scene(plan: Plan, scene: Scene) -> Scene:
    """After the last control. No request is ever evicted, so every slot must hold the longest."""
    deployment, longest = scene.deployment, scene.traffic.longest_tokens
    setup.ready(plan, deployment, longest, "simulated")
    if problem := misfit(StaticBatch(deployment, 1, longest)):
        st.warning(
            f"Nothing can be served, since one request may reach {longest:,} tokens. {problem.text}"
        )
        st.stop()
    if deployment.memory.fits(scene.slots, longest):
        return scene
    slots = deployment.memory.largest_batch(longest)
    st.warning(
        f"Memory holds only {units.count(slots, 'request')} of the longest size, {longest:,} "
        f"tokens, so the simulation has {units.count(slots, 'slot')} instead of {scene.slots}."
    )
    plan.controls.values["slots"] = slots  # so that exports say what was simulated
    return replace(scene, slots=slots)
