import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from helpers import CHROMIUM

playwright = pytest.importorskip("playwright.sync_api")
EXAMPLE = Path(__file__).parents[2] / "examples" / "swiglu.py"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "perfcore", "--port", str(port), "--token", "sesame"]
    command += ["--plugin", EXAMPLE]
    environment = os.environ | {"PERFCORE_HOME": str(tmp_path_factory.mktemp("served"))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert f"http://localhost:{port}/" in process.stdout.readline()
            yield f"http://localhost:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="package")
def browser(server):
    """One profile, so that the app's scripts are fetched and compiled once."""
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update"]
        chromium = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        context = chromium.new_context(
            base_url=server, viewport={"width": 1440, "height": 900}, reduced_motion="reduce"
        )
        context.set_default_timeout(60_000)
        playwright.expect.set_options(timeout=60_000)
        yield context
        chromium.close()


@pytest.fixture
def page(browser):
    """A new tab is a new viewer. It must never ask another host for anything."""
    tab, hosts = browser.new_page(), set()
    tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield tab
    tab.close()
    assert hosts - {None} == {"localhost"}
