"""The block that runs a page's plan on the card, and sets the result beside the prediction."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.analysis import checks
from perfcore.analysis.checks import Check, Figure
from perfcore.analysis.explain import explanation
from perfcore.errors import InputError
from perfcore.experiments.spec import Experiment
from perfcore.experiments.whole_model import model_text
from perfcore.hardware import local
from perfcore.llm.configs.load import presets
from perfcore.results.types import Measurement, Params, Point
from perfcore.runner.queue import Job
from perfcore.sources import LiveSource, measuring_time_s
from perfcore.ui.frame import code_view
from perfcore.ui.frame.jobs import Jobs
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.messages import as_text, literal
from perfcore.ui.frame.progress import redraw_while
from perfcore.ui.model_plan import Plan

_KEPT_JOBS = 100


def figure_metric(
    label: str, figure: Figure, text: Callable[[float | None], str], more: str
) -> Metric:
    """`more` is a further line."""
    lines = [f"predicted {text(figure.predicted)}", more]
    if figure.error is not None:
        lines[0] += f", {units.percent(abs(figure.error))} {'high' if figure.error > 0 else 'low'}"
    if figure.extrapolated is not None:
        lines.append(f":orange[all layers: {text(figure.extrapolated)}, extrapolated]")
    fewer = "" if figure.whole is None else " on fewer layers"
    return Metric(f"**{label}**, measured{fewer}", text(figure.measured), lines)


def why_no_card() -> str:
    if not local.gpus():
        return f"It needs a GPU, and {local.why_no_gpu()}."
    if st.session_state["source"].startswith("cuda"):
        return "This card's ceilings come first: open the Overview to measure them."
    return "Pick a live GPU under Source."


def _fewer_layers(points: Sequence[Point], depth: int) -> str:
    cuts = [
        f"{params['layers']} of {depth} layers"
        + (f" in {params['phase']}" if "phase" in params else "")
        for params in (point.params for point in points)
        if params["layers"]
    ]
    if not cuts:
        return ""
    return f":orange[Only the first {' and '.join(cuts)} can be run], so the rest is extrapolated."


def _history(source: LiveSource) -> deque[Job]:
    """This viewer's checks, which are the only record of those of their own models."""
    key = f"checks on {source.device.uuid}"
    jobs: deque[Job] = st.session_state.setdefault(key, deque(maxlen=_KEPT_JOBS))
    return jobs


def _with_results(source: LiveSource, points: Sequence[Point]) -> list[Check]:
    rows = source.rows(points)
    results = (result for job in _history(source) for result in list(job.results))
    own = {r.key: r for r in results if isinstance(r, Measurement)}
    for row in rows:
        if row.key in own:
            row.attach(own, {})
    return checks.beside_whole(rows, source.predict)


def _show_results(plan: Plan, found: Sequence[Check], metrics: Sequence[Metric]) -> None:
    plan.page.headline(metrics)
    lines = []
    for check in found:
        row, lead = check.row, f"**{check.phase.capitalize()}**: " if check.phase else ""
        if row.measurement:
            reason = f" {literal(row.reason)}" if row.reason else ""
            shared = " Another process was using the card." if row.contended else ""
            lines.append(f"- {lead}{' '.join(explanation([row]))}{reason}{shared}")
    st.markdown("\n".join(lines))
    records = [check.record() for check in found if check.row.measurement]
    live = replace(plan.page.origin, kind="live")
    plan.page.table("Measured against predicted", records, origin=live, time_unit="ms")


def _show_code(plan: Plan, points: Sequence[Point], jobs: Jobs | None = None) -> None:
    if points:
        page = plan.page
        page.section("Code", lambda: code_view.show(page, page.source.rows(points), jobs))


def show(
    plan: Plan,
    experiment: Experiment,
    settings: Sequence[Params],
    what: str,
    metrics: Callable[[Sequence[Check]], list[Metric]],
    refusal: str = "",
) -> None:
    """`settings` are the points to run, without the model. `what` says what running them does."""
    assert plan.loaded is not None, "pick a model first"
    source, name = plan.page.source, plan.controls.values["model"]
    # The store is common to all viewers, so a model that one of them brought stays out of it.
    is_preset = name in presets()
    model = name if is_preset else model_text(plan.loaded)
    try:
        points = [
            checks.plan_point(experiment, each | {"model": model}, plan.card.device, source.predict)
            for each in ([] if refusal else settings)
        ]
    except InputError as error:
        refusal = f"It cannot be checked: {as_text(str(error))}."
    top = st.container(horizontal=True, vertical_alignment="center")
    if refusal or not isinstance(source, LiveSource):
        top.button("Run it", disabled=True)
        st.caption(refusal or f"{what} {why_no_card()}")
        _show_code(plan, [] if refusal else points)
        return
    top.empty()  # a fragment may write only to a container that is already in use
    st.caption(f"{what} {_fewer_layers(points, len(plan.layers().layers))}")
    jobs, history = Jobs(source, points), _history(source)

    def start() -> None:
        jobs.measure_now(source.rows(points), keep=is_preset)
        history.extend(filter(None, [jobs.job]))

    def is_running() -> bool:
        return any(job.running for job in history)

    def results() -> None:
        found = _with_results(source, points)
        done = any(check.row.measurement for check in found)
        if is_running():
            with top:
                jobs.progress(f"{history[-1].done} of {history[-1].total} done")
        else:
            took = units.duration(round(sum(measuring_time_s(check.row) for check in found)))
            label = "Run it again" if done else f"Run it (about {took})"
            top.button(label, key="check", type="secondary" if done else "primary", on_click=start)
        if history and history[-1] is jobs.job:
            jobs.troubles()
        if done:
            _show_results(plan, found, metrics(found))

    redraw_while(is_running, results)
    _show_code(plan, points, jobs)
