"""What a viewer does on a page."""

from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect


def settled(page):
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def visit(page, address):
    page.goto(f"{address}&token=sesame")
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    settled(page)


def go_to(page, title, menu=None):
    if menu:
        page.get_by_role("button", name=menu, exact=True).click()
    page.get_by_role("menuitem" if menu else "link", name=title, exact=True).click()


def choose(page, label, option):
    page.get_by_role("combobox", name=label).fill(option)  # a long menu draws few options
    page.get_by_role("option", name=option, exact=True).click()


def box(page, label):
    return page.get_by_label(f"{label}, exact value", exact=True)


def type_in(page, label, text):
    box(page, label).fill(text)
    box(page, label).press("Enter")


def at(page, path, **settings):
    """Wait until the address is exactly this, and the page has been drawn."""

    def is_there(url):
        return (urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))) == (path, settings)

    page.wait_for_url(is_there)
    settled(page)


def unfold(page, title):
    page.locator("summary").filter(has_text=title).click()


def download(page, menu, label, folder):
    page.locator(f"[class*=st-key-{menu}] button").first.click()
    with page.expect_download() as started:
        page.get_by_role("button", name=label, exact=True).click()
    page.keyboard.press("Escape")
    path = folder / started.value.suggested_filename
    started.value.save_as(path)
    return path
