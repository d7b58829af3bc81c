"""The Profiler page with uploads, and charts at the narrowest width."""

import csv

import pytest
from playwright.sync_api import expect
from trace_helpers import back_to_back, document, kernel

from .actions import at, download, settled, unfold, visit

pytestmark = pytest.mark.browser

SMALL = document(
    [*back_to_back(("aten::mm", None, "k", 900), ("aten::add", None, "j", 100)), kernel(5000, 5)]
)


def upload(page, name, content=SMALL, box=0):
    file = {"name": name, "mimeType": "application/json", "buffer": content}
    page.locator("input[type=file]").nth(box).set_input_files(file)


def held(page):
    return page.get_by_test_id("stSidebar").get_by_test_id("stText")


def test_an_upload_stays_in_view_and_leaves_with_what_it_was_compared_with(page, tmp_path):
    visit(page, "/profiler?source=recorded-h100-sxm")
    operators = page.get_by_role("heading", name="Operators")
    expect(operators).to_be_in_viewport()
    page.get_by_role("radio", name="Your trace").click()
    upload(page, "after.json")  # at once, while the address may still be the built-in view's
    expect(page.get_by_role("tab", name="Summary")).to_be_visible()
    at(page, "/profiler", view="trace", source="recorded-h100-sxm")
    expect(page.get_by_role("radio", name="Your trace")).to_be_checked()
    expect(operators).to_be_in_viewport()
    rows = list(csv.DictReader(download(page, "table-export", "CSV", tmp_path).open()))
    assert (rows[0]["name"], rows[0]["source"]) == ("aten::mm", "trace")
    assert float(rows[0]["self GPU (µs)"]) == 900

    upload(page, "before.json", box=1)
    expect(held(page)).to_have_text(["after.json", "before.json"])
    page.get_by_role("button", name="Remove").first.click()
    expect(held(page)).to_have_count(0)
    expect(page.get_by_role("tab")).to_have_count(0)
    settled(page)
    upload(page, "next.json")
    page.get_by_role("tab", name="Compare").click()
    expect(page.get_by_role("tabpanel", name="Compare")).to_contain_text("Compare with")
    expect(held(page)).to_have_text(["next.json"])


def test_drag_to_zoom_and_export(page, tmp_path):
    name = "</script><img src=//example.invalid/x>"
    visit(page, "/profiler?view=trace")
    upload(page, "t.json", document([kernel(9 * n, 5, name) for n in range(9000)]))
    unfold(page, "Longest gaps")
    page.get_by_role("tab", name="Tables").click()
    page.get_by_placeholder("Search").fill("absent")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No row matches")).to_be_visible()
    page.get_by_role("tab", name="Timeline").click()
    expect(page.get_by_text("9,000 events. Drag")).to_be_visible()

    box = page.locator(".vega-embed .mark-rect.role-mark path").nth(200).bounding_box()
    page.mouse.move(box["x"], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 40, box["y"] + 5, steps=2)
    page.mouse.up()
    expect(page.get_by_role("button", name="Whole trace")).to_be_enabled()
    expect(page.get_by_text("9,000 events. Drag")).to_have_count(0)

    chart = download(page, "chart-export", "HTML", tmp_path)
    page.get_by_role("tab", name="Tables").click()
    expect(page.get_by_placeholder("Search")).to_have_value("absent")
    page.goto(chart.as_uri())
    expect(page.get_by_text("From the trace t.json")).to_be_visible()


def test_the_longest_legend_is_whole_and_coloured_at_1024_pixels(page):
    page.set_viewport_size({"width": 1024, "height": 900})
    visit(page, "/?source=recorded-h100-sxm")
    chart = page.locator(".vega-embed svg.marks")
    expect(chart.locator(".role-legend-label text").filter(has_text="matmul")).to_have_count(1)
    outer, inner = chart.bounding_box(), chart.locator(".role-legend").bounding_box()
    for start, size in (("x", "width"), ("y", "height")):
        assert outer[start] <= inner[start] <= outer[start] + outer[size] - inner[size] + 1
    symbols = chart.locator(".role-legend-symbol path")
    assert len(set(symbols.evaluate_all("all => all.map(s => s.getAttribute('fill'))"))) > 8
