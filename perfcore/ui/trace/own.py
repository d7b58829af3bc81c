"""The Profiler page with a viewer's own trace."""

from functools import partial

import streamlit as st

from perfcore import units
from perfcore.hardware import catalogue
from perfcore.results import recorded
from perfcore.runner.analysis import Analysis
from perfcore.traces.compare import compare, counterpart
from perfcore.traces.report import Report
from perfcore.traces.unpack import MAX_UNPACKED_BYTES
from perfcore.ui.frame.shell import one_line_errors, set_up_page, show_heading
from perfcore.ui.trace import findings, listings, roofline, summary, timeline, uploads
from perfcore.ui.trace.sheet import TAB, Sheet, show_notices
from perfcore.ui.trace.uploads import BEFORE, TRACE

_TABS = ("Summary", "Findings", "Roofline", "Tables", "Timeline", "Compare")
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
    uploads.open_files([(f"recorded-{gpu}-{_EXAMPLE}.json", (trace or "").encode())])


def _invitation() -> None:
    st.markdown(
        "Drop a trace from `torch.profiler` into the sidebar, or all ranks together: `.json` or "
        f"`.json.gz`, up to {units.size(MAX_UNPACKED_BYTES)} unpacked. No GPU is needed, and no "
        "other viewer can see it. To record one:"
    )
    with st.container(border=True):
        st.text(_RECIPE)
    with st.container(horizontal=True):
        uploads.launch_buttons(TRACE)
        st.button("Try an example: naive attention, recorded", on_click=_open_example)
    if not uploads.named_at_launch():
        st.caption("For a trace that is already on the server, start with `perfcore --trace FILE`.")


def _choose(label: str, key: str, options: dict[str, str], explanation: str) -> str:
    """A widget's own state ends with its page, so the choice is kept beside it."""
    state = st.session_state
    value = state[f"{key}.box"] = (
        state[key] if state.get(key, "") in options else next(iter(options))
    )
    st.sidebar.selectbox(
        label,
        list(options),
        format_func=options.__getitem__,
        key=f"{key}.box",
        help=explanation,
        on_change=lambda: state.update({key: state[f"{key}.box"]}),
    )
    return str(value)


def _report(analysis: Analysis) -> Report:
    label = analysis.labels[0]
    if len(analysis.labels) > 1:
        label = _choose(
            "Show",
            "trace.label",
            {n: n for n in analysis.labels},
            "Whose findings, tables and timeline",
        )
    with st.spinner("Analysing"):
        report = analysis.report(label)
        if not (report.kernels and report.ops_by_shape):
            return report
        own = f"Its own: {catalogue.by_key(report.own_gpu).label}" if report.own_gpu else "None"
        cards = {"own": own} | {key: card.label for key, card in catalogue.catalogue().items()}
        gpu = _choose("Roofline of", "trace.gpu", cards, "The card whose datasheet sets the bounds")
        return report if gpu == "own" else analysis.report(label, gpu)


def _compare(report: Report, before: Analysis | None) -> None:
    if before is None:
        st.info("Drop the trace from before a change into the sidebar, under **Compare with**.")
        with st.container(horizontal=True):
            uploads.launch_buttons(BEFORE)
    elif uploads.is_ready(before, BEFORE):
        comparison = compare(before.report(counterpart(before.labels, report.label)), report)
        listings.show_comparison(Sheet(report, against=comparison.before), comparison)


def _tabs(analysis: Analysis, report: Report, before: Analysis | None) -> None:
    sheet = Sheet(report)
    draws = (
        partial(summary.show, sheet),
        partial(findings.show, sheet),
        partial(roofline.show, sheet),
        partial(listings.show_tables, sheet),
        partial(timeline.show, sheet, partial(analysis.window, report.label)),
        partial(_compare, report, before),
    )
    for tab, draw in zip(st.tabs(_TABS, key=TAB, on_change="rerun"), draws, strict=True):
        if tab.open:
            with tab:
                draw()


@one_line_errors()
def show() -> None:
    set_up_page()
    show_heading(st.container(key="heading"), "Profiler", "From a trace", "violet")
    st.caption("Where did the time go, and how much can be won back?")
    analysis = uploads.uploader(TRACE, "Trace", "One file, or one for each rank, chosen together")
    if analysis is None:
        _invitation()
        return
    if not uploads.is_ready(analysis, TRACE):
        return
    report = _report(analysis)
    before = uploads.uploader(BEFORE, "Compare with", "The trace from before a change")
    show_notices(report.notices)
    if report.ops or report.annotations:
        _tabs(analysis, report, before)
