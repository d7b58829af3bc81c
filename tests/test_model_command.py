"""`perfcore model`, and the Hub lookup against a server of our own."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from perfcore.cli.main import main
from perfcore.errors import InputError, PerfcoreError
from perfcore.llm.configs import hub, load
from perfcore.llm.configs.text import MAX_BYTES

GPT2, GPT2_PARAMETERS = json.dumps(load.presets()["gpt2"]).encode(), 124_439_808
H100 = ["--gpu", "h100-sxm"]
ANSWERS = {
    "open": (200, {}, GPT2),
    "renamed": (307, {"Location": "/us/open/resolve/main/config.json"}, b""),
    "gated": (401, {"X-Error-Code": "GatedRepo"}, b""),
    "missing": (401, {}, b""),
    "weights": (404, {"X-Error-Code": "EntryNotFound"}, b""),
    "busy": (503, {}, b""),
    "huge": (200, {}, b" " * (MAX_BYTES + 1)),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if (name := self.path.split("/")[2]) == "silent":
            self.server.closing.wait(10)
        if name in ANSWERS:  # otherwise, hang up
            status, headers, body = ANSWERS[name]
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.requests, running.closing = [], threading.Event()
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        for name, value in {"HF_ENDPOINT": endpoint, "HF_TOKEN": "hf_test"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running
        running.closing.set()
        running.shutdown()


@pytest.fixture
def text(capsys):
    def run(*words):
        assert main(["model", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


def test_json(text):
    answer = json.loads(text("gpt-oss-20b", "context=32768", "--json", "batch=2", *H100))
    expected = {
        "format_version": 1,
        "gpu": "h100-sxm",
        "parameters": 20_914_757_184,
        "active_parameters": 4_187_440_704,
        "kv_cache_bytes": 2 * 808_452_096,
        "kv_cache_uncapped_bytes": 2 * 1_610_612_736,
        "recurrent_state_bytes": 0,
        "predicted_memory_bytes": 2 * 20_914_757_184 + 2 * 808_452_096,
        "largest_batch": 50,  # of 808 MB, in what weights, runtime and activations leave
        "largest_context": 131_072,
        "fits": True,
        "exact": True,
        "notices": [],
    }
    assert {key: answer[key] for key in expected} == expected


def test_text(text):
    windowed = text("gpt-oss-20b", "context=32768", *H100)
    assert "808 MB  bf16, windowed layers keep only their window" in windowed
    assert "1.61 GB" in windowed and "Predicted for H100 SXM" in windowed
    hybrid = text("qwen3.5-27b", "context=262144", "batch=4", *H100)
    assert "recurrent state" in hybrid and "does not fit" in hybrid
    assert "at least 10 cards" in text("llama-3.1-405b", *H100)
    assert "context=1024" in text("GPT2")
    assert "beyond the model's 1,024 positions" in text("gpt2", "context=2000")


def test_a_file_or_folder_comes_before_a_preset_or_the_hub(text, tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    for folder in ("us/open", "llama-2-7b"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_bytes(GPT2)
        for source in (folder, f"{folder}/config.json"):
            assert json.loads(text(source, "--json"))["parameters"] == GPT2_PARAMETERS
    assert main(["model", "us/typo"]) == 2 and server.requests == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["llama-3.1-8"], "did you mean llama-3.1-8b"),
        ([""], "no file, folder or preset"),
        (["x" * 5000], "no file, folder or preset"),
        (["configs/absent.json"], "cannot read configs/absent.json"),
        ([str(Path(__file__).parent)], "config.json: No such file"),
        (["gpt2", "context=0"], "context must be"),
        (["gpt2", "batch=1,2"], "batch must be"),
        (["gpt2", "seq=4"], "'seq=4'"),
        (["gpt2", "batch=1", "batch=2"], "twice"),
        (["gpt2", "--gpu", "h1000"], "unknown GPU"),
        (["us/gated"], "gated"),
        (["us/missing"], "no model us/missing"),
        (["us/weights"], "no config.json"),
        (["us/huge"], "over 5 MB"),
    ],
)
def test_bad_input(capsys, words, cause):
    assert main(["model", *words]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and cause in err


def test_the_command_obeys_the_hubs_variables_and_never_imports_torch(server):
    script = (
        "import sys; from perfcore.cli.main import main;"
        "main(['model', '-']); assert 'huggingface_hub' not in sys.modules;"
        "main(['model', 'us/open']); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=GPT2, capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b"124,439,808") == 4, done.stderr
    assert server.requests[0] == ("/us/open/resolve/main/config.json", "Bearer hf_test")


@pytest.mark.parametrize(
    ("name", "revision"),
    [
        ("us/renamed", "main"),
        (" us/open@v2 ", "v2"),
        ("https://huggingface.co/us/open", "main"),
        ("https://huggingface.co/us/open/blob/v3/config.json", "v3"),
    ],
)
def test_hub_names(server, name, revision):
    assert load.from_hub(name).parameters == GPT2_PARAMETERS
    assert f"/us/open/resolve/{revision}/config.json" in dict(server.requests)


def test_the_hub_lookup_takes_no_path_and_no_other_address(server, tmp_path):
    (tmp_path / "config.json").write_bytes(GPT2)
    address = f"{os.environ['HF_ENDPOINT']}/us/open"
    for name in (str(tmp_path), "../us", "us/..", "us/open/more", "us/a--b", address):
        with pytest.raises(InputError, match="Hub name"):
            load.from_hub(name)
    assert server.requests == []


def test_hub_faults(monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_S", 0.3)
    for name, cause in {"busy": "503", "silent": "within 0.3 s", "down": "cannot reach"}.items():
        with pytest.raises(PerfcoreError, match=cause):
            load.from_hub(f"us/{name}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PerfcoreError, match="HF_HUB_OFFLINE"):
        load.from_hub("us/open")
