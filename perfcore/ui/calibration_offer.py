"""The offer to calibrate a live GPU, and a calibration's progress and outcome."""

import streamlit as st

from perfcore.calibration import run as calibrate
from perfcore.sources import LiveSource, Source
from perfcore.ui.frame.messages import literal
from perfcore.ui.frame.progress import show_progress

_WATCHED = "watched calibration"


def _start(source: LiveSource) -> None:
    st.session_state[_WATCHED] = calibrate.start(source)


def _show_outcome(run: calibrate.Run) -> None:
    if run.calibration is None:
        st.warning(f"The calibration was not stored: {literal(run.failure or '')}")
    elif not run.calibration.flaws:
        st.success(f"Calibrated in {run.calibration.took_s:.0f} s. Every prediction now uses it.")


def show(source: Source, *, again: bool = False) -> None:
    """Offer it until the card has a calibration of its own or, if `again`, always."""
    if not (isinstance(source, LiveSource) and source.device.is_gpu):
        return
    run = calibrate.latest(source)
    if run and not run.finished.is_set():
        st.session_state[_WATCHED] = run
        show_progress(run, "Calibrating", "cancel calibration")
        return
    if run and run == st.session_state.get(_WATCHED):
        _show_outcome(run)
    card = source.card()
    if card.kind == "calibrated" and not (again or card.notes):
        return
    with st.container(border=True, horizontal=True, vertical_alignment="center"):
        offer = "Calibrating fits the predictions to this very card. It takes under a minute."
        st.markdown(offer, width="stretch")
        st.button(
            "Calibrate again" if card.kind == "calibrated" else "Calibrate",
            key="calibrate",
            type="secondary" if card.kind == "calibrated" else "primary",
            on_click=_start,
            args=(source,),
        )
