"""Which traces a viewer has open. They belong to that viewer's session alone."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import streamlit as st
from streamlit.typing import UploadedFile

from perfcore import units
from perfcore.errors import InputError
from perfcore.runner.analysis import Analysis, File
from perfcore.traces import files
from perfcore.traces.unpack import MAX_UNPACKED_BYTES
from perfcore.ui import streamlit_compat
from perfcore.ui.frame import address
from perfcore.ui.frame.shell import literal

TRACE, BEFORE = "trace.analysis", "trace.before"  # the two slots

_MODE = "profiler.mode"
_MODE_BOX = "profiler.mode.box"
_MODES = {"built-in": "Built in", "trace": "Your trace"}
_POLL_S = 0.5
_MOST_ERRORS = 5


def wants_own_trace() -> bool:
    """The switch at the top of the sidebar, kept in the URL as `view=trace`."""
    state = st.session_state
    # Back and Forward change the URL; a click changes the state.
    in_url = st.query_params.get("view", "").lower() == "trace"
    if not state.pop(f"{_MODE}.clicked", False) and (in_url or _MODE_BOX in state):
        state[_MODE] = "trace" if in_url else "built-in"
    mode = state[_MODE_BOX] = state.get(_MODE, "built-in")
    st.sidebar.segmented_control(
        "Profile",
        list(_MODES),
        format_func=_MODES.__getitem__,
        required=True,
        key=_MODE_BOX,
        on_change=lambda: _switch(state[_MODE_BOX]),
        width="stretch",
        label_visibility="collapsed",
    )
    if mode == "trace":
        address.write("trace", {"view": "trace"})
        state[f"{_MODE}.clicked"] = "view" not in st.query_params  # the write may still be to come
    elif in_url:
        del st.query_params["view"]
    return bool(mode == "trace")


def _switch(mode: str) -> None:
    st.session_state.update({_MODE: mode, f"{_MODE}.clicked": True})


def close(slot: str) -> None:
    state = st.session_state
    if analysis := state.pop(slot, None):
        analysis.close()
    if slot == TRACE:
        for key in ("trace.window", "trace.label", "trace.gpu"):
            state.pop(key, None)


def open_files(chosen: Sequence[File], slot: str = TRACE) -> None:
    close(slot)
    _switch("trace")
    try:
        files.check_count(len(chosen))
    except InputError as error:
        st.session_state[f"{slot}.refusal"] = str(error)
        return
    st.session_state[slot] = Analysis(chosen)


def _take_uploads(slot: str, key: str) -> None:
    """Empty the box. Streamlit would keep its files in memory, and copy them on every rerun."""
    state = st.session_state
    uploads = [upload for upload in state[key] if isinstance(upload, UploadedFile)]
    if not uploads:
        return
    open_files([(upload.name, upload.getvalue()) for upload in uploads], slot)
    state[f"{slot}.round"] = state.get(f"{slot}.round", 0) + 1
    for upload in uploads:
        streamlit_compat.release_upload(upload)


def uploader(slot: str, label: str, explanation: str) -> Analysis | None:
    state = st.session_state
    key = f"{slot}.upload.{state.get(f'{slot}.round', 0)}"
    st.sidebar.file_uploader(
        label,
        accept_multiple_files=True,
        key=key,
        help=explanation,
        max_upload_size=MAX_UNPACKED_BYTES // 10**6,
        on_change=_take_uploads,
        args=(slot, key),
    )
    if refusal := state.pop(f"{slot}.refusal", None):
        st.error(literal(refusal))
    analysis: Analysis | None = state.get(slot)
    if analysis:
        with st.sidebar.container(horizontal=True, vertical_alignment="center", wrap=False):
            names = analysis.names
            st.text(
                names[0] if len(names) == 1 else units.count(len(names), "file"), width="stretch"
            )
            st.button("Close", key=f"{slot}.close", size="small", on_click=close, args=(slot,))
    return analysis


def named_at_launch() -> list[Path]:
    """The only files on the server that a viewer can open."""
    return [Path(path) for path in json.loads(os.environ.get(files.LAUNCH_VARIABLE, "[]"))]


def launch_buttons(slot: str) -> None:
    def open_path(path: Path) -> None:
        try:
            open_files([(file.name, file) for file in files.expand([path])], slot)
        except InputError as error:
            st.session_state[f"{slot}.refusal"] = str(error)

    for number, path in enumerate(named_at_launch()):
        label = f"Open {literal(path.name)}"
        st.button(label, key=f"{slot}.launch.{number}", on_click=open_path, args=(path,))


def is_ready(analysis: Analysis, slot: str) -> bool:
    """Otherwise show the progress, or why nothing could be read."""
    if not analysis.loading.done():

        @st.fragment(run_every=_POLL_S)
        def progress() -> None:
            if analysis.loading.done() or st.session_state.get(slot) is not analysis:
                st.rerun()
            with st.container(horizontal=True, vertical_alignment="center"):
                st.progress(analysis.share, f"{analysis.stage}: {analysis.share:.0%}")
                st.button("Cancel", key=f"{slot}.cancel", on_click=close, args=(slot,))

        progress()
        return False
    analysis.loading.result()
    for error in analysis.errors[:_MOST_ERRORS]:
        st.error(literal(error))
    if len(analysis.errors) > _MOST_ERRORS:
        st.error(f"{len(analysis.errors) - _MOST_ERRORS} more files were refused.")
    return bool(analysis.labels)
