"""How quickly the pages respond, on the default device: `python benchmarks/responsiveness.py`.

Pages are driven through Streamlit's AppTest. With Playwright and Chromium installed, the first
page is also timed in a real browser. Results go to a temporary store.
"""

import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from streamlit.testing.v1 import AppTest

from perfcore import sources
from perfcore.hardware import local
from perfcore.ui.frame.page import POLL_S

_APP = Path(__file__).parents[1] / "app.py"
_PAGES = ("matmul", "fusion", "attention", "kv_cache", "decode", "linear", "profiler", "overview")


def _timed_s(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _settle(app: AppTest) -> None:
    """Run until the page starts no further job."""
    job = None
    while app.run().session_state["job"] is not job:
        job = app.session_state["job"]
        job.finished.wait()
    if app.exception or app.error:
        sys.exit(f"{app.exception} {app.error}")


def _slider_move_s(app: AppTest, size: int) -> float:
    """From the move to the redraw with its measurement, as if the poll had just been missed."""

    def move() -> None:
        app.number_input("matmul.size").set_value(size).run()
        app.session_state["job"].finished.wait()
        app.run()

    took_s = _timed_s(move) + POLL_S
    if "measured" not in app.metric[0].label:
        sys.exit(f"size {size} was not measured")
    return took_s


def _pages() -> None:
    app = AppTest.from_file(str(_APP), default_timeout=60)
    print(f"first script run, imports included: {_timed_s(app.run):.2f} s")
    for page in _PAGES:
        filled_s = _timed_s(lambda page=page: _settle(app.switch_page(f"pages/{page}.py")))  # type: ignore[misc]
        rerun_s = statistics.median(_timed_s(app.run) for _ in range(9))
        print(f"{page}: filled in {filled_s:.1f} s; a rerun takes {rerun_s * 1e3:.0f} ms")
        if page == "matmul":
            centre = app.number_input("matmul.size").value or 0
            moves_s = [_slider_move_s(app, int(centre) + by) for by in (32, -32, 3, 24, -7, 40)]
            print(f"  slider to measurement near {centre}: at worst {max(moves_s):.2f} s")


def _first_page(chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "perfcore", "--port", str(port)]
    with sync_playwright() as driver, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            page = driver.chromium.launch(executable_path=chromium).new_page()
            assert server.stdout and server.stdout.readline()  # the link
            time.sleep(1)  # someone clicks it
            started = time.perf_counter()
            page.goto(f"http://127.0.0.1:{port}/", wait_until="commit")
            for name, selector in (("heading", "h1"), ("chart", ".vega-embed .marks")):
                page.wait_for_selector(selector)
                print(
                    f"cold first page in a browser: {name} at {time.perf_counter() - started:.2f} s"
                )
        finally:
            server.terminate()


def main() -> None:
    print(local.find().name)
    with tempfile.TemporaryDirectory() as home:
        os.environ["PERFCORE_HOME"] = home
        try:
            _pages()
        finally:
            sources.shut_down()
        if (chromium := shutil.which("chromium")) and importlib.util.find_spec("playwright"):
            _first_page(chromium)


if __name__ == "__main__":
    main()
