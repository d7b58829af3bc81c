"""The upload box of every page. The page holds what it took, and the box lists that."""

from collections.abc import Callable, Mapping

import streamlit as st
from streamlit.typing import UploadedFile

from perfcore.errors import PerfcoreError
from perfcore.ui import streamlit_compat
from perfcore.ui.frame.messages import literal
from perfcore.ui.streamlit_compat import DeltaGenerator

File = tuple[str, bytes]  # its name and contents


def _hand_over(name: str, key: str, take: Callable[[list[File]], object]) -> None:
    """Then empty the box. Streamlit would keep its files in memory, and copy them on every run."""
    state = st.session_state
    given = state[key] if isinstance(state[key], list) else [state[key]]
    if uploads := [upload for upload in given if isinstance(upload, UploadedFile)]:
        files = [(upload.name, upload.getvalue()) for upload in uploads]
        for upload in uploads:
            streamlit_compat.release_upload(upload)
        state[f"{name}.round"] = state.get(f"{name}.round", 0) + 1
        try:
            take(files)
        except PerfcoreError as error:
            refuse(name, error)


def refuse(name: str, error: PerfcoreError) -> None:
    """From a callback, for the next drawing of the box of that name."""
    st.session_state.setdefault(f"{name}.refusals", []).append(str(error))


def box(
    name: str,
    label: str,
    take: Callable[[list[File]], object],
    *,
    limit_bytes: int,
    several: bool = False,
    help: str | None = None,
    where: DeltaGenerator = st.sidebar,
) -> None:
    """`take` is called once for each upload, before the page runs. It may raise or `refuse`."""
    key = f"{name}.upload.{st.session_state.get(f'{name}.round', 0)}"
    where.file_uploader(
        label,
        accept_multiple_files=several,
        key=key,
        help=help,
        max_upload_size=limit_bytes // 10**6,
        on_change=_hand_over,
        args=(name, key, take),
    )
    for refusal in st.session_state.pop(f"{name}.refusals", []):
        where.error(literal(refusal))


def held(
    name: str, files: Mapping[str, Callable[[], None]], where: DeltaGenerator = st.sidebar
) -> None:
    """Under a box: each file's name, beside a button that calls the function that removes it."""
    for number, (file, remove) in enumerate(files.items()):
        with where.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.text(file, width="stretch")
            st.button("Remove", key=f"{name}.remove.{number}", size="small", on_click=remove)
