"""What every page shares: controls, the address bar, tables and exports."""

import csv
import json
import os
import re
import time
from functools import partial

import pytest
from playwright.sync_api import expect

from perfcore.ui.streamlit_compat import ends_rerun

from .actions import at, box, choose, download, go_to, settled, type_in, unfold, visit

pytestmark = pytest.mark.browser
H100 = "source=predicted-h100-sxm"


def table_on_screen(page):
    """The grid is a canvas, which describes its visible cells for screen readers."""
    grid = page.get_by_test_id("stDataFrame").last
    rows = [row.locator("th, td").all_text_contents() for row in grid.locator("tr").all()[:4]]
    return rows[0], rows[1:]


def test_a_cold_deep_link_measures_and_exports_what_it_shows(page, tmp_path):
    visit(page, "/matmul?source=cpu&start=64&stop=192&step=64&size=100&variants=torch")
    assert "token" not in page.url
    expect(page.get_by_text("torch, measured")).to_be_visible()
    type_in(page, "Size", "150")
    page.wait_for_url(re.compile("size=150"))
    expect(page.get_by_text("torch, measured")).to_be_visible()
    expect(page.get_by_role("button", name="Measure again")).to_be_visible()
    chart = download(page, "chart-export", "HTML", tmp_path)

    unfold(page, "Results")
    grid = page.get_by_test_id("stDataFrame").last
    for arrow in "↑↓":  # the first column, up and then down
        settled(page)
        grid.click(position={"x": 15, "y": 15})
        expect(grid.locator("th").first).to_have_text(f"{arrow} m")
    headings, cells = table_on_screen(page)
    rows = list(csv.DictReader(download(page, "table-export", "CSV", tmp_path).open()))
    assert [row["m"] for row in rows] == ["192", "150", "128", "100", "65", "64"]
    assert [row[0] for row in cells] == ["192", "150", "128"]
    assert list(rows[0])[: len(headings)] == ["m", *headings[1:]]
    assert all(float(row["rate (TFLOP/s)"]) > 0 and row["source"] == "live" for row in rows)
    run = json.loads(download(page, "table-export", "Run file, JSON", tmp_path).read_text())
    assert all(row["time_s"] > 0 for row in run["rows"]) and len(run["rows"]) == 6

    page.goto(chart.as_uri())
    expect(page.get_by_text("Live on CPU")).to_be_visible()


def test_what_is_typed_survives_a_click_elsewhere(page):
    source = {"source": "predicted-h100-sxm"}
    visit(page, f"/matmul?{H100}")
    box(page, "Size").fill("3001")
    page.get_by_role("radio", name="nn", exact=True).click()
    at(page, "/matmul", size="3001", layout="nn", **source)
    expect(box(page, "Size")).to_have_value("3001")
    slider = page.get_by_role("slider").first
    for _ in range(3):  # faster than the page redraws
        slider.press("ArrowLeft")
    at(page, "/matmul", size="2688", layout="nn", **source)
    expect(box(page, "Size")).to_have_value("2688")

    type_in(page, "Size", "many")
    expect(page.get_by_role("alert").filter(has_text="Size must be")).to_be_visible()
    expect(box(page, "Size")).to_have_value("many")

    go_to(page, "KV cache")
    box(page, "Context").fill("10000")
    box(page, "Batch").click()
    page.keyboard.press("Control+A")
    page.keyboard.type("12", delay=150)  # while the first entry is being drawn
    page.get_by_role("radio", name="fp16").click()
    at(page, "/kv_cache", context="10000", batch="12", dtype="fp16", **source)
    expect(box(page, "Context")).to_have_value("10000")

    go_to(page, "Fusion")
    expect(box(page, "Elements")).to_have_value("64 Mi")
    type_in(page, "Elements", "1.5mi")
    at(page, "/fusion", elements=str(3 * 2**19), **source)
    expect(page.get_by_test_id("stSliderThumbValue").first).to_have_text("1536 Ki")


def test_a_browser_that_lags_behind_the_server_loses_no_move(page):
    """It still reports the box that the server has replaced, with the value before the last."""
    late, redraws_ended = [], []

    def relay(to_browser):
        def from_server(frame):
            redraws_ended.append(ends_rerun(frame))
            if lagging:
                late.append(partial(to_browser.send, frame))
            else:
                to_browser.send(frame)

        to_browser.connect_to_server().on_message(from_server)

    lagging = False
    page.route_web_socket(re.compile("/stream"), relay)
    visit(page, f"/matmul?{H100}&size=3072")
    slider = page.get_by_role("slider").first
    slider.press("ArrowLeft")
    at(page, "/matmul", size="2944", source="predicted-h100-sxm")
    expect(box(page, "Size")).to_have_value("2944")
    lagging = True
    for _ in range(2):
        redraws_ended.clear()
        slider.press("ArrowLeft")
        deadline_s = time.monotonic() + 60
        while not any(redraws_ended):
            assert time.monotonic() < deadline_s
            page.wait_for_timeout(20)
    while late:
        late.pop(0)()
    lagging = False
    at(page, "/matmul", size="2688", source="predicted-h100-sxm")
    expect(box(page, "Size")).to_have_value("2688")


def test_one_press_of_back_undoes_one_change(page):
    h100, h200 = {"source": "predicted-h100-sxm"}, {"source": "recorded-h200-sxm"}
    model = {"model": "mixtral-8x7b"}
    visit(page, f"/training?{H100}")
    choose(page, "Model", "mixtral-8x7b")
    at(page, "/training", **model, **h100)
    choose(page, "Source", "Recorded: H200 SXM")
    at(page, "/training", **model, **h200)
    go_to(page, "Memory", "Topics")
    at(page, "/memory", **h200)
    page.get_by_role("radio", name="Tiling").click()
    at(page, "/memory", experiment="tiling", **h200)

    page.go_back()
    expect(page.get_by_role("radio", name="Tiling")).not_to_be_checked()
    at(page, "/memory", **h200)
    page.go_back()
    expect(page.get_by_text("Predicted for NVIDIA H200").first).to_be_visible()
    at(page, "/training", **model, **h200)
    page.go_back()
    expect(page.get_by_text("Predicted for H100 SXM").first).to_be_visible()
    at(page, "/training", **model, **h100)
    page.go_back()
    expect(page.get_by_role("combobox", name="Model")).to_have_value("llama-3.2-1b")
    at(page, "/training", **h100)
    page.go_forward()
    expect(page.get_by_role("combobox", name="Model")).to_have_value("mixtral-8x7b")


@pytest.mark.long
def test_the_example_plugin(page):
    visit(page, f"/your_code?{H100}")
    expect(page.get_by_text("201 MB moved")).to_be_visible()
    type_in(page, "rows", "4k")
    at(page, "/your_code", rows="4000", source="predicted-h100-sxm")
    expect(page.get_by_text("98.3 MB moved")).to_be_visible()


def test_the_takeaway_is_on_the_first_screen(page):
    """Sections follow the takeaway, so the first of them marks its end."""
    titles = dict.fromkeys(("Fusion", "Attention", "KV cache", "Matmul"))
    if os.environ.get("PERFCORE_LONG_TESTS"):
        topics = "Decode, Int8 and int4, Precision, Memory, Execution, Transfers, Collectives"
        titles |= dict.fromkeys(topics.split(", "), "Topics")
        titles |= dict.fromkeys(("Training", "Inference", "Runs"), "Your work")
        titles |= {"Overview": None, "Accuracy": "Your GPU"}
    visit(page, "/profiler?source=recorded-h100-sxm")
    ends = {}
    for title, menu in titles.items():
        go_to(page, title, menu)
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        settled(page)
        expect(page.locator(".vega-embed .marks")).to_have_count(1)
        ends[title] = page.get_by_test_id("stExpander").first.bounding_box()["y"]
    assert {title: y for title, y in ends.items() if y > page.viewport_size["height"]} == {}
