"""A step-through of the online softmax, on one query and a few made-up keys."""

import math

import streamlit as st

from perfcore.costmodel.counts.online_softmax import State, online_softmax, softmax
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, ORANGE, Axis, Chart
from perfcore.ui.frame import widgets
from perfcore.ui.frame.view import View

# The maximum grows in the second and the fourth block, and holds in the third.
_SCORES = (0.5, 1.2, -0.3, 0.9, 2.0, 0.1, 1.1, -1.0, 0.4, 1.6, -0.5, 0.8, 0.2, 3.0, 1.4, 0.6)
_VALUES = (2, -1, 4, 0, 3, 1, -2, 5, 1, 2, 0, -3, 4, 1, -1, 2)
_BLOCK = 4
_STATES = {"earlier blocks": BLUE, "this block": ORANGE}


def _chart(last: State, now: State) -> Chart:
    marks = []
    for key, (score, value) in enumerate(zip(_SCORES, _VALUES, strict=True), 1):
        weight = top = math.exp(score - now.maximum) if key <= now.seen else 0.0
        state = [*_STATES][key > last.seen]
        tip = {"key": key, "score": score, "value": value, "weight": f"{weight:.3f}"}
        marks += plots.column(key, {state: weight}, {state: tip})
        if key <= last.seen and now.rescale < 1:
            top = weight / now.rescale
            marks.append(plots.point("", key, top, tip, "tick"))
        marks.append(plots.label(key, top, f"{score:g}", side="above"))
    axes = Axis("Key", names=True), Axis("exp(score − m)", span=(0, 1.1))
    legend = "Numbers: scores. Grey ticks: weights before this block rescaled them."
    return plots.curves("Weights so far", legend, axes, _STATES, marks, origin="A worked example")


def _arithmetic(last: State, now: State) -> str:
    scores = ", ".join(f"{score:g}" for score in _SCORES[last.seen : now.seen])
    rescale = f"{now.rescale:.3f}"
    return "\n".join(
        [
            f"scores  = {scores}",
            f"values  = {', '.join(map(str, _VALUES[last.seen : now.seen]))}",
            f"m       = max({last.maximum:g}, {scores}) = {now.maximum:g}",
            f"rescale = exp({last.maximum:g} − {now.maximum:g}) = {rescale}",
            f"sum     = {last.total:.3f} · {rescale} + {now.block_sum:.3f} = {now.total:.3f}",
            f"acc     = {last.acc:.3f} · {rescale} + {now.block_acc:.3f} = {now.acc:.3f}",
            f"output  = acc / sum = {now.output:.4f}",
        ]
    ).replace("-inf", "−∞")


def _meaning(last: State, now: State) -> str:
    if not last.seen:
        step = "The first block sets the maximum **m**, which keeps every exponential at most 1."
    elif now.rescale < 1:
        step = f"The maximum grew, so all that came before shrinks to {now.rescale:.0%} of itself."
    else:
        step = "The maximum held, so nothing is rescaled."
    weights = softmax(_SCORES[: now.seen])
    plain = sum(weight * value for weight, value in zip(weights, _VALUES, strict=False))
    return (
        f"{step} The block adds its weights to **sum**, and its weights times their values to "
        f"**acc**. Its scores are then dropped. An ordinary softmax over these {now.seen} keys, "
        f"with every score stored, gives **{plain:.4f}**."
    )


def show(view: View) -> None:
    st.caption("How a fused kernel does without the scores: one query, with its keys in blocks.")
    states = online_softmax(_SCORES, _VALUES, _BLOCK)
    picture, working = st.columns([3, 2])
    with working:
        blocks = range(1, len(states))
        step = widgets.pick("Block", blocks, "softmax.block", label_visibility="visible")
        last, now = states[step - 1 : step + 1]
        st.text(_arithmetic(last, now))
        st.markdown(_meaning(last, now))
    with picture:
        view.chart(_chart(last, now))
