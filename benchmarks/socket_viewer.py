"""A real server, and a viewer who speaks Streamlit's WebSocket protocol as its page does."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.cookiejar import CookieJar
from pathlib import Path
from typing import Any
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from streamlit.proto.Alert_pb2 import Alert
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

TOKEN = "benchmark"


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.address, self.pid = f"127.0.0.1:{port}", pid
        self.url, jar = f"http://{self.address}", CookieJar()
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(jar))
        for _ in range(600):
            try:
                opener.open(f"{self.url}/_stcore/health").close()
                break
            except OSError:
                time.sleep(0.1)
        opener.open(f"{self.url}/?token={TOKEN}").close()
        self.cookies = {cookie.name: cookie.value or "" for cookie in jar}
        self.headers = {"Cookie": "; ".join(map("=".join, self.cookies.items()))}


@contextmanager
def serving(port: int, home: Path, environment: Mapping[str, str] = {}) -> Iterator[Server]:
    """The server as a user starts it, on loopback with a token. Its log goes into `home`."""
    command = [sys.executable, "-m", "perfcore", "--port", str(port), "--token", TOKEN]
    variables = {**os.environ, "PERFCORE_HOME": str(home), **environment}
    with (
        (home / "server.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            yield Server(port, process.pid)
        finally:
            process.terminate()


class SocketViewer:
    """Holds the page's elements by position, and polls when the page asks to be polled."""

    def __init__(self, server: Server, link: str) -> None:
        self._page, _, self.query = link.partition("?")
        self.socket = connect(
            f"ws://{server.address}/_stcore/stream",
            additional_headers=server.headers,
            max_size=None,
            open_timeout=120,
            ping_interval=None,
            proxy=None,
        ).__enter__()  # whoever makes a viewer closes its socket
        self.session_id = self._page_hash = ""
        self.elements: dict[tuple[int, ...], Any] = {}
        self.errors: list[str] = []
        self.progress: set[str] = set()  # every text that a progress bar has had
        self._polls: dict[str, tuple[float, float]] = {}  # by fragment: interval and next time
        self._started = self._finished = False
        self.rerun()

    def rerun(self, *widgets: Mapping[str, Any], fragment_id: str = "") -> None:
        message = BackMsg()
        state = message.rerun_script
        state.query_string, state.page_name = self.query, self._page
        state.page_script_hash, state.fragment_id = self._page_hash, fragment_id
        state.is_auto_rerun = bool(fragment_id)
        for widget in widgets:
            state.widget_states.widgets.add(**widget)
        if not fragment_id:
            self._started = self._finished = False
        self.socket.send(message.SerializeToString())

    def find(self, kind: str, label: str = "") -> list[Any]:
        shown = (getattr(each, kind) for each in self.elements.values() if each.HasField(kind))
        return [each for each in shown if not label or each.label == label]

    def _take_element(self, path: tuple[int, ...], element: Any) -> None:
        self.elements[path] = element
        if element.HasField("exception"):
            self.errors.append(f"{element.exception.type}: {element.exception.message}")
        elif element.HasField("alert") and element.alert.format == Alert.ERROR:
            self.errors.append(element.alert.body)
        elif element.HasField("progress"):
            self.progress.add(element.progress.text)

    def _take(self, message: Any) -> None:
        match message.WhichOneof("type"):
            case "new_session" if not message.metadata.run.fragment_ids:
                self.session_id = self.session_id or message.new_session.initialize.session_id
                self.elements, self._polls, self._started = {}, {}, True
                self._finished = False  # a page also reruns by itself, when its job ends
            case "navigation":
                self._page_hash = message.navigation.page_script_hash
            case "page_info_changed":
                self.query = message.page_info_changed.query_string
            case "auto_rerun":
                interval_s = message.auto_rerun.interval
                due = (interval_s, time.monotonic() + interval_s)
                self._polls.setdefault(message.auto_rerun.fragment_id, due)
            case "delta" if message.delta.HasField("new_element"):
                self._take_element((*message.metadata.delta_path,), message.delta.new_element)
            case "script_finished" if message.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:
                self._finished = self._started

    @property
    def polling(self) -> bool:
        return bool(self._polls)

    def watch(self, for_s: float, *, until_drawn: bool = False) -> bool:
        """Take what the server sends. Gives whether the last whole page asked for is drawn."""
        end_s = time.monotonic() + for_s
        while (now_s := time.monotonic()) < end_s and not (until_drawn and self._finished):
            for fragment_id, (interval_s, due_s) in list(self._polls.items()):
                if now_s >= due_s:
                    self._polls[fragment_id] = (interval_s, now_s + interval_s)
                    self.rerun(fragment_id=fragment_id)
            try:
                data = self.socket.recv(timeout=0.05, decode=False)
            except TimeoutError:
                continue
            self._take(ForwardMsg.FromString(data))
        return self._finished
