"""The Findings tab."""

import streamlit as st

from perfcore import units
from perfcore.hardware import local
from perfcore.traces.findings.base import Evidence, Opportunity
from perfcore.ui.trace.view import TraceView, zoom

_SHOWN_CASES = 3


def _case(view: TraceView, case: Evidence, key: str) -> None:
    words, actions = st.columns([7, 3], vertical_alignment="center")
    words.text(f"{case.what}\n{case.detail}\n{case.figures.text}")
    with actions.container(horizontal=True, horizontal_alignment="right", gap="xsmall"):
        if case.window_s:
            st.button("Timeline", key=key, size="small", on_click=zoom, args=(*case.window_s, 0.15))
        if url := view.url(case.experiment):
            label = "Measure this shape" if local.gpus() else "Open this shape"
            st.link_button(label, url, size="small", icon=":material/open_in_new:")


def _finding(view: TraceView, finding: Opportunity) -> None:
    report = view.report
    share = units.percent(finding.gain_s / (report.summary.wall_s or report.end_s))
    with st.container(border=True):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.subheader(finding.title, anchor=False, width="content")
            gain = f"Estimated gain {units.duration(finding.gain_s)}, {share} of wall time"
            st.markdown(f":orange-badge[{gain}]")
        st.markdown(finding.advice)
        for number, case in enumerate(finding.evidence[:_SHOWN_CASES]):
            _case(view, case, f"trace.case.{finding.kind}.{number}")
        more = f"The largest {_SHOWN_CASES} of {finding.cases:,} cases. "
        st.caption(f"{more * (finding.cases > _SHOWN_CASES)}**The estimate:** {finding.basis}")


def show(view: TraceView) -> None:
    report = view.report
    if report.kernels and not report.ops_by_shape:
        st.caption(
            f"Without shapes, findings rest on names and times alone. {report.roofline_note}"
        )
    if not report.findings:
        st.info(
            "None of the known patterns costs time here."
            if report.kernels
            else "Findings need GPU work."
        )
        return
    st.caption("Gains are estimates for the whole trace. No time is counted twice, so they add up.")
    for finding in report.findings:
        _finding(view, finding)
    view.table("Evidence", report.evidence, hidden=("window_s",), folded=True)
