"""Speculative decoding against acceptance rate and draft length."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.findings import Finding, filled
from perfcore.llm.configs import load
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.model import Model, active_parameters
from perfcore.llm.serving import speculation
from perfcore.llm.serving.speculation import MAX_DRAFT_TOKENS, ROUNDS, Round
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, Axis, Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import formulas, serving, setup
from perfcore.ui.model_plan import Plan

_OWN = "own"
_OWN_SHARE = 16  # of the layers, one in this many
_ACCEPTANCE = Param("acceptance", "Acceptance, %", 80, "Chance that a token is kept", 100, low=0)
_DRAFTED = Param("drafted", "Draft length", 4, "Tokens drafted each round", MAX_DRAFT_TOKENS)
_COLOURS = (BLUE, PURPLE, GREEN, ORANGE)
_SPEEDUP, _ACCEPTED = Axis("Speed-up, ×"), Axis("Acceptance, %")
_HEADLINE = (
    Metric("**Speed-up**", "{speedup_ratio}", ["simulated; {tokens_per_s} tokens/s"]),
    Metric("**TPOT**", "{tpot_s}", ["simulated; {plain_s} without a draft"], setup.TPOT),
    Metric("**Tokens a round**", "{tokens_simulated}", ["the formula gives {tokens_by_formula}"]),
)
_FORMULAS = """\
tokens a round = (1 − a^(k+1)) / (1 − a), with a = {percent}% and k = {drafted}: {tokens_by_formula}
round = {draft_s} to draft + {verify_s} to verify = {round_s}
speed-up = {tokens_simulated} simulated tokens · {plain_s} a plain step / round = {speedup_ratio}
the draft model holds {draft_bytes}"""

_simulated_tokens = lru_cache(maxsize=256)(speculation.simulated_tokens)


@cache
def _presets() -> dict[str, tuple[Model, int]]:
    loaded = (load.from_preset(name) for name in load.presets())
    return {one.name: (one.model, active_parameters(one.model)) for one in loaded if one.model}


_ANOTHER: dict[str, Any] = {"expert_ranks": 1, "checkpoint": None}  # what is the target's alone


def _choose_draft(plan: Plan, target: Deployment) -> Deployment:
    """A far smaller preset with the same size of vocabulary, or a few of the model's own layers."""
    model, size = target.model, active_parameters(target.model)
    drafts = {
        name: other
        for name, (other, active) in sorted(_presets().items(), key=lambda item: item[1][1])
        if other.vocabulary == model.vocabulary
        and 2 * active < size
        and target.ranks in possible_ranks(other)
    }
    depth = max(1, len(model.layers) // _OWN_SHARE)
    drafts[_OWN] = replace(model, layers=model.layers[:depth])
    meaning = (
        "It must share the model's tokenizer. It runs on the same cards, at the same precision"
    )
    param = Param("draft", "Draft model", next(iter(drafts)), meaning, choices=(*drafts,))
    name = plan.controls.choice(param, {_OWN: f"{depth} of its layers"}, menu=True)
    return replace(target, model=drafts[name], **({} if name == _OWN else _ANOTHER))


def _speedups(rounds: list[Round], percent: int, seed: int) -> list[float]:
    return speculation.speedups(rounds, _simulated_tokens(percent / 100, seed))


def _chart(title: str, axis: Axis, curves: dict[str, dict[int, float]], at: int) -> Chart:
    """The first curve is the chosen one."""
    marks = [plots.selected(at)]
    for index, (name, curve) in enumerate(curves.items()):
        marks += plots.line(name, curve.items(), "dotted" if index else "line")
    marks += plots.line("", [(min(curve), 1), (max(curve), 1)], "bound", "plain decoding")
    colours = dict(zip(curves, _COLOURS, strict=False))
    key = "Solid: as chosen. Grey: plain decoding."
    return plots.curves(title, key, (axis, _SPEEDUP), colours, marks, 340)


def _finding(records: list[dict[str, Any]], chosen: dict[str, Any]) -> Finding:
    best = max(records, key=lambda record: record["speedup_ratio"])
    finding = Finding("Speculation", "speculation", figures=chosen).with_detail(
        "A round takes {draft_s} to draft {drafted:token} and {verify_s} to verify them, against "
        "{plain_s} for a plain decode step."
    )
    if not best["drafted"]:
        return finding.with_detail("**No draft length pays** at this acceptance rate.")
    detail = "The best draft length is **{best}**, at {best_ratio}."
    return finding.with_detail(detail, best=best["drafted"], best_ratio=best["speedup_ratio"])


def show(plan: Plan) -> None:
    served, controls, page = setup.choose_batch(plan), plan.controls, plan.page
    target, batch, context = served.deployment, served.batch, served.context
    draft = _choose_draft(plan, target)
    percent = controls.number(_ACCEPTANCE, range(0, 101, 5))
    drafted, seed = controls.numbers(_DRAFTED, serving.SEED)
    setup.ready(plan, target, context, "simulated")
    extra = draft.memory.footprint(batch, context)
    extra_bytes = extra.weight_bytes + extra.cache_bytes + extra.state_bytes
    needed_bytes = served.footprint.total_bytes + extra_bytes
    if needed_bytes > (card_bytes := target.memory.capacity_bytes):
        st.warning(
            f"The two models do not fit: they need {units.size(needed_bytes)} on a card of "
            f"{units.size(card_bytes)}. The times are those of a card with room enough."
        )
    rounds = speculation.rounds(target, draft, batch, context)
    tokens, speedups = _simulated_tokens(percent / 100, seed), _speedups(rounds, percent, seed)
    records: list[dict[str, Any]] = [
        {
            "drafted": one.drafted,
            "tokens_simulated": round(tokens[one.drafted], 4),
            "tokens_by_formula": round(speculation.expected_tokens(percent / 100, one.drafted), 4),
            "draft_s": one.drafted * one.draft_step_s,
            "verify_s": one.check.time_s,
            "verify_limit": one.check.limit,
            "round_s": one.time_s,
            "tpot_s": one.time_s / tokens[one.drafted],
            "tokens_per_s": batch * tokens[one.drafted] / one.time_s,
            "speedup_ratio": speedups[one.drafted],
        }
        for one in rounds
    ]
    chosen = records[drafted] | {"plain_s": rounds[0].time_s}
    plan.headline(chosen, *_HEADLINE)
    by_rate = {p: _speedups(rounds, p, seed) for p in sorted({percent, *range(0, 101, 5)})}
    by_length = {f"{p}% accepted": dict(enumerate(by_rate[p])) for p in (percent, 50, 70, 90)}
    by_acceptance = {
        f"{k} drafted": {p: curve[k] for p, curve in by_rate.items()} for k in (drafted, 1, 4, 8)
    }
    page.chart(_chart("Speed-up against draft length", Axis("Tokens drafted"), by_length, drafted))
    page.takeaway(_finding(records, chosen).text)
    rollback = " Rolling back recurrent state is not charged." * bool(target.model.recurrences)
    assumed = "The acceptance rate is your assumption: it depends on both models and on the text."
    setup.show_basis(plan, target, f"{ROUNDS:,} rounds are simulated. {assumed}{rollback}")
    title = "Speed-up against acceptance"
    page.section(title, lambda: page.chart(_chart(title, _ACCEPTED, by_acceptance, percent)))
    plan.table("Simulated rounds", records)
    own = filled(_FORMULAS, chosen | {"percent": percent, "draft_bytes": extra_bytes})
    page.formulas([own, "", *formulas.of_pass(target, rounds[drafted].check)])
