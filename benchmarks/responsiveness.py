"""How quickly the pages respond on the default device: `python benchmarks/responsiveness.py`.

Pages are driven through Streamlit's AppTest, and polled as a browser polls them. The targets are
for an H100 with a warm worker. Results go to a temporary store. With `--browser`, a cold first
page is timed in Chromium instead.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from streamlit.testing.v1 import AppTest

from perfcore import sources
from perfcore.experiments import registry
from perfcore.hardware import local
from perfcore.results.types import Measurement
from perfcore.runner.queue import Job
from perfcore.runner.turns import TIMING
from perfcore.ui import streamlit_compat
from perfcore.ui.frame import layout
from perfcore.ui.frame.experiment_page import POLL_S

_APP = Path(__file__).resolve().parents[1] / "app.py"
_PAGES = ("matmul", "attention", "kv_cache", "decode", "linear", "fusion")  # the compiler last
_MOVES = (32, -32, 3, 24, -7, 40)  # of the Matmul page's size
_PREDICTION_S, _SELECTED_POINT_S, _WHOLE_CHART_S = 0.2, 0.5, 8.0
_LONGEST_WAIT_S = 12.0  # for one chart, which keeps the whole benchmark under 90 s


class Figure(NamedTuple):
    name: str
    time_s: float
    target_s: float
    remark: str = ""


def _run(app: AppTest) -> Job:
    if app.run().exception or app.error:
        sys.exit(f"{app.exception} {app.error}")
    job: Job = app.session_state["job"]
    return job


def _plain_timings(job: Job) -> int:
    return sum(
        not registry.find(result.experiment).variant(result.variant).compiles
        for result in list(job.results)
        if isinstance(result, Measurement)
    )


def _is_whole(job: Job) -> bool:
    """But for compiled variants. One of those has begun only after the last plain timing."""
    return not job.running or len(job.waiting[TIMING]) < job.compiled_points


def _chart(app: AppTest, page: str) -> Figure:
    started_s = time.perf_counter()
    app.query_params.clear()
    job = _run(app.switch_page(f"pages/{page}.py"))
    arrivals_s, count = [started_s], 0
    while not _is_whole(job) and time.perf_counter() - started_s < _LONGEST_WAIT_S:
        job.finished.wait(POLL_S)
        job = _run(app)
        if count != (count := _plain_timings(job)):
            arrivals_s.append(time.perf_counter())
    if not _is_whole(job):
        left = len(job.waiting[TIMING]) - job.compiled_points
        return Figure(page, _LONGEST_WAIT_S, _WHOLE_CHART_S, f"given up, {left} points short")
    # Profiles may follow the last timing, and add nothing to the chart.
    took_s = arrivals_s[-1] - started_s if count else time.perf_counter() - started_s
    stall_s = max((b - a for a, b in pairwise(arrivals_s)), default=0)
    remark = f"{_plain_timings(job)} timings, at most {stall_s:.1f} s apart"
    return Figure(page, took_s, _WHOLE_CHART_S, remark)


def _move(app: AppTest, size: int) -> tuple[float, float]:
    """From typing a size to the chart with its prediction, and to the one with its measurement."""
    drawn_s, show_chart = [], layout.show_chart

    def timed(*arguments: object, **selecting: object) -> None:
        show_chart(*arguments, **selecting)  # type: ignore[arg-type]
        drawn_s.append(time.perf_counter())

    with mock.patch.object(layout, "show_chart", timed):
        app.text_input("matmul.size").set_value(str(size))
        started_s = time.perf_counter()
        job = _run(app)
        while "measured" not in app.metric[0].label:
            if not job.running and _run(app) is job and "measured" not in app.metric[0].label:
                sys.exit(f"size {size} was not measured")
            time.sleep(POLL_S)
            job = _run(app)
    return drawn_s[0] - started_s, drawn_s[-1] - started_s


def _moves(app: AppTest) -> Iterator[Figure]:
    centre = int(app.text_input("matmul.size").value or 0)
    predicted_s, measured_s = zip(*(_move(app, centre + by) for by in _MOVES), strict=True)
    for name, times_s, target_s in (
        ("matmul: the prediction moves", predicted_s, _PREDICTION_S),
        ("matmul: the selected point is measured", measured_s, _SELECTED_POINT_S),
    ):
        every = " ".join(f"{time_s:.2f}" for time_s in times_s)
        yield Figure(name, statistics.median(times_s), target_s, f"the median of {every}")


def _figures() -> Iterator[Figure]:
    streamlit_compat.set_server_option("runner.postScriptGC", False)  # as the server does
    app = AppTest.from_file(str(_APP), default_timeout=60)
    started_s = time.perf_counter()
    while (job := _run(app)).running:  # the Overview starts the worker and measures the ceilings
        job.finished.wait()
    print(f"imports, the worker and the ceilings took {time.perf_counter() - started_s:.1f} s")
    for page in _PAGES:
        figure = _chart(app, page)
        yield figure._replace(name=f"{page}: the default chart is whole")
        sources.live(local.find()).queue.cancel(app.session_state["viewer"])
        if page == "matmul":
            yield from _moves(app)


def _first_page() -> None:
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "perfcore", "--port", str(port)]
    with sync_playwright() as driver, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            assert server.stdout and server.stdout.readline()  # the link
            time.sleep(1)  # someone clicks it
            started_s = time.perf_counter()
            page.goto(f"http://127.0.0.1:{port}/", wait_until="commit")
            for name, selector in (("heading", "h1"), ("chart", ".vega-embed .marks")):
                page.wait_for_selector(selector)
                print(f"cold first page: {name} at {time.perf_counter() - started_s:.2f} s")
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--browser", action="store_true")
    arguments = parser.parse_args()
    print(local.find().name)
    missed = False
    with tempfile.TemporaryDirectory() as home:
        os.environ["PERFCORE_HOME"] = home
        if arguments.browser:
            _first_page()
            return 0
        try:
            for name, time_s, target_s, remark in _figures():
                verdict = "met" if time_s <= target_s else "MISSED"
                missed |= time_s > target_s
                print(f"{name:42}{time_s:6.2f} s, target {target_s:g} s: {verdict} ({remark})")
        finally:
            sources.shut_down()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
