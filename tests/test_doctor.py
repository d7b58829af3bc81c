"""`perfcore doctor`, with each fault made for real."""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from types import SimpleNamespace

import fake_driver
import pytest
from page_helpers import visit

from perfcore.cli import jobs
from perfcore.cli.main import main
from perfcore.errors import PerfcoreError
from perfcore.hardware import local, toolchain
from perfcore.hardware.torch_build import Obstacle
from perfcore.health import doctor, setting_checks
from perfcore.processes.child import Child
from perfcore.runner import lock, trials

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")


@pytest.fixture
def look(monkeypatch, tmp_path):
    """The checks by name, without the seconds that importing torch takes."""
    monkeypatch.setattr(Child, "call", lambda child, *request: "9.9")
    monkeypatch.setattr(setting_checks, "_conflicts", list)
    monkeypatch.setattr(lock, "_FOLDER", tmp_path)
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    return lambda: {check.subject: check for check in doctor.examine(local.cpu(), for_gpu=True)}


def test_a_machine_that_can_measure_its_cpu_exits_0_and_is_left_as_it_was(look, tmp_path, capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "Ready to measure" in capsys.readouterr().out and not (tmp_path / "home").exists()
    assert toolchain.why_triton_cannot_build() is None


def test_no_compiler_and_no_headers(look, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    found = look()
    for name in ("C compiler", "C++ compiler", "Python's headers"):
        assert (found[name].status, found[name].cause) == ("fault", "missing")
    why = toolchain.why_triton_cannot_build()
    assert "no C compiler (gcc or clang) on PATH" in why and "headers are not in" in why


def test_compilers_that_are_named_but_do_not_work(look, monkeypatch):
    monkeypatch.setenv("CC", "ccache gcc")
    monkeypatch.setenv("CXX", "false")
    found = look()
    assert (found["C compiler"].cause, found["C++ compiler"].cause) == ("missing", "failed")


def test_the_store_the_disk_and_the_lock(look, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")  # the compilers would only take time
    (tmp_path / "home").write_text("a file")
    assert look()["Store"].cause == "unwritable"
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path))
    with closing(sqlite3.connect(path := tmp_path / "results.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert look()["Store"].cause == "newer"
    path.write_text(damage := "not a database " * 20)
    assert look()["Store"].status == "warning" and path.read_text() == damage

    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    with lock.device_lock(local.cpu().uuid):
        found = look()
    assert (found["Free disk"].status, found["Device lock"].status) == ("fault", "note")
    monkeypatch.setattr(lock, "_FOLDER", tmp_path / "gone")
    assert look()["Device lock"].status == "fault"


def doctor_under_driver(folder, **variables):
    command = [sys.executable, "-m", "perfcore", "doctor", "--json"]
    done = subprocess.run(command, env=fake_driver.build(folder) | variables, capture_output=True)
    document = json.loads(done.stdout)
    assert (done.returncode, document["ok"]) == (1, False)
    return {check["name"]: check for check in document["checks"]}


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
    found = doctor_under_driver(tmp_path, **variables)
    expected = {
        "NVIDIA driver": ("ok", "found"),
        "NVML": ("warning", "unavailable"),
        "torch on the GPU": ("fault", "failed"),
        "Triton": ("fault", "too_old"),
        "NVRTC": ("fault", "failed"),
        "C compiler": ("ok", "works"),
    }
    assert {name: (found[name]["status"], found[name]["cause"]) for name in expected} == expected


def test_a_shared_v100_with_a_build_for_cuda_13(tmp_path):
    path = fake_driver.pretend_torch(tmp_path, "2.13.0+cu130", "13.0")
    (tmp_path / "triton.py").write_text("__version__ = '3.7.1'")
    sharing = {"FAKE_COMPUTE_MODE": "3", "FAKE_MPS": "1", "SLURM_MEM_PER_NODE": "900"}
    found = doctor_under_driver(tmp_path, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="4", **sharing)
    assert found["torch on the GPU"]["cause"] == "old_card"
    assert (found["Compute mode"]["cause"], found["MPS"]["cause"]) == ("exclusive_process", "mps")
    assert found["Host memory limit"]["figures"] == {"limit_bytes": 900 * 2**20, "origin": "Slurm"}


def test_the_shell_and_the_page_say_that_a_gpu_is_unused(look, monkeypatch, capsys):
    unused = Obstacle("old_driver", "Tesla T4", "the driver is old", "Run `this`")
    monkeypatch.setattr(local, "unused_gpu", lambda: unused)
    assert local.cpu_notice() in [each.value for each in visit("health", unfold=False).warning]
    for device, said in ((None, f"perfcore: {local.cpu_notice()}\n"), ("cpu", "")):
        jobs.say_if_gpu_is_unused(argparse.Namespace(device=device))
        assert capsys.readouterr().err == said


def test_a_missing_nvrtc_is_said_without_the_loaders_search(monkeypatch):
    def missing():
        raise RuntimeError('Failure finding "libnvrtc.so": No such file: libnvrtc.so*, ...')

    monkeypatch.setattr(pytest.importorskip("cuda.bindings.nvrtc"), "nvrtcVersion", missing)
    with pytest.raises(PerfcoreError) as raised:
        trials.nvrtc_compiles(print, local.cpu())
    assert str(raised.value) == toolchain.NO_NVRTC


def test_variables_and_proxies_are_named_and_a_password_is_not(monkeypatch):
    variables = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "NCCL_ALGO": "{x}", "NCCL_VERSION": "2"}
    monkeypatch.setattr(
        os, "environ", variables | {"https_proxy": "http://me:secret@proxy.invalid"}
    )
    assert [(check.cause, check.figures["settings"]) for check in setting_checks.variables()] == [
        ("removed", ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1"]),
        ("kept", ["NCCL_ALGO={x}"]),
    ]
    (proxy,) = setting_checks.proxies()
    assert proxy.figures == {"variables": ["HTTPS_PROXY"]} and "secret" not in str(proxy.record())


def test_a_notebook_platform_is_told_to_state_its_public_url(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RUNPOD_POD_ID": "abc"})
    assert [check.cause for check in setting_checks.network()] == ["behind_proxy"]
    os.environ["PERFCORE_PUBLIC_URL"] = "https://pod.invalid/"
    assert [check.cause for check in setting_checks.network()] == ["set"]


def test_a_conflict_with_one_of_our_packages_is_named(monkeypatch, tmp_path):
    packages = {
        "transformers 4.57.0": ["huggingface_hub<1.0", "torch<2; extra == 'old'", "absent"],
        "huggingface-hub 2.4.0": [],
        "torch 2.13.0+cu130": ["triton==3.7.1"],
        "triton 3.7.1": [],
        "other 1": ["another>9"],
        "another 1": [],
    }
    for package, needs in packages.items():
        name, version = package.split()
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
        (folder / "METADATA").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert setting_checks.dependencies().figures["conflicts"] == [
        "transformers 4.57.0 needs huggingface-hub<1.0 but has 2.4.0"
    ]


@pytest.mark.gpu
def test_a_machine_with_a_gpu_has_no_fault():
    checks = doctor.examine(local.find("cuda:0"), for_gpu=True)
    flawed = {check.subject for check in checks if check.status in ("fault", "warning")}
    assert flawed <= {"Dependencies"}, checks
