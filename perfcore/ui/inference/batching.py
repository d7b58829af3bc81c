"""Static against in-flight batching, as slots over time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfcore.findings import Finding
from perfcore.llm.serving.engine import POLICIES, Run
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, ORANGE, Axis, Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import serving, setup
from perfcore.ui.model_plan import Plan

_REQUESTS_PER_SLOT = 8
_MOST_DRAWN_SLOTS = 32  # of each policy
_NAMED_SLOTS = 8  # of each policy, as more labels would overlap
_LEAST_GAIN = 1.02
_RATE = Metric("**{name}**", "{tokens_per_s} tokens/s", ["simulated; slots {busy_share} busy"])
_GAIN = Metric("**Gain**", "{gain_ratio}", ["simulated; {duration_s} against {static_s}"])


def _picture(runs: Mapping[str, Run]) -> Chart:
    marks = []
    named: dict[str, str] = {}
    for policy, run in runs.items():
        rows = [f"{policy} {slot + 1}" for slot in range(min(run.slots, _MOST_DRAWN_SLOTS))]
        named |= {row: row for row in rows[:: math.ceil(len(rows) / _NAMED_SLOTS)]}
        for slot, row in enumerate(rows):
            for turn, index in enumerate(np.flatnonzero(run.slot == slot)):
                tip = (
                    f"request {index + 1}: {run.requests.prompt_tokens[index]:,} tokens in, "
                    f"{run.requests.output_tokens[index]:,} out"
                )
                first_s, shade = run.first_token_s[index], 0.55 if turn % 2 else 0.85
                marks += [
                    plots.span("decode", row, first_s, run.finish_s[index], tip, opacity=shade),
                    plots.span("prefill", row, run.start_s[index], first_s, tip),
                ]
    key = "One bar a request; gaps are idle."
    key += f" First {_MOST_DRAWN_SLOTS} slots." if run.slots > _MOST_DRAWN_SLOTS else ""
    axes = Axis("Time", unit="s"), Axis("Slot", names=True, ticks=named)
    colours = {"prefill": ORANGE, "decode": BLUE}
    return plots.curves("Slots over time", key, axes, colours, marks, 420)


def _record(policy: str, run: Run, static: Run) -> dict[str, Any]:
    return {
        "batching": policy,
        "tokens_per_s": run.tokens_per_s,
        "gain_ratio": run.tokens_per_s / static.tokens_per_s,
        "tokens": run.tokens,
        "duration_s": run.duration_s,
        "busy_share": run.occupancy,
        "idle_share": 1 - run.occupancy,
        "prefill_share": run.prefill_share,
    }


def _finding(static: Mapping[str, Any], in_flight: Mapping[str, Any]) -> Finding:
    if in_flight["gain_ratio"] < _LEAST_GAIN:
        return Finding("In-flight batching", "no gain").with_detail(
            "{subject} gains nothing here. It needs several slots, answers of unequal length, and "
            "time spent decoding; prefill takes {prefill_share}.",
            **static,
        )
    return Finding("A static batch", "idle slots", static["idle_share"]).with_detail(
        "{subject} waits for its longest answer, which leaves its slots idle for "
        "**{static_share}** of the time. Refilling each slot at once cuts that to "
        "**{idle_share}**. Steps that prefill then take {prefill_share} of the run.",
        static_share=static["idle_share"],
        **in_flight,
    )


def show(plan: Plan) -> None:
    scene = serving.open_scene(plan, serving.choose_scene(plan, default_slots=8))
    times = scene.times()
    count = _REQUESTS_PER_SLOT * scene.slots
    runs = {policy: scene.server(times, policy).run(count) for policy in POLICIES}
    static, in_flight = (_record(policy, run, runs["static"]) for policy, run in runs.items())
    gain = _GAIN.of(in_flight | {"static_s": static["duration_s"]})
    rates = (_RATE.of(r | {"name": r["batching"].capitalize()}) for r in (static, in_flight))
    plan.page.headline([*rates, gain])
    plan.page.chart(_picture(runs))
    plan.page.takeaway(_finding(static, in_flight).text)
    setup.show_basis(
        plan, scene.deployment, f"All {count:,} requests are waiting at the start.", scene.engine
    )
    plan.table("Static against in-flight", [static, in_flight])
    plan.table(
        "Simulated requests",
        lambda: [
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
    throughput = "tokens/s = tokens generated / the run's duration"
    plan.page.formulas(
        [*scene.formulas(times), throughput, "busy = Σ (finish − start) / (slots · duration)"]
    )
