"""Many viewers moving sliders on one real server: `python benchmarks/viewers.py`.

Some are Chromium pages, one for each core by default, and the rest are WebSocket sessions. One more
viewer times the same matmuls again and again, alone and then among them. The store is temporary.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.socket_viewer import TOKEN, Server, SocketViewer, serving
from perfcore.hardware import local

_OTHER_PAGES = ("attention", "fusion", "training", "decode", "inference", "linear", "kv_cache")
_FIRST_K = 520  # each Matmul viewer has a k of their own, which tells their turns apart
_PROBED = (256, 2048 if local.gpus() else 512)
_PROBE = f"matmul?variants=torch&start={_PROBED[0]}&stop={_PROBED[1]}&size={_PROBED[0]}"
_PROBE += f"&step={_PROBED[1] - _PROBED[0]}"
_PAUSE_S = (2.0, 6.0)  # between a viewer's moves
_LONE_S = 20.0
_PATIENCE_S = 120.0
_PLACE = "in the queue"


@dataclass
class Seen:
    errors: list[str] = field(default_factory=list)
    redraws_s: list[float] = field(default_factory=list)
    moves: int = 0
    saw_place: bool = False


def _link(number: int) -> str:
    """Two viewers in three sweep a matmul. Each N that they step to is another sweep."""
    if number % 3 == 2:
        return _OTHER_PAGES[number // 3 % len(_OTHER_PAGES)]
    return f"matmul?axis=m&m=64&n=64&k={_FIRST_K + 8 * number}&start=16&stop=512&step=16"


def _drawn(viewer: SocketViewer) -> None:
    if not viewer.watch(_PATIENCE_S, until_drawn=True):
        viewer.errors.append(f"no page within {_PATIENCE_S:.0f} s")


def _socket_viewer(server: Server, number: int, stop: threading.Event) -> Seen:
    rng, seen, link = random.Random(number), Seen(), _link(number)
    time.sleep(rng.uniform(0, _PAUSE_S[1]))
    viewer = SocketViewer(server, link)
    with viewer.socket:
        _drawn(viewer)
        while not stop.is_set():
            viewer.watch(rng.uniform(*_PAUSE_S))
            _drawn(viewer)
            sliders = viewer.find("slider", "N" if "matmul" in link else "")
            slider = next((each for each in sliders if len(each.options) > 2), None)
            if slider is None:
                viewer.errors.append(f"no slider on {link.partition('?')[0]}")
                continue
            value = slider.options[(number + len(seen.redraws_s)) % (len(slider.options) * 3 // 4)]
            started_s = time.monotonic()
            viewer.rerun({"id": slider.id, "string_array_value": {"data": [value]}})
            _drawn(viewer)
            seen.redraws_s.append(time.monotonic() - started_s)
    seen.errors, seen.moves = viewer.errors, len(seen.redraws_s)
    seen.saw_place = any(_PLACE in text for text in viewer.progress)
    return seen


def _browser_viewers(server: Server, count: int, stop: threading.Event) -> list[Seen]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser, pages = driver.chromium.launch(executable_path=chromium), []
        for number in range(count):
            page, link = browser.new_page(viewport={"width": 1366, "height": 768}), _link(number)
            page.set_default_timeout(1000 * _PATIENCE_S)
            page.goto(f"{server.url}/?token={TOKEN}", wait_until="commit")
            page.goto(f"{server.url}/{link}")
            pages.append((page, Seen(), 1 if "matmul" in link else 0))
        while not stop.is_set():
            for page, seen, slider in pages:
                key = "ArrowRight" if seen.moves % 12 else "Home"
                page.get_by_role("slider").nth(slider).press(key)
                page.wait_for_timeout(1000 * statistics.mean(_PAUSE_S) / count)
                seen.moves += 1
                seen.saw_place |= page.get_by_text(_PLACE).count() > 0
                faults = "[data-testid=stException], [data-testid=stAlertContentError]"
                seen.errors += page.locator(faults).all_inner_texts()
        browser.close()
    return [seen for _, seen, _ in pages]


def _probe(viewer: SocketViewer, stop: threading.Event) -> None:
    while not stop.is_set():
        viewer.watch(0.5)
        _drawn(viewer)
        if not viewer.polling and (buttons := viewer.find("button", "The whole sweep")):
            viewer.rerun({"id": buttons[0].id, "trigger_value": True})


def _stored(home: Path) -> list[dict[str, Any]]:
    with closing(sqlite3.connect(home / "results.sqlite", timeout=60)) as db:
        query = "SELECT data FROM measurements WHERE experiment = 'matmul' ORDER BY id"
        rows = [json.loads(data) for (data,) in db.execute(query)]
    return [row for row in rows if row["variant"] == "torch"]


def _alone(viewer: SocketViewer, home: Path) -> list[dict[str, Any]]:
    before, stop = len(_stored(home)), threading.Event()
    threading.Timer(_LONE_S, stop.set).start()
    _probe(viewer, stop)
    return _stored(home)[before:]


def _report_turns(loaded: list[dict[str, Any]], viewers: int) -> None:
    sweepers = {_FIRST_K + 8 * number for number in range(viewers) if "matmul" in _link(number)}
    served = [row["params"] for row in loaded if row["params"]["k"] in sweepers]
    turns = [params["k"] for params in served]
    if absent := sweepers - set(turns):
        print(f"turns: {len(absent)} of {len(sweepers)} Matmul viewers had none")
        return
    counts, most = Counter(turns[max(map(turns.index, sweepers)) :]), 1  # once all have arrived
    for k in sweepers:
        own = [place for place, each in enumerate(turns) if each == k]
        for start, end in itertools.pairwise(own):
            if served[start]["n"] == served[end]["n"]:  # within one sweep, so it was waiting
                most = max(most, *Counter(turns[start:end]).values())
    shares = [counts[k] for k in sweepers]
    print(
        f"turns: {min(shares)} to {max(shares)} for each of {len(sweepers)} Matmul viewers; "
        f"while one waited, another had at most {most}"
    )


def _report_timings(alone: list[dict[str, Any]], loaded: list[dict[str, Any]]) -> None:
    for size in _PROBED:
        lone_s, loaded_s = (
            [row["time_s"] for row in rows if row["params"]["k"] == size and row["time_s"]]
            for rows in (alone, loaded)
        )
        if not (lone_s and loaded_s):
            print(f"timing of a {size}³ matmul: too few turns to compare")
            continue
        change = statistics.median(loaded_s) / statistics.median(lone_s) - 1
        verdict = "within 2%" if abs(change) <= 0.02 else "NOT within 2%"
        print(
            f"timing of a {size}³ matmul: {statistics.median(lone_s) * 1e6:.1f} µs alone "
            f"({len(lone_s)} times), {change:+.1%} under load ({len(loaded_s)} times): "
            + (verdict if local.gpus() else "the 2% target is for a GPU, not a shared CPU")
        )
        for name, times_s in (("alone", lone_s), ("under load", loaded_s)):
            print(f"  {name}: from {min(times_s) * 1e6:.2f} to {max(times_s) * 1e6:.2f} µs")


def _run(server: Server, home: Path, arguments: argparse.Namespace) -> list[str]:
    prober, stop = SocketViewer(server, _PROBE), threading.Event()
    while not ((prober.watch(1) and prober.find("button", "The whole sweep")) or prober.errors):
        pass  # the ceilings come first
    alone, memory_mb = _alone(prober, home), []
    before, browsers = len(_stored(home)), min(arguments.browsers, arguments.viewers)
    process = psutil.Process(server.pid)
    process.cpu_percent(), psutil.cpu_percent()  # both count from here
    with ThreadPoolExecutor(arguments.viewers + 2) as pool:
        probing = pool.submit(_probe, prober, stop)
        pages = pool.submit(_browser_viewers, server, browsers, stop) if browsers else None
        numbers = range(browsers, arguments.viewers)
        sockets = [pool.submit(_socket_viewer, server, number, stop) for number in numbers]
        try:
            for _ in range(10):
                time.sleep(arguments.seconds / 10)
                memory_mb.append(process.memory_info().rss // 10**6)
            loaded = _stored(home)[before:]
            own, whole = process.cpu_percent(), psutil.cpu_percent()
        finally:
            stop.set()
        raised = [probing.exception(), *(each.exception() for each in sockets)]
        crashes = [repr(each) for each in raised if each]
        seen = [each.result() for each in sockets if not each.exception()]
        seen = [*(pages.result() if pages else []), *seen]
    prober.socket.close()
    print(f"{browsers} Chromium pages and {len(sockets)} WebSocket sessions, {arguments.seconds} s")
    print(f"processor use: the server {own:.0f}% of one core, the machine {whole:.0f}% of all")
    print(f"slider moves: {sum(each.moves for each in seen)}")
    if redraws_s := sorted(took_s for each in seen for took_s in each.redraws_s):
        middle_s, slow_s = (redraws_s[int(share * len(redraws_s))] for share in (0.5, 0.95))
        print(f"move to redraw: median {middle_s:.1f} s, 95th percentile {slow_s:.1f} s")
    placed = [each.saw_place for each in seen]
    print(f"queue position: shown to {sum(placed)} viewers, {sum(placed[:browsers])} in Chromium")
    _report_turns(loaded, arguments.viewers)
    print(f"matmuls measured: {len(loaded):,}")
    print(f"server memory at each tenth of the run, in MB: {' '.join(map(str, memory_mb))}")
    _report_timings(alone, loaded)
    return [*crashes, *prober.errors, *(error for each in seen for error in each.errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--viewers", type=int, default=20)
    parser.add_argument("--browsers", type=int, default=os.cpu_count(), help="how many of them")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--port", type=int, default=8640)
    arguments = parser.parse_args()
    print(f"{local.find().name}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder, serving(arguments.port, Path(folder)) as server:
        errors = _run(server, Path(folder), arguments)
        errors += Path(folder, "server.log").read_text().splitlines()[1:]  # after its greeting
    print(f"errors on pages and lines in the server's log: {len(errors)}")
    for error, times in Counter(errors).most_common(20):
        print(f"  {times} × {error}")
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
