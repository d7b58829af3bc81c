"""Redrawing a part of a page while work goes on elsewhere."""

import threading
from collections.abc import Callable
from typing import Protocol

import streamlit as st

from perfcore.ui.frame.messages import one_line_errors

_POLL_S = 0.5


class Task(Protocol):
    finished: threading.Event

    @property
    def progress(self) -> tuple[float, str]:
        """The share that is done, and the present stage."""

    def cancel(self) -> None: ...


def redraw_while(
    is_running: Callable[[], bool], draw: Callable[[], object], every_s: float = _POLL_S
) -> None:
    """Draw now, and poll while it runs. The whole page is drawn again once that changes."""
    polling = is_running()

    @st.fragment(run_every=every_s if polling else None)
    @one_line_errors()
    def part() -> None:
        if is_running() != polling:
            st.rerun()  # only a full run starts or stops the polling
        draw()

    part()


def show_progress(task: Task, label: str, cancel_key: str) -> None:
    """A bar with a Cancel button, for a task that all viewers share, such as a calibration."""

    def bar() -> None:
        if task.finished.is_set():  # since the page looked
            st.rerun()
        share, stage = task.progress
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            st.progress(share, f"{label}: {stage}")
            st.button("Cancel", key=cancel_key, on_click=task.cancel)

    redraw_while(lambda: not task.finished.is_set(), bar)
