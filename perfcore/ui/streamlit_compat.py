"""Everything that the app needs from Streamlit beyond its public API.

Nothing here hides a failure: tests/test_streamlit_compat.py runs each function against the
installed Streamlit, so that an upgrade which moves one of these internals fails there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from streamlit import config, runtime
from streamlit.delta_generator import DeltaGenerator as DeltaGenerator
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.typing import UploadedFile

HEALTH_PATH = "/_stcore/health"

_SCRIPT_FINISHED_MAX_BYTES = 512  # a longer message is not worth parsing to find out


def release_upload(upload: UploadedFile) -> None:
    """Free an upload that has been read. Streamlit would hold it until the session ends."""
    upload.truncate(0)
    context = get_script_run_ctx()
    if context and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
        context.uploaded_file_mgr.remove_file(context.session_id, upload.file_id)


def connection_check() -> Callable[[], bool]:
    """A function, for any thread, that tells whether the current viewer's tab is connected."""
    context = get_script_run_ctx()
    if context is None or not runtime.exists():  # no server, so no connection to lose
        return lambda: True
    return partial(runtime.get_instance().is_active_session, context.session_id)


def current_page() -> str:
    """What tells the page that is running from the others."""
    context = get_script_run_ctx()
    return context.page_script_hash if context else ""


def is_history_navigation() -> bool:
    """Whether the browser's Back or Forward asked for this run."""
    context = get_script_run_ctx()
    return context is not None and context.is_history_navigation


def drop_expired_sessions() -> None:
    """By itself, Streamlit drops an expired session only when another one ends."""
    instance: Any = runtime.get_instance()
    instance._session_mgr._session_storage._cache.expire()


def set_server_option(name: str, value: object) -> None:
    """`st.set_option` accepts only the options that a page may change."""
    config.set_option(name, value)


@dataclass(frozen=True)
class Rerun:
    """A page's request to be redrawn."""

    fragment_id: str  # empty for the whole page
    is_poll: bool  # a fragment's timer sent it, and it carries no click


def requested_rerun(frame: bytes) -> Rerun | None:
    """The rerun that a WebSocket frame from the browser asks for, if it asks for one."""
    try:
        message = BackMsg.FromString(frame)
    except DecodeError:
        return None  # Streamlit answers it
    if not message.HasField("rerun_script"):
        return None
    request = message.rerun_script
    clicked = any(widget.trigger_value for widget in request.widget_states.widgets)
    return Rerun(request.fragment_id, is_poll=request.is_auto_rerun and not clicked)


def ends_rerun(frame: bytes) -> bool:
    """Whether a WebSocket frame to the browser says that its redraw ran to the end."""
    if not 0 < len(frame) < _SCRIPT_FINISHED_MAX_BYTES:
        return False
    message = ForwardMsg.FromString(frame)
    cut_short = message.script_finished == ForwardMsg.FINISHED_EARLY_FOR_RERUN
    return message.HasField("script_finished") and not cut_short
