"""The progress of a task that all viewers share, such as a calibration or a health check."""

import threading
from typing import Protocol

import streamlit as st

_POLL_S = 0.5


class Task(Protocol):
    finished: threading.Event

    @property
    def progress(self) -> tuple[float, str]:
        """The share that is done, and the present stage."""

    def cancel(self) -> None: ...


def show_progress(task: Task, label: str, cancel_key: str) -> None:
    """A bar with a Cancel button. The page is drawn again once the task has finished."""

    @st.fragment(run_every=_POLL_S)
    def bar() -> None:
        if task.finished.is_set():
            st.rerun()
        share, stage = task.progress
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            st.progress(share, f"{label}: {stage}")
            st.button("Cancel", key=cancel_key, on_click=task.cancel)

    bar()
