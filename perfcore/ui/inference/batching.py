"""Static against in-flight batching, as slots over time."""

from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.llm.serving.engine import POLICIES, Run
from perfcore.llm.serving.step_times import PredictedTimes
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, ORANGE, Axis, Chart, Spec, marks
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import serving, wording

_REQUESTS_PER_SLOT = 8
_MOST_DRAWN_SLOTS = 32


@cache
def _spec() -> Spec:
    x = Axis("Time", unit="s").encode(alt.X, "x")
    y = alt.Y("slot:O", title="Slot", axis=alt.Axis(labelOverlap=True, ticks=False))
    colour = charts.colour_by("phase", ["prefill", "decode"], [ORANGE, BLUE])
    shade = alt.Opacity("shade:Q", scale=None)
    return charts.to_spec(
        [
            marks("span")
            .mark_bar(height=alt.RelativeBandSize(0.8))
            .encode(x, y, colour, shade, x2="x2:Q", tooltip=alt.Tooltip("tip:N")),
            marks("prefill")  # its outline keeps it visible when it is under a pixel wide
            .mark_bar(height=alt.RelativeBandSize(0.8), fill=ORANGE, stroke=ORANGE, strokeWidth=1)
            .encode(x, y, x2="x2:Q", tooltip=alt.Tooltip("tip:N")),
            marks("end").mark_rule(opacity=0).encode(x),  # both pictures share one time axis
        ],
        height=320,
    )


def _picture(policy: str, run: Run, end_s: float) -> Chart:
    rows: list[dict[str, object]] = [{"kind": "end", "x": end_s}]
    turns = [0] * run.slots
    for index, slot in enumerate(run.slot.tolist()):
        if slot >= _MOST_DRAWN_SLOTS:
            continue
        turns[slot] += 1
        tip = (
            f"request {index + 1}: {run.requests.prompt_tokens[index]:,} tokens in, "
            f"{run.requests.output_tokens[index]:,} out"
        )
        common = {"kind": "span", "slot": slot + 1, "tip": tip}
        start_s, first_s, last_s = run.start_s[index], run.first_token_s[index], run.finish_s[index]
        shade = 0.85 if turns[slot] % 2 else 0.55
        rows.append(common | {"phase": "decode", "x": first_s, "x2": last_s, "shade": shade})
        rows.append(common | {"kind": "prefill", "x": start_s, "x2": first_s})
    key = "One bar a request; gaps are idle."
    key += f" First {_MOST_DRAWN_SLOTS} slots." if run.slots > _MOST_DRAWN_SLOTS else ""
    return Chart(f"{policy.capitalize()} batching", key, _spec(), pd.DataFrame(rows))


def _verdict(static: Run, in_flight: Run) -> str:
    gain = in_flight.tokens_per_s / static.tokens_per_s
    if gain < 1.02:
        return (
            "In-flight batching gains nothing here. It needs several slots, answers of unequal "
            f"length, and time spent decoding; prompts take {units.percent(static.prefill_share)}."
        )
    return (
        "A static batch waits for its longest answer, which leaves its slots idle for "
        f"**{units.percent(1 - static.occupancy)}** of the time. Refilling each slot at once cuts "
        f"that to **{units.percent(1 - in_flight.occupancy)}**. Feeding prompts, one at "
        f"a time, then takes {units.percent(in_flight.prefill_share)} of the run."
    )


def show(plan: Plan) -> None:
    scene = serving.open_scene(plan, serving.choose_scene(plan, default_slots=8))
    serving.simulating(plan, scene.deployment)
    times = PredictedTimes(scene.deployment)
    count = _REQUESTS_PER_SLOT * scene.slots
    runs = {policy: scene.server(times, policy).run(count) for policy in POLICIES}
    static, in_flight = runs.values()
    cards = [
        Card(
            f"**{policy.capitalize()}**",
            wording.token_rate(run.tokens_per_s),
            [f"simulated; slots {units.percent(run.occupancy)} busy"],
        )
        for policy, run in runs.items()
    ]
    gain = f"{in_flight.tokens_per_s / static.tokens_per_s:.2f}×"
    lengths = f"{units.duration(in_flight.duration_s)} against {units.duration(static.duration_s)}"
    show_cards([*cards, Card("**Gain**", gain, [f"simulated; {lengths}"])])
    end_s = max(run.duration_s for run in runs.values())
    for (policy, run), column in zip(runs.items(), st.columns(2), strict=True):
        with column:
            plan.chart(_picture(policy, run, end_s))
    st.markdown(_verdict(static, in_flight))
    serving.caption(
        plan, scene.deployment, f"{count:,} requests that are all waiting at the start."
    )
    plan.formulas(
        [
            *scene.formulas(times),
            *(
                f"{policy}: throughput = {run.tokens:,} tokens / {units.duration(run.duration_s)}; "
                f"busy = Σ (finish − start) / ({run.slots} slots · that) = "
                f"{units.percent(run.occupancy)}"
                for policy, run in runs.items()
            ),
        ]
    )
    plan.table(
        "Simulated requests",
        [
            {
                "batching": policy,
                "request": index + 1,
                "slot": int(run.slot[index]) + 1,
                "prompt_tokens": int(run.requests.prompt_tokens[index]),
                "answer_tokens": int(run.requests.output_tokens[index]),
                "start_s": float(run.start_s[index]),
                "first_token_s": float(run.first_token_s[index]),
                "finish_s": float(run.finish_s[index]),
            }
            for policy, run in runs.items()
            for index in range(count)
        ],
    )
