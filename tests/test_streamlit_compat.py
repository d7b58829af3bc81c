"""Each use of Streamlit's internals, against the installed Streamlit. An upgrade fails here."""

import ast
import asyncio
import weakref
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import streamlit as st
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.Common_pb2 import FileURLs
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.runtime import Runtime, RuntimeConfig
from streamlit.runtime.memory_media_file_storage import MemoryMediaFileStorage
from streamlit.runtime.memory_session_storage import MemorySessionStorage
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.uploaded_file_manager import UploadedFileRec
from streamlit.testing.v1 import AppTest
from streamlit.typing import UploadedFile
from streamlit.web.server.starlette.starlette_app import create_streamlit_routes

from perfcore.ui import streamlit_compat as compat

ROOT = Path(__file__).parents[1]
PUBLIC = {"streamlit", "streamlit.typing", "streamlit.errors"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "streamlit":
            yield from (f"streamlit.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


def test_no_other_module_imports_streamlits_internals():
    users = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "app.py", *ROOT.glob("pages/*.py"), *ROOT.glob("perfcore/**/*.py"))
        if "streamlit" in path.read_text()
        for name in imported_modules(path)
        if name.partition(".")[0] == "streamlit" and name not in PUBLIC
    }
    assert users == {"perfcore/ui/streamlit_compat.py"}


def test_a_released_upload_is_gone_from_the_session():
    def script():
        import streamlit as st
        from streamlit.runtime.scriptrunner import get_script_run_ctx

        from perfcore.ui import streamlit_compat

        context, state = get_script_run_ctx(), st.session_state
        held = context.uploaded_file_mgr
        held.add_file(context.session_id, state["record"])
        state["before"] = len(held.get_files(context.session_id, ["id"]))
        streamlit_compat.release_upload(state["upload"])
        state["after"] = len(held.get_files(context.session_id, ["id"]))

    app, record = AppTest.from_function(script), UploadedFileRec("id", "a.json", "", b"content")
    app.session_state["record"] = record
    app.session_state["upload"] = upload = UploadedFile(record, FileURLs())
    state = app.run(timeout=60).session_state
    assert (state["before"], state["after"], upload.getvalue()) == (1, 0, b"")


def test_the_page_that_runs_and_what_asked_for_it(tmp_path):
    (tmp_path / "app.py").write_text(
        "import streamlit as st\nst.navigation(['first.py', 'second.py']).run()"
    )
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(
            "import streamlit as st\nfrom perfcore.ui import streamlit_compat as compat\n"
            "st.session_state['seen'] = compat.current_page(), compat.is_history_navigation()"
        )
    app = AppTest.from_file(tmp_path / "app.py", default_timeout=60)
    first, again = (app.run().session_state["seen"] for _ in range(2))
    second = app.switch_page("second.py").run().session_state["seen"]
    assert first == again != second and first[1] is False


def test_a_session_is_seen_to_connect_disconnect_and_expire(tmp_path, monkeypatch):
    """In a real runtime, whose frames are the ones that a browser would get."""
    script = "import streamlit as st\nfrom perfcore.ui import streamlit_compat as compat\n"
    (path := tmp_path / "page.py").write_text(script + "compat.seen = compat.connection_check()")
    monkeypatch.setattr(compat, "seen", None, raising=False)
    monkeypatch.setattr(Runtime, "_instance", None)
    storage, client = MemorySessionStorage(ttl_seconds=0.05), MagicMock(client_context=None)
    managers = MemoryMediaFileStorage("/media"), MemoryUploadedFileManager("/upload")

    def endings():
        sent = client.write_forward_msg.call_args_list
        return sum(compat.ends_rerun(call.args[0].SerializeToString()) for call in sent)

    async def visit():
        config = RuntimeConfig(
            script_path=str(path),
            media_file_storage=managers[0],
            uploaded_file_manager=managers[1],
            session_storage=storage,
        )
        await (server := Runtime(config)).start()
        session_id = server.connect_session(client, user_info={})
        server.handle_backmsg(session_id, BackMsg(rerun_script={}))
        async with asyncio.timeout(60):
            while not endings():
                await asyncio.sleep(0.01)
        assert compat.seen() and endings() == 1
        server.disconnect_session(session_id)
        assert not compat.seen()
        session = weakref.ref(storage.get(session_id))
        await asyncio.sleep(0.1)
        assert session() is not None
        compat.drop_expired_sessions()
        assert session() is None
        server.stop()
        await server.stopped

    asyncio.run(visit())


@pytest.mark.parametrize(
    ("message", "rerun"),
    [
        ({"rerun_script": {}}, compat.Rerun("", is_poll=False)),
        ({"rerun_script": {"fragment_id": "f", "is_auto_rerun": True}}, compat.Rerun("f", True)),
        (
            {
                "rerun_script": {
                    "is_auto_rerun": True,
                    "widget_states": {"widgets": [{"trigger_value": True}]},
                }
            },
            compat.Rerun("", is_poll=False),
        ),
        ({"stop_script": True}, None),
    ],
)
def test_frames_from_the_browser(message, rerun):
    assert compat.requested_rerun(BackMsg(**message).SerializeToString()) == rerun


def test_other_frames_are_not_reruns_or_their_ends():
    cut_short = ForwardMsg(script_finished=ForwardMsg.FINISHED_EARLY_FOR_RERUN)
    assert not compat.ends_rerun(cut_short.SerializeToString())
    assert compat.requested_rerun(b"\xff") is None


def test_a_server_option_can_be_set():
    before = st.get_option("runner.postScriptGC")
    for value in (not before, before):
        compat.set_server_option("runner.postScriptGC", value)
        assert st.get_option("runner.postScriptGC") is value


def test_the_health_check_is_where_the_guard_lets_it_through():
    assert compat.HEALTH_PATH in {route.path for route in create_streamlit_routes(MagicMock())}
