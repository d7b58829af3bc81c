"""An engine under load: throughput against each user's speed, beside any measured runs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from perfcore import files, units
from perfcore.errors import InputError
from perfcore.experiments import serving_settings as params
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.findings import words
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.serving import bench_results, findings
from perfcore.llm.serving.bench_results import BenchRun
from perfcore.llm.serving.plan import SERVER_CARDS, ServingPlan, Settings, plan_for
from perfcore.ui.charts import plots, serving
from perfcore.ui.charts.style import BLUE, Chart
from perfcore.ui.frame import uploads
from perfcore.ui.frame.layout import Metric, Origin
from perfcore.ui.frame.messages import as_text, show_notices
from perfcore.ui.inference import setup
from perfcore.ui.model_plan import Plan

LOADS = {"clients": "Clients", "rate": "Request rate"}
_ARRIVALS = Param(
    "arrivals",
    "Load",
    "clients",
    "A fixed number of clients, or requests that arrive at random",
    choices=(*LOADS,),
)
_LABELS = {param.name: param.label for param in params.PARAMS}
_RUNS = "inference.bench"
_MOST_RUNS = 100
_HEADLINE = (
    Metric("**TTFT**", "{ttft_s}", ["predicted mean", "{ttft_range}"], setup.TTFT),
    Metric("**TPOT**", "{tpot_s}", ["predicted mean", "{tpot_range}"], setup.TPOT),
    Metric(
        "**Tokens/s per GPU**",
        "{gpu_tokens_per_s}",
        ["predicted", "{tokens_per_s} in all"],
        "Output tokens only",
    ),
    Metric("**Tokens/s per user**", "{user_tokens_per_s}", ["predicted", "1 / TPOT"]),
    Metric("**Running**", "{running}", ["predicted requests", "the cache holds {cache_requests}"]),
)
_BY_CLIENTS = ("ttft_s", "tpot_s", "tokens_per_s", "gpu_tokens_per_s", "user_tokens_per_s")


def choose_lengths(plan: Plan) -> dict[str, Any]:
    usual = max(2, min(params.INPUT.default, plan.context_limit(params.MAX_TOKENS) // 2))
    both = replace(params.INPUT, default=usual), replace(params.OUTPUT, default=usual, low=2)
    return dict(zip(("input_tokens", "output_tokens"), plan.controls.numbers(*both), strict=True))


def choose_load(plan: Plan, kind: str) -> dict[str, Any]:
    if kind == "clients":
        return {"concurrency": plan.controls.number(params.CONCURRENCY, doublings(1, 4096))}
    (rate,) = plan.controls.numbers(replace(params.RATE, default=1.0, help=_ARRIVALS.help))
    if not rate:
        raise InputError("request_rate must be above 0")
    return {"request_rate": rate}


def _choose(plan: Plan) -> ServingPlan:
    controls, engine = plan.controls, setup.choose_engine(plan)
    deployment = setup.choose_deployment(plan, under_engine=True)
    given = choose_load(plan, controls.choice(_ARRIVALS, LOADS)) | choose_lengths(plan)
    given["slots"], given["step_tokens"] = controls.numbers(params.SLOTS, params.STEP)
    if "concurrency" in given:
        (given["requests_per_client"],) = controls.numbers(params.REQUESTS)
    layout = deployment.weights, deployment.cache, deployment.ranks, deployment.expert_ranks
    assert plan.loaded is not None, "its layers have been found"
    return plan_for(plan.loaded, plan.card, Settings(engine, *layout, **given), deployment.link)


def _uploaded_runs(plan: Plan) -> list[BenchRun]:
    held: dict[str, list[BenchRun]] = st.session_state.setdefault(_RUNS, {})

    def take(given: list[uploads.File]) -> None:
        for name, data in given:
            try:
                runs = bench_results.parse(files.text_of(data, bench_results.MAX_BYTES), name)
                others = sum(len(each) for file, each in held.items() if file != name)
                if others + len(runs) > _MOST_RUNS:
                    raise InputError(f"the page holds at most {_MOST_RUNS} runs")
                held[name] = runs
                for length in ("input_tokens", "output_tokens"):  # so that the curve is theirs
                    plan.controls.put(length, max(2, runs[0].load[length]))
            except InputError as error:
                uploads.refuse(_RUNS, InputError(f"cannot read {name}: {error}"))

    meaning = "The JSON of `vllm bench serve --save-result`. Set the cards and formats as they ran"
    label, limit_bytes = "Measured runs", bench_results.MAX_BYTES
    uploads.box(_RUNS, label, take, limit_bytes=limit_bytes, several=True, help=meaning)
    uploads.held(_RUNS, {name: partial(held.__delitem__, name) for name in held})
    return [run for runs in held.values() for run in runs]


def _compared(served: ServingPlan, run: BenchRun) -> dict[str, Any]:
    figures = served.changed(**run.load).figures()
    return {"run": run.name} | figures | bench_results.compared(figures, run.measured)


def _run_record(run: BenchRun, row: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"run": run.name}
    for name, error in bench_results.MEASURED.items():
        record |= {f"measured_{name}": run.measured[name], f"predicted_{name}": row[name]}
        record[error] = row[error]
    return record | {**run.load, "model_id": run.model_id}


def _curves(served: ServingPlan) -> dict[str, ServingPlan]:
    """The chosen number of cards first, and then its neighbours in a server that also fit."""
    tp, counts = served.settings.tp, possible_ranks(served.deployment.model)
    near = [n for n in counts if n < tp][-1:] + [n for n in counts if tp < n <= SERVER_CARDS][:1]
    plans = [served, *(served.changed(**served.split(count)) for count in near)]
    return {units.count(each.settings.tp, "card"): each for each in plans if each.fits}


def _parts_chart(served: ServingPlan) -> Chart:
    parts_s = sorted(findings.tpot_parts_s(served).items(), key=lambda part: -part[1])
    rows = [(name, {"predicted": time_s}) for name, time_s in parts_s if time_s > 0]
    return plots.stacked_bars("TPOT by cause", "", plots.SECONDS, {"predicted": BLUE}, rows)


def _by_clients(curves: dict[str, ServingPlan]) -> list[dict[str, Any]]:
    return [
        {"cards": each.settings.tp, "clients": clients}
        | {name: figures[name] for name in _BY_CLIENTS}
        for each in curves.values()
        for clients, _ in each.frontier()
        for figures in [each.changed(concurrency=clients, request_rate=None).figures()]
    ]


def _formulas(served: ServingPlan) -> list[str]:
    outcome, own, settings = served.outcome, served.times.overheads, served.settings
    assert outcome is not None, "only a plan that fits has times"
    shown, server, room = units.duration, served.server(), served.room
    parts_s = findings.tpot_parts_s(served)
    stalls_s = parts_s.pop(findings.STALLS)
    delay_s = served.times.delay_s(outcome.batch, server.context)
    lines = [
        f"the cache holds {units.size(room.room_bytes)} / {units.size(room.request_bytes)} a "
        f"request = {room.requests:,}",
        f"running = min(the load, slots, the cache, what {settings.step_tokens:,} tokens a step "
        f"keep up) = {units.number(outcome.running)}",
        f"decode step at a context of {server.context:,.0f} = "
        + " + ".join(f"{shown(time_s)} {name}" for name, time_s in parts_s.items()),
        f"host = {shown(own.step_s)} a step + {shown(own.sequence_s)} a sequence",
        f"TPOT = {shown(outcome.decode_s)} decode step + {shown(stalls_s)} of the other requests' "
        f"prefills = {shown(outcome.tpot_s)}",
        f"tokens/s = {units.number(outcome.requests_per_s)} requests/s · "
        f"{settings.output_tokens:,} tokens",
    ]
    if outcome.ttft_s:
        rest_s = outcome.ttft_s - delay_s - outcome.queue_s
        lines.append(
            f"TTFT = {shown(delay_s)} of the host and the step under way + "
            f"{shown(outcome.queue_s)} for a slot + {shown(rest_s)} of its own and earlier "
            f"prompts = {shown(outcome.ttft_s)}"
        )
    return lines


def _show_runs(plan: Plan, runs: Sequence[BenchRun], rows: Sequence[dict[str, Any]]) -> None:
    show_notices([note for run in runs for note in run.notes])
    label = "Measured by vllm bench serve, beside the prediction"
    origin = Origin("imported", label, plan.page.origin.record)
    records = [_run_record(run, row) for run, row in zip(runs, rows, strict=True)]
    plan.page.table("Measured runs", records, origin=origin, time_unit="ms")
    st.caption(
        "Each run is predicted at its own load and lengths, on the model, cards and formats in the "
        "sidebar, which its file does not record."
    )


def show(plan: Plan) -> None:
    served, page = _choose(plan), plan.page
    runs = _uploaded_runs(plan)
    plan.ready(served.settings.tp)
    for caveat in findings.caveats(served):
        if caveat not in served.loaded.notices:
            st.warning(as_text(caveat))
    for problem in filter(None, (findings.memory(served), findings.queue(served))):
        text = re.sub(r"(=\w+) (?=\w+=)", r"\1 with ", problem.text)
        st.warning(re.sub(r"(\w+)=", lambda name: f"{_LABELS[name[1]]} = ", text))
    if not served.fits:
        return
    figures, curves = served.figures(), _curves(served)
    for name in ("ttft", "tpot"):
        low, high = (units.duration(figures[f"{name}_{end}_s"]) for end in ("low", "high"))
        figures[f"{name}_range"] = f"{low} to {high}" if figures[f"{name}_s"] else "unstable"
    plan.headline(figures, *_HEADLINE)
    rows = [_compared(served, run) for run in runs]
    page.chart(serving.frontier(curves, {next(iter(curves)): rows or [figures]}))
    page.takeaway(words(findings.time(served)), words(bench_results.errors(rows)))
    st.caption(findings.ranges(served, each=True).text)
    if runs:
        _show_runs(plan, runs, rows)
    page.section("TPOT by cause", lambda: page.chart(_parts_chart(served)))
    plan.table("The plan as set", [served.figures()])
    plan.table("Predictions by clients", partial(_by_clients, curves))
    page.formulas(_formulas(served))
