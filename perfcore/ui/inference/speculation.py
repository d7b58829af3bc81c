"""Speculative decoding against acceptance rate and draft length."""

from dataclasses import replace
from functools import cache, lru_cache

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.llm.configs import load
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.model import Model, active_parameters
from perfcore.llm.serving import speculation
from perfcore.llm.serving.speculation import MAX_DRAFT_TOKENS, ROUNDS, Round
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, Axis, Chart
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import serving, setup, summary, wording

_OWN = "own"
_OWN_SHARE = 16  # of the layers, one in this many
_ACCEPTANCE = Param("acceptance", "Acceptance, %", 80, "Chance that a token is kept", 100, low=0)
_DRAFTED = Param("drafted", "Draft length", 4, "Tokens drafted each round", MAX_DRAFT_TOKENS)
_COLOURS = (PURPLE, GREEN, ORANGE)
_SPEEDUP = Axis("Speed-up, ×")

_simulated_tokens = lru_cache(maxsize=256)(speculation.simulated_tokens)


@cache
def _presets() -> dict[str, tuple[Model, int]]:
    loaded = (load.from_preset(name) for name in load.presets())
    return {one.name: (one.model, active_parameters(one.model)) for one in loaded if one.model}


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
    return replace(target, model=drafts[name])


def _speedups(rounds: list[Round], percent: int, seed: int) -> list[float]:
    return speculation.speedups(rounds, _simulated_tokens(percent / 100, seed))


def _chart(title: str, axis: Axis, curves: dict[str, dict[int, float]], at: int) -> Chart:
    """The first curve is the chosen one."""
    rows = [
        plots.point(name, x, y, f"{name}: {y:.2f}×", "dotted" if index else "line")
        for index, (name, curve) in enumerate(curves.items())
        for x, y in curve.items()
    ]
    ends = min(row["x"] for row in rows), max(row["x"] for row in rows)
    rows += [plots.point("", x, 1, "plain decoding", "bound") for x in ends]
    colours = dict(zip(curves, (BLUE, *_COLOURS), strict=False))
    key = "Solid: as chosen. Grey: plain decoding."
    return plots.curves(title, key, (axis, _SPEEDUP), colours, [plots.selected(at), *rows])


def _verdict(rounds: list[Round], speedups: list[float], drafted: int) -> str:
    plain, chosen = rounds[0], rounds[drafted]
    best = max(range(len(speedups)), key=speedups.__getitem__)
    advice = f"The best draft length is **{best}**, at {speedups[best]:.2f}×."
    return (
        f"Checking {drafted + 1} tokens, limited by {chosen.check.limit}, costs "
        f"{chosen.check.time_s / plain.time_s:.2f} plain steps, and drafting {drafted} costs "
        f"{drafted * chosen.draft_step_s / plain.time_s:.2f}. "
        + (advice if best else "**No draft length pays** at this acceptance rate.")
    )


def show(plan: Plan) -> None:
    outlook, controls = summary.choose_outlook(plan), plan.controls
    target, batch, context = outlook.deployment, outlook.batch, outlook.context
    draft = _choose_draft(plan, target)
    percent = controls.number(_ACCEPTANCE, range(0, 101, 5))
    drafted, seed = controls.numbers(_DRAFTED, serving.SEED)
    setup.ready(plan, target, context)
    extra = draft.memory.footprint(batch, context)
    extra_bytes = extra.weight_bytes + extra.cache_bytes + extra.state_bytes
    needed_bytes = target.memory.footprint(batch, context).total_bytes + extra_bytes
    if needed_bytes > target.card.device.memory_bytes:
        st.warning(
            f"The two models do not fit: a card has "
            f"{units.size(target.card.device.memory_bytes)} and "
            f"would need {units.size(needed_bytes)}. "
            "The times are those of a card with room enough."
        )

    serving.simulating(plan, target)
    rounds = speculation.rounds(target, draft, batch, context)
    tokens, speedups = _simulated_tokens(percent / 100, seed), _speedups(rounds, percent, seed)
    expected = [speculation.expected_tokens(percent / 100, one.drafted) for one in rounds]
    plain, chosen = rounds[0], rounds[drafted]
    rate = wording.token_rate(batch * tokens[drafted] / chosen.time_s)
    show_cards(
        [
            Card("**Speed-up**", f"{speedups[drafted]:.2f}×", [f"simulated; {rate}"]),
            Card(
                "**Between tokens**",
                units.duration(chosen.time_s / tokens[drafted]),
                [f"simulated; {units.duration(plain.time_s)} without a draft"],
            ),
            Card(
                "**Tokens a round**",
                f"{tokens[drafted]:.2f}",
                [f"simulated; the formula gives {expected[drafted]:.2f}"],
            ),
        ]
    )
    by_rate = {p: _speedups(rounds, p, seed) for p in sorted({percent, *range(0, 101, 5)})}
    by_length = {f"{p}% accepted": dict(enumerate(by_rate[p])) for p in (percent, 50, 70, 90)}
    by_acceptance = {
        f"{k} drafted": {p: curve[k] for p, curve in by_rate.items()} for k in (drafted, 1, 4, 8)
    }
    left, right = st.columns(2)
    with left:
        plan.chart(_chart("Against draft length", Axis("Tokens drafted"), by_length, drafted))
    with right:
        plan.chart(_chart("Against acceptance", Axis("Acceptance, %"), by_acceptance, percent))
    st.markdown(_verdict(rounds, speedups, drafted))
    rollback = " Rolling back recurrent state is not charged." * bool(target.model.recurrences)
    serving.caption(
        plan,
        target,
        f"{ROUNDS:,} rounds. The acceptance rate is your assumption: it depends on both models' "
        f"weights and on the text.{rollback}",
    )
    plan.formulas(
        [
            f"tokens a round = (1 − a^(k+1)) / (1 − a), or k + 1 at a = 1; with a = "
            f"{percent / 100:g} and k = {drafted}, {expected[drafted]:.3f}",
            f"round = {drafted} · {units.duration(chosen.draft_step_s)} to draft + "
            f"{units.duration(chosen.check.time_s)} to check = {units.duration(chosen.time_s)}",
            f"speed-up = {tokens[drafted]:.3f} simulated tokens · {units.duration(plain.time_s)} "
            f"a plain step / round = {speedups[drafted]:.2f}",
            f"the draft model holds {units.size(extra_bytes)}",
            "",
            *wording.time_formulas(target, chosen.check),
        ]
    )
    plan.table(
        "Simulated rounds",
        [
            {
                "drafted": one.drafted,
                "tokens_simulated": round(tokens[one.drafted], 4),
                "tokens_by_formula": round(expected[one.drafted], 4),
                "round_s": one.time_s,
                "check_s": one.check.time_s,
                "check_limit": one.check.limit,
                "speedup": round(speedups[one.drafted], 3),
            }
            for one in rounds
        ],
    )
