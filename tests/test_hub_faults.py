"""The Hub lookup through proxies and against bad answers, all from one server of our own."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, file_download

from perfcore.cli.main import main
from perfcore.errors import PerfcoreError
from perfcore.llm.configs import hub

CONFIG = json.dumps({"model_type": "gpt2"}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.wfile.write(self.server.answer)


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Hub) as running:
        running.requests, running.answer = [], b"HTTP/1.0 200 OK\r\n\r\n" + CONFIG
        running.address = f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://{running.address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        for module in (constants, file_download):  # version 0 keeps a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield running
        running.shutdown()


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_an_http_proxy_is_used(server, monkeypatch, variable):
    monkeypatch.setenv(variable, f"http://{server.address}")
    assert hub.fetch_config("us/open", anonymous=True) == CONFIG
    # Only a proxy is asked for a whole address.
    assert server.requests == [(f"http://{server.address}/us/open/resolve/main/config.json", None)]


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks4", "socks"])
def test_a_proxy_that_cannot_be_used_is_one_line_without_its_password(
    server, monkeypatch, capsys, scheme
):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:sesame@{server.address}")
    assert main(["model", "us/open"]) == 1
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and "ALL_PROXY" in error and "sesame" not in error
    assert server.requests == []


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\n<html>Sign in to the guest network</html>",
        b"HTTP/1.0 200 OK\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n" + CONFIG[:-3],
        b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\n" + CONFIG,
        b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + CONFIG,
        b"HTTP/1.0 302 Found\r\nLocation: /again\r\n\r\n",
        b"not HTTP\r\n\r\n",
    ],
)
def test_a_bad_answer_is_an_error_which_no_cache_keeps(server, answer):
    good, server.answer = server.answer, answer
    with pytest.raises(PerfcoreError) as raised:
        hub.fetch_config("us/open")
    assert "\n" not in str(raised.value)
    server.answer = good
    assert hub.fetch_config("us/open") == CONFIG
