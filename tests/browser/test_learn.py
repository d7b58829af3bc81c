"""A lesson from the Overview to the lab report."""

import pytest
from playwright.sync_api import expect

from .actions import at, settled, visit

pytestmark = [pytest.mark.browser, pytest.mark.long]
H100 = {"source": "recorded-h100-sxm"}


def test_a_guess_survives_a_reload_is_private_and_is_exported(page, server, tmp_path):
    visit(page, "/?source=recorded-h100-sxm")
    page.get_by_role("link", name="lessons").click()
    page.get_by_role("button", name="How many kernels is GeLU?").click()
    at(page, "/learn", lesson="fusion", **H100)
    for typed, shown in (("many", "not one number"), ("4", "The recorded answer is 9 kernels")):
        expect(page.get_by_text("9 kernels")).to_have_count(0)
        page.get_by_label("Your guess").fill(typed)
        page.get_by_role("button", name="Show the recording").click()
        expect(page.get_by_text(shown)).to_be_visible()
        settled(page)
    note = "<script>alert(1)</script> **mine**"
    page.get_by_label("Your notes").fill(note)
    page.get_by_role("button", name="Next:").click()
    at(page, "/learn", lesson="overhead", **H100)
    page.go_back()
    at(page, "/learn", lesson="fusion", **H100)

    page.reload()
    expect(page.get_by_text("1 of 10 answered")).to_be_visible()
    expect(page.get_by_label("Your notes")).to_have_value(note)
    with page.context.browser.new_context(base_url=server) as others:
        other = others.new_page()
        visit(other, "/learn?lesson=fusion&source=recorded-h100-sxm")
        expect(other.get_by_text("0 of 10 answered")).to_be_visible()

    with page.expect_download() as started:
        page.get_by_role("button", name="Download the lab report").click()
    started.value.save_as(saved := tmp_path / "report.html")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_text("0 of 10 answered")).to_be_visible()
    page.wait_for_function("!Object.keys(localStorage).some((key) => key.includes('.guess '))")

    page.goto(saved.as_uri())
    expect(page.get_by_role("heading", level=2)).to_have_text(["5. How many kernels is GeLU?"])
    expect(page.get_by_text(note)).to_be_visible()
    expect(page.locator("figure svg")).to_have_count(2)
