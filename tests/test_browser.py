"""Journeys in a real browser, against a server started as a user starts it."""

import csv
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from trace_helpers import document, kernel

playwright = pytest.importorskip("playwright.sync_api")
EXAMPLE = Path(__file__).parents[1] / "examples" / "swiglu.py"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture
def options():
    return []


@pytest.fixture
def server(tmp_path, options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "perfcore", "--port", str(port), "--token", "sesame"]
    command += options
    environment = os.environ | {"PERFCORE_HOME": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert f"http://localhost:{port}/" in process.stdout.readline()
            yield f"http://localhost:{port}"
        finally:
            process.terminate()


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(viewport={"width": 1366, "height": 900})
        page.set_default_timeout(90_000)
        playwright.expect.set_options(timeout=90_000)
        yield page
        browser.close()


def go_to(page, section, title):
    page.get_by_role("button", name=section, exact=True).click()
    page.get_by_role("menuitem", name=title, exact=True).click()


def download(page, menu, label, folder):
    page.locator(f"[class*=st-key-{menu}-export] button").first.click()
    with page.expect_download() as started:
        page.get_by_role("button", name=label, exact=True).click()
    page.keyboard.press("Escape")
    path = folder / started.value.suggested_filename
    started.value.save_as(path)
    return path


def test_cold_deep_link_slider_new_points_and_downloads(server, page, tmp_path):
    requested = []
    page.on("request", lambda request: requested.append(urlsplit(request.url)))
    page.goto(f"{server}/matmul?start=64&stop=192&step=64&size=100&variants=torch&token=sesame")
    playwright.expect(page.get_by_role("button", name="Experiments")).to_be_visible()
    points = page.locator(".vega-embed").first.locator(".mark-symbol.role-mark path")
    playwright.expect(points).to_have_count(5)  # 64, 65, 100, 128 and 192

    page.get_by_label("Size, exact value").fill("150")
    page.keyboard.press("Enter")
    playwright.expect(points).to_have_count(6)
    assert "size=150" in page.url and "token" not in page.url

    page.get_by_role("slider").first.press("ArrowLeft")
    playwright.expect(page.get_by_label("Size, exact value")).to_have_value("128")
    playwright.expect(page.get_by_role("button", name="Measure again")).to_be_visible()

    page.wait_for_timeout(1200)  # longer than the page treats an old URL as an echo
    page.go_back()
    playwright.expect(page.get_by_label("Size, exact value")).to_have_value("150")

    rows = list(csv.DictReader(download(page, "table", "CSV", tmp_path).open()))
    assert [row["m"] for row in rows] == ["64", "65", "100", "128", "150", "192"]
    assert all(float(row["time_s"]) > 0 and row["source"] == "live" for row in rows)

    chart = download(page, "chart", "HTML", tmp_path)

    page.get_by_role("combobox", name="Source").click()
    page.get_by_role("option", name="Recorded: H200 SXM").click()
    playwright.expect(page.get_by_text("Measured on another machine")).to_be_visible()
    go_to(page, "Experiments", "Attention")
    page.wait_for_url(f"{server}/attention?source=recorded-h200-sxm")
    playwright.expect(page.get_by_text("naive, recorded")).to_be_visible()

    page.goto(chart.as_uri())
    playwright.expect(page.locator(".mark-symbol.role-mark path")).to_have_count(6)
    assert {url.hostname for url in requested if url.scheme.startswith("http")} == {"localhost"}


def test_upload_a_trace_drag_to_zoom_and_export(server, page, tmp_path):
    name = "</script><img src=//example.invalid/x>"
    (path := tmp_path / "t.json").write_bytes(
        document([kernel(9 * n, 5, name) for n in range(9000)])
    )
    requested = []
    page.on("request", lambda request: requested.append(urlsplit(request.url)))
    page.goto(f"{server}/profiler?view=trace&token=sesame")
    page.locator("input[type=file]").set_input_files(path)
    page.get_by_role("tab", name="Tables").click()
    page.get_by_placeholder("Search").fill("absent")
    page.keyboard.press("Enter")
    playwright.expect(page.get_by_text("No row matches")).to_be_visible()
    page.get_by_role("tab", name="Timeline").click()
    playwright.expect(page.get_by_text("9,000 events. Drag")).to_be_visible()

    box = page.locator(".vega-embed .mark-rect.role-mark path").nth(200).bounding_box()
    page.mouse.move(box["x"], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 40, box["y"] + 5, steps=2)
    page.mouse.up()
    playwright.expect(page.get_by_role("button", name="Whole trace")).to_be_enabled()
    playwright.expect(page.get_by_text("counted into bins")).to_have_count(0)

    chart = download(page, "chart", "HTML", tmp_path)
    page.get_by_role("tab", name="Tables").click()
    playwright.expect(page.get_by_placeholder("Search")).to_have_value("absent")
    page.goto(chart.as_uri())
    playwright.expect(page.get_by_text("From the trace t.json")).to_be_visible()
    assert {url.hostname for url in requested if url.netloc} == {"localhost"}


def test_back_does_not_carry_settings_to_the_last_page(server, page):
    page.goto(f"{server}/profiler?view=trace&token=sesame")
    playwright.expect(page.get_by_text("Try an example")).to_be_visible()
    go_to(page, "Your work", "Training")
    playwright.expect(page.get_by_text("Step time").first).to_be_visible()
    visited = []
    page.on("framenavigated", lambda frame: visited.append(frame.url.removeprefix(server)))
    go_to(page, "Your work", "Profiler")
    page.wait_for_url("**/profiler?view=trace")
    playwright.expect(page.get_by_text("Try an example")).to_be_visible()
    assert visited == ["/profiler", "/profiler?view=trace"]


@pytest.mark.parametrize("options", [["--plugin", EXAMPLE]])
def test_the_example_plugin(server, page, tmp_path):
    page.goto(f"{server}/matmul?source=predicted-h100-sxm&token=sesame")
    go_to(page, "Your work", "Your code")
    playwright.expect(page.get_by_text("201 MB moved")).to_be_visible()
    page.get_by_label("rows, exact value").fill("4096")
    page.keyboard.press("Enter")
    playwright.expect(page.get_by_text("101 MB moved")).to_be_visible()
    assert "/your_code?" in page.url and "rows=4096" in page.url
    rows = list(csv.DictReader(download(page, "table", "CSV", tmp_path).open()))
    assert [row["traffic_origin"] for row in rows[:3]] == ["counted", "counted", "assumed"]


def test_back_returns_to_the_last_tab(server, page):
    page.goto(f"{server}/memory?experiment=latency&source=predicted-h100-sxm&token=sesame")
    page.get_by_role("radio", name="Tiling").click()
    page.wait_for_url("**/memory?experiment=tiling*")
    page.wait_for_timeout(1100)  # any sooner, the older address is taken for an echo
    page.go_back()
    playwright.expect(page.get_by_text("How long does one load wait")).to_be_visible()
