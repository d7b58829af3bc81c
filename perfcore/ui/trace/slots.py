"""Which traces a viewer has open. They belong to that viewer's session alone."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import streamlit as st

from perfcore import units
from perfcore.runner.trace_analysis import Analysis, File
from perfcore.traces import files
from perfcore.traces.unpack import MAX_UNPACKED_BYTES
from perfcore.ui.frame import uploads
from perfcore.ui.frame.messages import literal
from perfcore.ui.frame.progress import redraw_while
from perfcore.ui.frame.tabs import open_tab

TRACE, BEFORE = "trace.analysis", "trace.before"  # the two slots

_MOST_ERRORS = 5


def _close(slot: str) -> None:
    if analysis := st.session_state.pop(slot, None):
        analysis.close()
    if slot == TRACE:
        for key in ("trace.window", "trace.label", "trace.gpu"):
            st.session_state.pop(key, None)


def _remove(slot: str) -> None:
    """What a trace is compared with leaves with it, or it would turn up beside the next one."""
    _close(slot)
    _close(BEFORE)


def open_files(chosen: Sequence[File], slot: str = TRACE) -> None:
    """From a callback. Files that are refused leave the open ones as they are."""
    files.check_count(len(chosen))
    _close(slot)
    open_tab("view", "trace")
    st.session_state[slot] = Analysis(chosen)


def box(slot: str, label: str, explanation: str) -> Analysis | None:
    take = partial(open_files, slot=slot)
    uploads.box(slot, label, take, limit_bytes=MAX_UNPACKED_BYTES, several=True, help=explanation)
    analysis: Analysis | None = st.session_state.get(slot)
    if analysis:
        names = analysis.names
        name = names[0] if len(names) == 1 else units.count(len(names), "file")
        uploads.held(slot, {name: partial(_remove, slot)})
    return analysis


def named_at_launch() -> list[Path]:
    """The only files on the server that a viewer can open."""
    return [Path(path) for path in json.loads(os.environ.get(files.LAUNCH_VARIABLE, "[]"))]


def launch_buttons(slot: str) -> None:
    for number, path in enumerate(named_at_launch()):
        label = f"Open {literal(path.name)}"
        chosen = [(path.name, path)]
        st.button(label, key=f"{slot}.launch.{number}", on_click=open_files, args=(chosen, slot))


def is_ready(analysis: Analysis, slot: str) -> bool:
    """Otherwise show the progress, or why nothing could be read."""
    if not analysis.loading.done():

        def progress() -> None:
            if analysis.loading.done() or st.session_state.get(slot) is not analysis:
                st.rerun()
            with st.container(horizontal=True, vertical_alignment="center"):
                st.progress(analysis.share, f"{analysis.stage}: {analysis.share:.0%}")
                st.button("Cancel", key=f"{slot}.cancel", on_click=_remove, args=(slot,))

        redraw_while(lambda: not analysis.loading.done(), progress)
        return False
    analysis.loading.result()
    for error in analysis.errors[:_MOST_ERRORS]:
        st.error(literal(error))
    if len(analysis.errors) > _MOST_ERRORS:
        st.error(f"{len(analysis.errors) - _MOST_ERRORS} more files were refused.")
    return bool(analysis.labels)
