"""Latency percentiles against request rate, and the rate at which the queue becomes unstable."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.findings import Finding
from perfcore.llm.serving.engine import POLICIES, Run
from perfcore.llm.serving.server import CURVE_LOADS, WARM_UP_SHARE, percentiles_s
from perfcore.llm.serving.step_times import StepTimes
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis, Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import serving, setup
from perfcore.ui.inference.serving import POLICY_COLOURS, Scene
from perfcore.ui.model_plan import Plan

_LOAD = Param("load", "Load, %", 50, "The request rate, as a share of in-flight capacity", 200)
_LATENCIES = {"first": "TTFT", "between": "TPOT", "last": "End-to-end"}
_FIELDS = {"first": "ttft", "between": "tpot", "last": "end_to_end"}
_MEANINGS = {"first": setup.TTFT, "between": setup.TPOT, "last": "From arrival to the last token"}
_LATENCY = Param("latency", "Latency", "first", "What the percentiles are of", choices=(*_FIELDS,))
_QUEUE_MOMENTS = 150

Record = dict[str, Any]


def _record(policy: str, run: Run, rate_per_s: float) -> Record:
    record: Record = {"batching": policy, "requests_per_s": rate_per_s}
    latencies = (run.ttft_s, run.tpot_s, run.end_to_end_s)
    for name, latencies_s in zip(_FIELDS.values(), latencies, strict=True):
        record |= {f"{name}_p{rank}_s": s for rank, s in percentiles_s(latencies_s).items()}
    return record


@st.cache_data(max_entries=32, show_spinner="Simulating")
def _curves(key: str, _scene: Scene, _times: StepTimes) -> tuple[dict[str, float], list[Record]]:
    """Each policy's capacity, and its percentiles below that. `key` stands for the scene."""
    capacities, records = {}, []
    for policy in POLICIES:
        server = _scene.server(_times, policy)
        capacities[policy] = server.capacity_per_s()
        for load in CURVE_LOADS:
            rate = load * capacities[policy]
            records.append(_record(policy, server.run(server.requests_at(load), rate), rate))
    return capacities, records


def _latency_chart(
    records: list[Record], latency: str, capacities: Mapping[str, float], rate_per_s: float
) -> Chart:
    most = max(capacities.values())
    marks = [
        plots.selected(rate_per_s),
        plots.shaded(most, max(1.2 * most, rate_per_s), "unstable"),
    ]
    for policy, capacity_per_s in capacities.items():
        marks.append(plots.limit(policy, capacity_per_s))
        for rank, kind in ((50, "line"), (99, "dotted")):
            field = f"{_FIELDS[latency]}_p{rank}_s"
            own = (r for r in records if r["batching"] == policy and field in r)
            points = ((record["requests_per_s"], record[field]) for record in own)
            marks += plots.line(policy, points, kind, f"{policy}, p{rank}")
    axes = Axis("Requests per second"), Axis("", log=True, unit="s")
    key = "Solid: median. Dotted: 99th percentile. Upright: capacity."
    title = f"{_LATENCIES[latency]} against request rate"
    return plots.curves(title, key, axes, POLICY_COLOURS, marks, 340)


def _queue_chart(runs: Mapping[str, Run], rate_per_s: float) -> Chart:
    marks = []
    for policy, run in runs.items():
        at_s = np.linspace(0, run.requests.arrival_s[-1], _QUEUE_MOMENTS)
        marks += plots.line(policy, zip(at_s, run.waiting(at_s).tolist(), strict=True))
    axes = Axis("Time", unit="s"), Axis("Requests")
    key = f"At {units.number(rate_per_s)} requests/s."
    return plots.curves("Waiting for a slot", key, axes, POLICY_COLOURS, marks)


def _metric(record: Record, latency: str, stable: bool) -> Metric:
    label = f"**{record['batching'].capitalize()}**, {_LATENCIES[latency]}"
    if not stable:
        return Metric(label, "unstable", ["simulated; the queue only grows"])
    median, tail = (
        units.duration(record.get(f"{_FIELDS[latency]}_p{rank}_s")) for rank in (50, 99)
    )
    return Metric(label, median, [f"simulated median; 99th percentile {tail}"], _MEANINGS[latency])


def _load(policy: str, rate_per_s: float, capacity_per_s: float) -> Record:
    return {
        "batching": policy,
        "requests_per_s": rate_per_s,
        "capacity_per_s": capacity_per_s,
        "load_share": rate_per_s / capacity_per_s,
        "queue_growth_per_s": max(0.0, rate_per_s - capacity_per_s),
    }


def _finding(load: Record) -> Finding:
    subject, share = f"**{load['batching'].capitalize()}** batching", load["load_share"]
    if share > 1:
        verdict = "its queue is **unstable** and grows by {queue_growth_per_s} a second."
    elif share == 1:
        verdict = "it has nothing to spare, and its queue is **unstable**."
    else:
        verdict = "it runs at {load_share} of its capacity."
        verdict += " This close to the limit, a longer run would show longer waits." * (share > 0.9)
    finding = Finding(subject, "stable" if share < 1 else "unstable", share, figures=load)
    return finding.with_detail(f"{{subject}} sustains {{capacity_per_s}} requests/s, so {verdict}")


def show(plan: Plan) -> None:
    scene = serving.choose_scene(plan, default_slots=32)
    percent = plan.controls.number(_LOAD, range(10, 131, 10))
    latency = plan.controls.choice(_LATENCY, _LATENCIES)
    scene = serving.open_scene(plan, scene)
    times = scene.times()
    count = scene.server(times, "in-flight").requests_at(percent / 100)
    capacities, records = _curves(repr(scene), scene, times)
    rate_per_s = percent / 100 * capacities["in-flight"]
    runs = {policy: scene.server(times, policy).run(count, rate_per_s) for policy in POLICIES}
    chosen = {policy: _record(policy, run, rate_per_s) for policy, run in runs.items()}
    stable = [policy for policy in POLICIES if rate_per_s < capacities[policy]]
    # An unstable queue's percentiles depend only on how long the run is, so none are shown.
    records = sorted(
        [*records, *(chosen[policy] for policy in stable)],
        key=lambda record: (record["batching"], record["requests_per_s"]),
    )
    capacity = f"simulated in-flight capacity {units.number(capacities['in-flight'])}/s"
    plan.page.headline(
        [
            Metric("**Request rate**", f"{units.number(rate_per_s)}/s", [capacity]),
            *(_metric(chosen[policy], latency, policy in stable) for policy in POLICIES),
        ]
    )
    page, loads = plan.page, [_load(name, rate_per_s, most) for name, most in capacities.items()]
    page.chart(_latency_chart(records, latency, capacities, rate_per_s))
    page.takeaway(*(_finding(load).text for load in loads))
    setup.show_basis(
        plan, scene.deployment, f"At this rate, {count:,} requests arrive at random.", scene.engine
    )
    page.section("The queue over time", lambda: page.chart(_queue_chart(runs, rate_per_s)))
    plan.table("Load and capacity", loads)
    plan.table("Simulated latency", records)
    plan.page.formulas(
        [
            *scene.formulas(times),
            "capacity = requests admitted a second from an endless queue = "
            + ", ".join(f"{units.number(most)} {name}" for name, most in capacities.items()),
            f"rate = {percent}% of in-flight capacity = {units.number(rate_per_s)}/s, Poisson",
            "TTFT = the host + waiting + its prefill steps",
            "TPOT = a request's mean, stalls included",
            f"percentiles leave out the first {units.percent(WARM_UP_SHARE)} of the requests",
        ]
    )
