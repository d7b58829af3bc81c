"""Latency percentiles against request rate, and the rate at which the queue becomes unstable."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.llm.serving.engine import POLICIES, Run
from perfcore.llm.serving.load import CURVE_LOADS, MAX_REQUESTS, WARM_UP_SHARE, percentiles_s
from perfcore.llm.serving.step_times import PredictedTimes, StepTimes
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis, Chart
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import serving
from perfcore.ui.inference.serving import POLICY_COLOURS, Scene

_LOAD = Param("load", "Load, %", 50, "The request rate, as a share of in-flight capacity", 200)
_LATENCIES = {"first": "First token", "between": "Between", "last": "Last token"}
_TITLES = {"first": "Time to first token", "between": "Time between tokens", "last": "Whole answer"}
_LATENCY = Param("latency", "Latency", "first", "What the percentiles are of", choices=(*_TITLES,))
_LEAST_REQUESTS = 1000
_REQUESTS_PER_SLOT = 20
_QUEUE_MOMENTS = 150

Record = dict[str, Any]


def _record(policy: str, run: Run, rate_per_s: float) -> Record:
    record: Record = {"batching": policy, "requests_per_second": float(f"{rate_per_s:.4g}")}
    latencies = (run.to_first_token_s, run.between_tokens_s, run.to_last_token_s)
    for name, latencies_s in zip(_LATENCIES, latencies, strict=True):
        record |= {f"{name}_p{rank}_s": s for rank, s in percentiles_s(latencies_s).items()}
    return record


@st.cache_data(max_entries=32, show_spinner="Simulating")
def _curves(
    key: str, count: int, _scene: Scene, _times: StepTimes
) -> tuple[dict[str, float], list[Record]]:
    """Each policy's capacity, and its percentiles below that. `key` stands for the scene."""
    capacities, records = {}, []
    for policy in POLICIES:
        server = _scene.server(_times, policy)
        capacities[policy] = server.capacity_per_s()
        rates = [load * capacities[policy] for load in CURVE_LOADS]
        records += [_record(policy, server.run(count, rate), rate) for rate in rates]
    return capacities, records


def _latency_chart(
    records: list[Record], latency: str, capacities: Mapping[str, float], rate_per_s: float
) -> Chart:
    rows = [
        plots.point(
            record["batching"],
            record["requests_per_second"],
            record[column],
            f"{record['batching']}, p{rank}: {units.duration(record[column])}",
            kind,
        )
        for rank, kind in ((50, "line"), (99, "dotted"))
        for record in records
        if (column := f"{latency}_p{rank}_s") in record
    ]
    most = max(capacities.values())
    rows += [
        plots.selected(rate_per_s),
        plots.shaded(most, max(1.2 * most, rate_per_s), "unstable"),
    ]
    rows += [plots.limit(policy, rate) for policy, rate in capacities.items()]
    axes = Axis("Requests per second"), Axis("", log=True, unit="s")
    key = "Solid: median. Dotted: 99th percentile. Upright: capacity."
    return plots.curves(_TITLES[latency], key, axes, POLICY_COLOURS, rows)


def _queue_chart(runs: Mapping[str, Run], rate_per_s: float) -> Chart:
    rows = []
    for policy, run in runs.items():
        at_s = np.linspace(0, run.requests.arrival_s[-1], _QUEUE_MOMENTS)
        waiting = zip(at_s.tolist(), run.waiting(at_s).tolist(), strict=True)
        rows += [plots.point(policy, x, y, f"{policy}: {y:,} waiting") for x, y in waiting]
    axes = Axis("Time", unit="s"), Axis("Requests")
    key = f"At {units.number(rate_per_s)} requests/s."
    return plots.curves("Waiting for a slot", key, axes, POLICY_COLOURS, rows)


def _card(record: Record, latency: str, stable: bool) -> Card:
    label = f"**{record['batching'].capitalize()}**, {_TITLES[latency].lower()}"
    if not stable:
        return Card(label, "unstable", ["simulated; the queue only grows"])
    median, tail = (units.duration(record.get(f"{latency}_p{rank}_s")) for rank in (50, 99))
    return Card(label, median, [f"simulated median; 99th percentile {tail}"])


def _verdict(policy: str, rate_per_s: float, capacity_per_s: float) -> str:
    text = (
        f"- **{policy.capitalize()}** batching sustains {units.number(capacity_per_s)} requests/s"
    )
    if rate_per_s > capacity_per_s:
        growth = units.number(rate_per_s - capacity_per_s)
        return f"{text}, so its queue is **unstable** and grows by {growth} a second."
    if rate_per_s == capacity_per_s:
        return f"{text}. With nothing to spare, its queue is **unstable**."
    load = rate_per_s / capacity_per_s
    caveat = " This close to the limit, a longer run would show longer waits." * (load > 0.9)
    return f"{text}, so it runs at {units.percent(load)} of its capacity.{caveat}"


def show(plan: Plan) -> None:
    scene = serving.choose_scene(plan, default_slots=32)
    percent = plan.controls.number(_LOAD, range(10, 131, 10))
    latency = plan.controls.choice(_LATENCY, _LATENCIES)
    scene = serving.open_scene(plan, scene)
    serving.simulating(plan, scene.deployment)
    times = PredictedTimes(scene.deployment)
    count = min(MAX_REQUESTS, max(_LEAST_REQUESTS, _REQUESTS_PER_SLOT * scene.slots))
    capacities, records = _curves(repr(scene), count, scene, times)
    rate_per_s = percent / 100 * capacities["in-flight"]
    runs = {policy: scene.server(times, policy).run(count, rate_per_s) for policy in POLICIES}
    chosen = {policy: _record(policy, run, rate_per_s) for policy, run in runs.items()}
    stable = [policy for policy in POLICIES if rate_per_s < capacities[policy]]
    # An unstable queue's percentiles depend only on how long the run is, so none are shown.
    records = sorted(
        [*records, *(chosen[policy] for policy in stable)],
        key=lambda record: (record["batching"], record["requests_per_second"]),
    )
    capacity = f"simulated in-flight capacity {units.number(capacities['in-flight'])}/s"
    show_cards(
        [
            Card("**Request rate**", f"{units.number(rate_per_s)}/s", [capacity]),
            *(_card(chosen[policy], latency, policy in stable) for policy in POLICIES),
        ]
    )
    left, right = st.columns(2)
    with left:
        plan.chart(_latency_chart(records, latency, capacities, rate_per_s))
    with right:
        plan.chart(_queue_chart(runs, rate_per_s))
    st.markdown("\n".join(_verdict(name, rate_per_s, most) for name, most in capacities.items()))
    serving.caption(plan, scene.deployment, f"{count:,} requests at each rate, arriving at random.")
    plan.formulas(
        [
            *scene.formulas(times),
            "capacity = requests admitted a second from an endless queue = "
            + ", ".join(f"{units.number(most)} {name}" for name, most in capacities.items()),
            f"rate = {percent}% of in-flight capacity = {units.number(rate_per_s)}/s, Poisson",
            "first token = waiting + prefill; between tokens = a request's mean, stalls included",
            f"percentiles leave out the first {units.percent(WARM_UP_SHARE)} of the requests",
        ]
    )
    plan.table("Simulated latency", records)
