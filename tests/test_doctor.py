"""`perfcore doctor`, with each fault made for real."""

import json
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from types import SimpleNamespace

import fake_driver
import pytest

from perfcore.cli.main import main
from perfcore.hardware import local, toolchain
from perfcore.health import doctor
from perfcore.runner import lock
from perfcore.runner.process import Child

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")


@pytest.fixture
def look(monkeypatch, tmp_path):
    """The checks by name, without the seconds that importing torch takes."""
    monkeypatch.setattr(Child, "call", lambda child, *request: "9.9")
    monkeypatch.setattr(lock, "_FOLDER", tmp_path)
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    return lambda: {check.name: check for check in doctor.examine(local.cpu(), for_gpu=True)}


def test_a_machine_that_can_measure_its_cpu_exits_0_and_is_left_as_it_was(look, tmp_path, capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "Ready to measure" in capsys.readouterr().out and not (tmp_path / "home").exists()
    assert toolchain.why_triton_cannot_build() is None


def test_no_compiler_and_no_headers(look, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    found = look()
    for name in ("C compiler", "C++ compiler", "Python's headers"):
        assert found[name].status == "fault" and "apt install" in found[name].remedy
    why = toolchain.why_triton_cannot_build()
    assert "no C compiler (gcc or clang) on PATH" in why and "headers are not in" in why


def test_compilers_that_are_named_but_do_not_work(look, monkeypatch):
    monkeypatch.setenv("CC", "ccache gcc")
    monkeypatch.setenv("CXX", "false")
    found = look()
    assert "CC is 'ccache gcc', which is not a program" in found["C compiler"].detail
    assert "cannot build a library" in found["C++ compiler"].detail


def test_the_store_the_disk_and_the_lock(look, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")  # the compilers would only take time
    (tmp_path / "home").write_text("a file")
    assert "Not a directory" in look()["Store"].detail
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path))
    with closing(sqlite3.connect(path := tmp_path / "results.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "A newer version" in look()["Store"].detail
    path.write_text(damage := "not a database " * 20)
    assert look()["Store"].status == "warning" and path.read_text() == damage

    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    with lock.device_lock(local.cpu().uuid):
        found = look()
    assert (found["Free disk"].status, found["Device lock"].status) == ("fault", "note")
    monkeypatch.setattr(lock, "_FOLDER", tmp_path / "gone")
    assert look()["Device lock"].status == "fault"


def test_broken_libraries_beside_a_driver(tmp_path):
    libraries = {
        "torch.py": "__version__ = '2.13.0'\nclass version: cuda = '13.0'\nclass cuda:\n"
        "    def init(): raise RuntimeError('The NVIDIA driver on your system is too old')",
        "triton.py": "__version__ = '3.1.0'",
        "cuda.py": "import os; os.abort()",
    }
    for name, source in libraries.items():
        (tmp_path / name).write_text(source)
    variables = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2", "FAKE_NVML_ERROR": "9"}
    command = [sys.executable, "-m", "perfcore", "doctor", "--json"]
    done = subprocess.run(command, env=fake_driver.build(tmp_path) | variables, capture_output=True)
    document = json.loads(done.stdout)
    found = {c["name"]: f"{c['status']} {c['detail']} {c['remedy']}" for c in document["checks"]}
    assert (done.returncode, document["ok"]) == (1, False)
    assert found["NVIDIA driver"].startswith("ok") and "NVIDIA H200" in found["NVIDIA driver"]
    assert found["NVML"].startswith("warning") and "module is not loaded" in found["NVML"]
    assert "too old" in found["torch on the GPU"] and "CUDA 12.8" in found["torch on the GPU"]
    assert found["Triton"].startswith("fault 3.1.0. The oldest that works is 3.6")
    assert found["NVRTC"].startswith("fault") and found["C compiler"].startswith("ok")


@pytest.mark.gpu
def test_a_machine_with_a_gpu_has_no_fault():
    checks = doctor.examine(local.find("cuda:0"), for_gpu=True)
    assert [check for check in checks if check.status in ("fault", "warning")] == []
