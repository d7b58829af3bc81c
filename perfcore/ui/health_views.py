"""The Health page's views: a check's button, progress and report, and the doctor's findings."""

from concurrent.futures import Future, ThreadPoolExecutor

import streamlit as st

from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.health import doctor, evidence, html, run
from perfcore.health.check import Check
from perfcore.health.records import to_json
from perfcore.health.report import Report, single
from perfcore.results.recorded import recorded_gpus
from perfcore.sources import LiveSource, Source
from perfcore.ui.frame import source_picker
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.progress import redraw_while, show_progress
from perfcore.ui.streamlit_compat import DeltaGenerator

_examiner = ThreadPoolExecutor(max_workers=1)


def _show_report(page: Page, report: Report, actions: DeltaGenerator) -> None:
    """The verdict, with the checks and timings behind it folded beneath."""
    name = f"health-{report.source}-{report.devices[0].evidence.created_at[:10]}"
    for label, build, extension, mime in (
        ("Download the report", lambda: html.document(report), "html", "text/html"),
        ("JSON", lambda: to_json(report), "json", "application/json"),
    ):
        actions.download_button(label, build, f"{name}.{extension}", mime, on_click="ignore")
    st.html(html.verdict(report))
    page.section("Every check and timing", lambda: st.html(html.details(report)))


def _start(source: LiveSource) -> None:
    run.start(source)


def _offer_recordings() -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption("To see what a healthy GPU's report looks like:", width="content")
        for gpu in recorded_gpus():
            label, name = f"Recorded {gpu.partition('-')[0].upper()}", f"recorded-{gpu}"
            st.button(label, size="small", on_click=source_picker.choose, args=(name,))


def _show_live(page: Page, source: LiveSource) -> None:
    check = run.latest(source)
    running = check is not None and not check.finished.is_set()
    if check and running:
        show_progress(check, "Checking", "cancel check")
    actions = st.container(border=check is None, horizontal=True, vertical_alignment="center")
    if check:
        if not running:
            actions.button("Check again", key="check", on_click=_start, args=(source,))
        if found := check.to_show:
            if found is not check.evidence:
                state = "is under way" if running else "was cancelled"
                st.caption(f"A newer check {state}, so this is the previous report.")
            _show_report(page, single(found), actions)
        return
    on_gpu = source.device.is_gpu
    actions.markdown(
        "The check times this card's ceilings and core kernels afresh, holds it at full load for "
        "half a minute, and reads its error counts. It should take under two minutes."
        if on_gpu
        else "On a CPU the check takes a few seconds. It gives figures but no verdict, as there "
        "is no healthy one to compare with.",
        width="stretch",
    )
    label = f"Check this {'GPU' if on_gpu else 'CPU'}"
    actions.button(label, key="check", type="primary", on_click=_start, args=(source,))


def show_health(page: Page) -> None:
    source = page.source
    if source.kind == "predicted" or not source.device.is_gpu:
        _offer_recordings()
    if isinstance(source, LiveSource):
        _show_live(page, source)
    elif source.kind == "recorded" and (found := evidence.from_recording(source.gpu)):
        _show_report(page, single(found), st.container(horizontal=True))
    else:
        st.info("A prediction has no health to check. Choose a live or recorded Source.")


@st.cache_resource(show_spinner=False)
def examination_of(device: Device) -> Future[list[Check]]:
    """It takes seconds, so viewers share the last one of each device."""
    return _examiner.submit(doctor.examine, device, for_gpu=True)


def show_doctor(source: Source) -> None:
    device = source.device if source.kind == "live" and source.device.is_gpu else local.find()
    examination = examination_of(device)

    def forget() -> None:
        if examination.done():
            examination_of.clear(device)

    def findings() -> None:
        if not examination.done():
            st.caption("Trying the driver, the libraries and the compilers…")
        else:
            st.html(html.checks_table(examination.result()))

    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption("What measuring needs, as `perfcore doctor` checks it.", width="stretch")
        st.button("Look again", on_click=forget)
    redraw_while(lambda: not examination.done(), findings)
