"""The app in Chromium, through a real nginx on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from helpers import CHROMIUM
from trace_helpers import document, kernel

playwright = pytest.importorskip("playwright.sync_api")
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not (CHROMIUM and NGINX), reason="needs Chromium and nginx"),
]

HOST, PREFIX = "hub.test", "/user/ada@lab/proxy/8501"  # Chromium is told that it is loopback
PREDICTED = "source=predicted-h100-sxm"
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port};
    location {prefix} {{
      proxy_pass {upstream};  # this rewrites Host, too
      proxy_redirect off;
      proxy_http_version 1.1;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection upgrade;
    }}
    location / {{ return 404; }}
  }}
}}
"""
# The server's Python runs this first. It stands in for the network: it notes and fails any use.
NO_NETWORK = """
import os, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        target = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] != "127.0.0.1":
        target = arguments[0]
    else:
        return
    with open(os.environ["NETWORK_LOG"], "a") as log:
        print(target, file=log)
    raise OSError("there is no network in this test")

sys.addaudithook(refuse)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            assert process.poll() is None
            yield process
        finally:
            process.terminate()


class Site:
    """The app, told that its address is on `public_port`, where each test starts a proxy."""

    def __init__(self, folder):
        self.folder, self.port, self.public_port = folder, free_port(), free_port()
        self.url = f"http://{HOST}:{self.public_port}{PREFIX}/"
        self.link = ""

    def proxy(self, *, strips):
        upstream = f"http://127.0.0.1:{self.port}" + ("/" if strips else "")
        prefix = f"{PREFIX}/" if strips else PREFIX
        config = NGINX_CONFIG.format(port=self.public_port, prefix=prefix, upstream=upstream)
        (self.folder / "nginx.conf").write_text(config)
        command = [NGINX, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        return listening(command, self.public_port)

    def hosts_contacted(self):
        return (self.folder / "network.log").read_text().split()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(folder := tmp_path_factory.mktemp("proxy"))
    (folder / "sitecustomize.py").write_text(NO_NETWORK)
    (folder / "network.log").touch()
    environment = os.environ | {
        "PERFCORE_HOME": str(folder),
        "PERFCORE_TOKEN": "",
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])]),
        "NETWORK_LOG": str(folder / "network.log"),
        "HF_ENDPOINT": f"http://127.0.0.1:{site.port}",
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "*",
    }
    command = [sys.executable, "-m", "perfcore", f"--port={site.port}", f"--public-url={site.url}"]
    with listening(command, site.port, env=environment, stdout=subprocess.PIPE) as process:
        site.link = process.stdout.readline().decode().split()[-1]
        yield site


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update"]
        flags.append(f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND")
        playwright.expect.set_options(timeout=90_000)
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, site):
    """At its end, checks that the page asked for nothing outside the public URL."""
    with browser.new_context(viewport={"width": 1366, "height": 900}) as context:
        context.set_default_timeout(90_000)
        requested = []
        context.on("request", lambda request: requested.append(request.url))
        yield context.new_page()
    inside = (site.url.rstrip("/"), "data:", "blob:")
    assert [url for url in requested if not url.startswith(inside)] == []


def settings(page):
    return parse_qs(urlsplit(page.url).query)


def test_the_form_upload_and_download_through_a_proxy_that_strips_the_path(site, page, tmp_path):
    (trace := tmp_path / "step.json").write_bytes(document([kernel(0, 5, "proxied_kernel")]))
    with site.proxy(strips=True):
        page.goto(f"{site.url}profiler?view=trace&token=stale&{PREDICTED}")
        linked = {"view": ["trace"], "source": ["predicted-h100-sxm"]}
        assert page.get_by_role("alert").count() == 1 and settings(page) == linked
        for token in ("wrong", site.link.partition("token=")[2]):
            assert page.get_by_role("alert").count() == 1
            page.get_by_label("Token").fill(token)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            assert settings(page) == linked
        (cookie,) = (each for each in page.context.cookies() if "perfcore" in each["name"])
        assert cookie["path"] == PREFIX

        page.locator("input[type=file]").first.set_input_files(trace)
        page.get_by_role("tab").first.wait_for()  # the trace was read

        page.goto(f"{site.url}?{PREDICTED}")
        page.get_by_text("Every catalogued card").click()
        page.locator("details[open]").get_by_role("button", name="Export").click()
        with page.expect_download() as started:
            page.get_by_role("button", name="JSON", exact=True).click()
        assert json.loads(Path(started.value.path()).read_text())
    assert site.hosts_contacted() == []


@pytest.mark.long
def test_the_printed_link_through_a_proxy_that_keeps_the_path(site, page):
    assert site.link.startswith(f"{site.url}?token=")
    with site.proxy(strips=False):
        page.goto(site.link.replace("/?", f"?{PREDICTED}&"))  # as typed, without the last slash
        assert page.url.startswith(f"{site.url}?") and "token" not in settings(page)
        playwright.expect(page.get_by_role("heading", name="Overview")).to_be_visible()

        page.goto(f"{site.url}training/?model=hub&{PREDICTED}")
        page.get_by_label("Hub name", exact=True).fill("us/open")
        assert page.url.startswith(f"{site.url}training?")
        assert site.hosts_contacted() == []
        page.get_by_role("button", name="Fetch").click()  # the one thing that uses the network
        playwright.expect(page.get_by_test_id("stAlertContentError")).to_be_visible()
    assert site.hosts_contacted() == ["127.0.0.1"]
    (site.folder / "network.log").write_text("")
