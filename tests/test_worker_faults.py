"""The real worker on the CPU: what it refuses, and what its faults cost."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
from faults import FAULTS, limit_s
from helpers import finish, point
from test_runner import wait_until

from perfcore.hardware import local, telemetry
from perfcore.hardware.device import Device
from perfcore.processes.child import Child
from perfcore.results.store import Store
from perfcore.results.types import Point
from perfcore.runner import lock, queue
from perfcore.runner.turns import TIMING
from perfcore.sources import LiveSource

CPU = replace(local.cpu(), uuid=f"CPU-test-faults-{os.getuid()}", memory_bytes=2**30)
SEARCH_PATH = os.pathsep.join([str(Path(__file__).parent), *sys.path])


def matmul(fault=None, variants=("triton", "torch", "triton_pointers"), device=CPU, **given):
    return point("matmul", device, variants, **{"m": 8, "n": 8, "k": FAULTS.get(fault, 8)} | given)


def faulty_source(device, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "_WORKER", "faulty_worker")
        patch.setattr(queue, "Child", partial(Child, environment={"PYTHONPATH": SEARCH_PATH}))
        return LiveSource(device, Store(folder / "results.sqlite"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = faulty_source(CPU, tmp_path_factory.mktemp("store"))
    yield source
    source.queue.close()


def outcomes(source, *points):
    job = finish(source.queue.submit("a", points))
    assert job.error is None
    return {r.variant: (r.status, r.reason) for r in job.results}


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("segfault", "killed by signal 11 (Segmentation fault), while checking triton"),
        ("poison", "device-side assert triggered, while checking triton"),
        ("chatter", "stopped at the point's limit of 1 s, while compiling the endless kernel"),
    ],
)
@pytest.mark.grid
def test_a_fault_costs_its_variant_only(source, monkeypatch, fault, reason):
    monkeypatch.setattr(queue.limits, "point_s", limit_s)
    found = outcomes(source, matmul(fault))
    assert found["torch"] == found["triton_pointers"] == ("ok", None)
    assert found["triton"][0] == "failed" and reason in found["triton"][1]


def test_memory_that_was_not_predicted_runs_out_without_a_death(source):
    found = outcomes(source, matmul("hoard"))
    assert found["torch"] == ("ok", None)
    assert found["triton"] == (
        "out_of_memory",
        "the host's memory ran out; a worker may use 805 MB",
    )


def test_what_would_exhaust_the_host_is_not_tried(source):
    status, reason = outcomes(source, matmul(m=65536, n=65536))["torch"]
    assert (status, reason) == (
        "out_of_memory",
        "it would need 17.2 GB, and this host can spare 537 MB",
    )


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"params": matmul().params | {"m": 10**12}}, "m must be a whole number from 1 to"),
        ({"params": matmul().params | {"m": "8"}}, "needs a value of m"),
        ({"params": matmul().params | {"file": "x"}}, "has no parameter 'file'"),
        ({"params": {}}, "needs a value of m"),
        ({"variants": ("fast",)}, "has no variant 'fast'"),
        ({"variants": ("torch",) * 99}, "named once each"),
        ({"load": "endless"}, "load must be one of"),
    ],
)
def test_an_undeclared_point_is_refused_by_a_worker_that_stays(source, changes, complaint):
    child = source.queue._workers[TIMING]
    finish(source.queue.submit("a", [Point("ceilings", {}, ())]))
    job = finish(source.queue.submit("a", [replace(matmul(), **changes)]))
    assert complaint in job.error and not job.results
    assert child.running


def test_the_worker_refuses_a_card_that_is_not_the_one_asked_for(source):
    child = source.queue._workers[TIMING]
    assert outcomes(source, matmul())
    asked = Device("cuda", "card", 2**30, uuid="GPU-asked", index=1)
    assert "cuda:1 is GPU-other, not GPU-asked" in child.call("select_among_others", asked)


def test_a_killed_server_leaves_its_points_and_no_process_or_lock(source):
    script = f"""
import time
from pathlib import Path
from perfcore.results.types import Point
from perfcore.hardware.device import Device
from perfcore.results.store import Store
from perfcore.runner import lock, queue
queue._WORKER, lock._FOLDER = "faulty_worker", Path({str(lock._FOLDER)!r})
points = {[matmul(m=77), matmul("compiler")]}
job = queue.Queue({CPU}, Store(Path({str(source.store.path)!r}))).submit("a", points)
while "endless" not in job.stage and job.running:
    time.sleep(0.01)
print(job.stage, flush=True)
time.sleep(600)
"""
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
        try:
            assert b"endless" in server.stdout.readline()
            wait_until(lambda: len(psutil.Process(server.pid).children(recursive=True)) >= 4)
            family = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    wait_until(lambda: not living(family))
    with lock.device_lock(CPU.uuid, lambda: pytest.fail("the lock is still held")):
        assert source.rows([matmul(m=77)])[0].time_s
    assert outcomes(source, matmul(m=78))["torch"] == ("ok", None)


def test_a_killed_worker_takes_its_compilers_along(source):
    job = source.queue.submit("a", [matmul("compiler", ["triton"])])
    wait_until(lambda: "endless" in job.stage)
    process = psutil.Process(source.queue._workers[TIMING]._process.pid)
    wait_until(lambda: len(process.children(recursive=True)) >= 3)
    family = process.children(recursive=True)
    process.kill()
    assert "killed by signal 9" in finish(job).results[0].reason
    assert not living(family)


@pytest.mark.gpu
@pytest.mark.parametrize("lane", ["timing", "profiling"])
def test_a_real_device_side_assert_costs_its_variant_only(tmp_path, lane):
    source = faulty_source(local.find(), tmp_path)
    points = [matmul("assert", device=source.device)]
    try:
        job = source.queue.submit("a", *((points, []) if lane == "timing" else ([], points)))
        failed = {r.variant: r.reason for r in finish(job).results if not r.ok}
    finally:
        source.queue.close()
    assert job.error is None and len(job.results) == 3 and list(failed) == ["triton"]
    assert "device-side assert" in failed["triton"]


@pytest.mark.gpu
@pytest.mark.alone
def test_an_idle_worker_gives_its_context_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFCORE_IDLE_S", "3")
    source = faulty_source(local.find(), tmp_path)
    try:
        assert outcomes(source, matmul(device=source.device))["torch"] == ("ok", None)
        busy_bytes = telemetry.read(source.device).memory_used_bytes
        wait_until(lambda: telemetry.read(source.device).memory_used_bytes < busy_bytes - 10**8)
        assert outcomes(source, matmul(device=source.device))["torch"] == ("ok", None)
    finally:
        source.queue.close()


@pytest.mark.gpu
@pytest.mark.cold
def test_a_worker_measures_true_fp32_under_a_containers_settings(tmp_path, monkeypatch):
    for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING", "TRITON_INTERPRET"):
        monkeypatch.setenv(name, "1")
    source = LiveSource(local.find(), Store(tmp_path / "results.sqlite"))
    fp32 = matmul(variants=["torch"], device=source.device, m=1024, n=1024, k=1024, dtype="fp32")
    try:
        (result,) = finish(source.queue.submit("a", [fp32])).results
    finally:
        source.queue.close()
    assert result.ok and result.check_error < 1e-5


@pytest.mark.gpu
def test_the_allocator_is_capped_and_a_vast_case_is_not_tried():
    device, child = local.find(), Child("faulty_worker", {"PYTHONPATH": SEARCH_PATH})
    vast = point("attention", device, ["naive"], seq=2**17)
    try:
        (result,) = child.call(TIMING, vast, device)
        share = child.call("allocator_share")
    finally:
        child.stop()
    assert (result.status, result.timing) == ("out_of_memory", None) and 0 < share < 1
