"""The Profiler page with a viewer's own trace."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from perfcore import units
from perfcore.hardware import catalogue
from perfcore.results import recorded
from perfcore.runner.trace_analysis import Analysis
from perfcore.traces.compare import compare, counterpart
from perfcore.traces.report import Report
from perfcore.traces.unpack import MAX_UNPACKED_BYTES
from perfcore.ui.frame import widgets
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import one_line_errors, show_notices
from perfcore.ui.trace import findings, listings, roofline, slots, summary, timeline
from perfcore.ui.trace.slots import BEFORE, TRACE
from perfcore.ui.trace.view import TAB, TraceView

_EXAMPLE = "attention_naive"
_RECIPE = """from torch.profiler import profile, schedule

with profile(schedule=schedule(wait=1, warmup=1, active=3),
             record_shapes=True, profile_memory=True,
             on_trace_ready=lambda p: p.export_chrome_trace("trace.json.gz")) as profiler:
    for _ in range(5):
        train_step()
        profiler.step()"""


def _open_example() -> None:
    gpu = recorded.recorded_gpus()[0]
    recording = recorded.load(gpu, "profiler")
    assert recording is not None
    trace = next(p.trace for p in recording.profiles.values() if p.params["op"] == _EXAMPLE)
    slots.open_files([(f"recorded-{gpu}-{_EXAMPLE}.json", (trace or "").encode())])


def _invitation() -> None:
    st.markdown(
        "Drop a trace from `torch.profiler` into the sidebar, or all ranks together: `.json` or "
        f"`.json.gz`, up to {units.size(MAX_UNPACKED_BYTES)} unpacked. No GPU is needed, and no "
        "other viewer can see it. To record one:"
    )
    with st.container(border=True):
        st.text(_RECIPE)
    with st.container(horizontal=True):
        slots.launch_buttons(TRACE)
        st.button("Try an example: naive attention, recorded", on_click=_open_example)
    if not slots.named_at_launch():
        st.caption("For a trace that is already on the server, start with `perfcore --trace FILE`.")


def _choose(label: str, key: str, options: dict[str, str], explanation: str) -> str:
    """A widget's own state ends with its page, so the choice is kept beside it."""
    value = st.session_state.get(key, "")
    value = value if value in options else next(iter(options))
    put = partial(st.session_state.__setitem__, key)
    widgets.choice(
        st.sidebar, label, options, f"{key}.box", value, put, menu=True, help=explanation
    )
    return str(value)


def _report(analysis: Analysis) -> Report:
    label = analysis.labels[0]
    if len(analysis.labels) > 1:
        names = {name: name for name in analysis.labels}
        label = _choose("Show", "trace.label", names, "Whose findings, tables and timeline")
    with st.spinner("Analysing"):
        report = analysis.report(label)
        if not report.kernels:
            return report
        own = f"Its own: {catalogue.by_key(report.own_gpu).label}" if report.own_gpu else "None"
        cards = {"own": own} | {key: card.label for key, card in catalogue.catalogue().items()}
        gpu = _choose("Predict for", "trace.gpu", cards, "The card of the roofline and predictions")
        return report if gpu == "own" else analysis.report(label, gpu)


def _compare(page: Page, report: Report, before: Analysis | None) -> None:
    if before is None:
        st.info("Drop the trace from before a change into the sidebar, under **Compare with**.")
        with st.container(horizontal=True):
            slots.launch_buttons(BEFORE)
    elif slots.is_ready(before, BEFORE):
        comparison = compare(before.report(counterpart(before.labels, report.label)), report)
        listings.show_comparison(TraceView(page, report, against=comparison.before), comparison)


def _tabs(page: Page, analysis: Analysis, report: Report, before: Analysis | None) -> None:
    draws: dict[str, Callable[[TraceView], None]] = {
        "Summary": summary.show,
        "Findings": findings.show,
        "Roofline": roofline.show,
        "Tables": listings.show_tables,
        "Timeline": partial(timeline.show, look=partial(analysis.window, report.label)),
        "Compare": lambda view: _compare(page, report, before),
    }
    tabs = st.tabs([*draws], key=TAB, on_change="rerun")
    for tab, draw in zip(tabs, draws.values(), strict=True):
        if tab.open:
            with tab:
                draw(TraceView(page, report))


@one_line_errors()
def show(page: Page) -> None:
    page.cite(Origin("trace", "From a trace"))
    analysis = slots.box(TRACE, "Trace", "One file, or one for each rank, chosen together")
    before = analysis and slots.box(BEFORE, "Compare with", "The trace from before a change")
    report = _report(analysis) if analysis and slots.is_ready(analysis, TRACE) else None
    page.controls.finish()
    if analysis is None:
        _invitation()
    elif report:
        show_notices(report.notices)
        if report.ops or report.annotations:
            _tabs(page, analysis, report, before)
