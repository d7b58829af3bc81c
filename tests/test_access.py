"""A real server on loopback with a token: what is reachable, and what viewers leave behind."""

import json
import re
import socket
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import MagicMock
from urllib.parse import quote

import psutil
import pytest
import streamlit
from starlette.routing import WebSocketRoute
from streamlit.web.server.starlette.starlette_app import create_streamlit_routes
from trace_helpers import document, kernel
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from benchmarks.socket_viewer import SocketViewer, serving
from perfcore.server.pacing import Pace

PAGES = [path.stem for path in (Path(__file__).parents[1] / "pages").glob("*.py")]
METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")
PREDICTED = "source=predicted-h100-sxm"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {"HF_HUB_OFFLINE": "1", "STREAMLIT_SERVER_DISCONNECTED_SESSION_TTL": "1"}
    with serving(port, tmp_path_factory.mktemp("served"), environment) as server:
        yield server


def ask(server, path, method="GET", body=None, **headers):
    connection = HTTPConnection(server.address, timeout=60)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def opened(server, link):
    viewer = SocketViewer(server, link)
    assert viewer.watch(60, until_drawn=True)
    return viewer


def shown(viewer):
    return " ".join(map(str, viewer.elements.values()))


def watch_until(viewer, condition):
    for _ in range(600):
        if condition():
            return
        viewer.watch(0.1)
    pytest.fail(shown(viewer))


def test_no_route_is_reachable_without_the_token(server):
    routes = create_streamlit_routes(MagicMock())
    paths = {re.sub(r"\{.*?\}", "x", route.path) or "/" for route in routes}
    assert {"/media/x", "/_stcore/stream", "/_stcore/upload_file/x/x", "/"} <= paths
    assets = Path(streamlit.__file__).with_name("static")
    asset = f"/{next(assets.glob('static/js/*.js')).relative_to(assets)}"
    assert ask(server, asset, **server.headers)[0] == 200
    paths |= {asset, "/index.html", "/app/static/x", *(f"/{page}?m=1" for page in PAGES)}
    paths |= {"/_stcore/health/", "/_stcore/health/../metrics", "/matmul/_stcore/health"}
    reached = {(m, path) for path in paths for m in METHODS if ask(server, path, m)[0] != 401}
    assert reached == {("GET", "/_stcore/health"), ("HEAD", "/_stcore/health")}
    for route in routes:
        if isinstance(route, WebSocketRoute):
            address = f"ws://{server.address}{route.path}"
            with pytest.raises(InvalidStatus, match="403"), connect(address, proxy=None):
                pass


def test_no_path_on_the_server_can_be_read(server, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 2, "canary": "sesame"}
    (secret := tmp_path / "config.json").write_text(json.dumps(config))
    for folder in ("", "/static", "/app/static", "/media", "/component/x"):
        for tail in (f"/{secret}", "/.." * 12 + str(secret), "/%2e%2e" * 12 + str(secret)):
            assert b"sesame" not in ask(server, folder + tail, **server.headers)[1]

    names = ("model", "trace", "file", "path", "calibration", "plugin")
    query = "&".join(f"{name}={quote(str(secret))}" for name in names)
    with (viewer := opened(server, f"training?{PREDICTED}&{query}")).socket:
        assert shown(viewer).count("That setting is ignored") == len(names)
    for way, kind, complaint in (("hub", "text_input", "Hub name"), ("paste", "text_area", "JSON")):
        with (viewer := opened(server, f"training?{PREDICTED}&model={way}")).socket:
            (field,), (send,) = (
                viewer.find(kind),
                viewer.find("button", {"hub": "Fetch"}.get(way, "Read")),
            )
            viewer.rerun(
                {"id": field.id, "string_value": str(secret)},
                {"id": send.id, "trigger_value": True},
            )
            assert viewer.watch(60, until_drawn=True)
            assert complaint in viewer.errors[0]


def upload(server, viewer, name, content):
    head = f'--b\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
    headers = server.headers | {
        "Content-Type": "multipart/form-data; boundary=b",
        "X-Xsrftoken": server.cookies["_streamlit_xsrf"],
    }
    path = f"/_stcore/upload_file/{viewer.session_id}/its-id"
    assert ask(server, path, "PUT", head.encode() + content + b"\r\n--b--\r\n", **headers)[0] == 204


def choose_upload(viewer):
    files = {"uploaded_file_info": [{"file_id": "its-id"}]}
    viewer.rerun({"id": viewer.find("file_uploader")[0].id, "file_uploader_state_value": files})
    assert viewer.watch(60, until_drawn=True)


def test_an_upload_is_its_viewers_alone_and_is_freed_when_they_leave(server):
    owner, other = (opened(server, f"profiler?view=trace&{PREDICTED}") for _ in range(2))
    with other.socket:
        with owner.socket:
            upload(server, owner, "private.json", document([kernel(0, 5, "private_kernel")]))
            choose_upload(other)
            choose_upload(owner)
            watch_until(owner, lambda: owner.find("download_button"))
            other.rerun()
            assert other.watch(60, until_drawn=True)
            assert "private" in shown(owner) and "private" not in shown(other)
            for button in owner.find("download_button"):  # made on a click, under a random name
                assert not button.url and button.deferred_file_id not in shown(other)
            assert b"private" not in ask(server, "/_stcore/metrics", **server.headers)[1]
            (reader,) = psutil.Process(server.pid).children()
        watch_until(other, lambda: not reader.is_running())


@pytest.mark.parametrize(("pages", "each"), [(1, 240), (20, 11)])
def test_many_pages_polls_are_thinned_evenly_and_a_lone_pages_not_at_all(pages, each):
    now_s, answered = 0.0, [0] * pages
    pace = Pace(lambda: now_s)
    for _ in range(240):  # a minute
        now_s += 0.25
        for page in range(pages):
            answered[page] += pace.answers(page, "results")
    assert answered == [each] * pages
