"""Sharing a device: places in the queue, viewers who leave, and workers that idle."""

import os
import subprocess
import sys
import threading
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
import stub_worker
from helpers import finish, point, settle
from hypothesis import given, settings
from hypothesis import strategies as st
from streamlit.testing.v1 import AppTest
from test_runner import wait_until

from perfcore import sources
from perfcore.cli import jobs
from perfcore.errors import InputError, PerfcoreError
from perfcore.hardware import host, local, modes
from perfcore.processes.child import Child
from perfcore.results.database import StoreError
from perfcore.results.store import Store
from perfcore.runner import limits, lock, queue
from perfcore.runner.turns import PROFILING, TIMING, Job, RoundRobin

CPU = replace(local.cpu(), uuid=f"CPU-test-turns-{os.getuid()}")
APP = str(Path(__file__).parents[1] / "app.py")


def job_of(count):
    return Job({TIMING: deque(range(count)), PROFILING: deque()}, count)


def matmul(size, *variants):
    return point("matmul", CPU, variants or ["torch"], m=size, n=8, k=8)


@pytest.fixture
def stub(monkeypatch, tmp_path):
    """Makes a queue whose workers are `stub_worker`."""
    monkeypatch.setattr(queue, "_WORKER", "stub_worker")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    made = []
    yield lambda: made.append(queue.Queue(CPU, Store(tmp_path / "results.sqlite"))) or made[-1]
    for each in made:
        each.close()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcde"), max_size=4), min_size=1, max_size=25))
def test_a_viewer_is_served_at_the_place_shown_however_often_anyone_asks_again(requests):
    line, due = RoundRobin(), {}
    for name in "ab":
        line.put(name, job_of(99))
    for number, askers in enumerate(requests):
        turn = line.start_turn(TIMING)
        assert due.pop(turn.viewer, number) == number
        for name in askers:
            line.put(name, job_of(99))
        for name, job in line.jobs.items():
            if name != turn.viewer:
                assert job.stage == f"number {job.ahead + 1} in the queue"
                assert due.setdefault(name, number + job.ahead) == number + job.ahead
        line.end_turn(TIMING)


def test_a_viewer_who_has_left_loses_a_long_point_and_the_rest(stub, monkeypatch):
    monkeypatch.setattr(queue, "_UNWANTED_S", 0)
    device = stub()
    gone = device.submit("a", [matmul(1), matmul(stub_worker.ENDLESS), matmul(2)])
    wait_until(lambda: gone.done == 1 and gone.stage == "timing")
    other = device.submit("b", [matmul(3)])
    gone.is_watched = lambda: False
    assert finish(other).results[0].ok
    assert gone.viewer_left and gone.cancelled
    assert [result.params["m"] for result in gone.results] == [1]


def test_cancel_frees_the_device_from_a_long_point_but_a_newer_request_waits(stub, monkeypatch):
    monkeypatch.setattr(queue, "_UNWANTED_S", 0)
    device = stub()
    older = device.submit("a", [matmul(stub_worker.ENDLESS)])
    wait_until(lambda: older.stage == "timing")
    newer = device.submit("a", [matmul(1)])
    assert not newer.finished.wait(0.4)
    device.cancel("a")
    assert finish(device.submit("b", [matmul(2)])).results[0].ok


def test_both_idle_workers_end_and_the_next_request_works(stub, monkeypatch):
    monkeypatch.setenv("PERFCORE_IDLE_S", "0.2")
    device = stub()
    device.warm_up()
    assert len(finish(device.submit("a", [matmul(1)], profile=True)).results) == 2
    wait_until(lambda: not any(worker.running for worker in device._workers.values()))
    device.warm_up()
    wait_until(lambda: device._workers[TIMING].running)
    assert [r.ok for r in finish(device.submit("a", [matmul(2)], profile=True)).results] == [1, 1]


@pytest.mark.parametrize("name", ["PERFCORE_IDLE_S", "PERFCORE_POINT_LIMIT_S"])
@pytest.mark.parametrize("text", ["soon", "0", "nan", "1e99"])
def test_a_bad_time_setting_is_named(stub, monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(InputError, match=f"{name} must be a number of seconds"):
        stub()


def test_declared_set_up_lengthens_the_limit():
    compiled = point("fusion", CPU, ["compiled"])  # it declares 2 s
    assert limits.point_s(compiled) == 306


def test_compiled_variants_and_profiles_wait_for_the_rest_of_the_chart(stub):
    points = [point("fusion", CPU, ["compiled", "eager"], elements=size) for size in (8, 9, 10)]
    job = finish(stub().submit("a", points))
    order = [(type(r).__name__, r.variant, r.params["elements"]) for r in job.results]
    timed = [(variant, size) for kind, variant, size in order if kind == "Measurement"]
    assert timed == [(variant, size) for variant in ("eager", "compiled") for size in (8, 9, 10)]
    assert [kind for kind, _, _ in order[:3]] == ["Measurement"] * 3 and job.total == 12


def test_a_card_for_one_process_never_has_two_workers(stub, monkeypatch):
    monkeypatch.setattr(modes, "read", lambda device: modes.Modes(exclusive_process=True))
    device, running, call = stub(), [], Child.call

    def counting(*arguments, **options):
        running.append(sum(worker.running for worker in device._workers.values()))
        return call(*arguments, **options)

    monkeypatch.setattr(Child, "call", counting)
    job = finish(device.submit("a", [matmul(1), matmul(2)], profile=True))
    assert [r.ok for r in job.results] == [True] * 4 and running == [1] * 4
    points = [matmul(1), matmul(2), point("collectives", CPU, ["all_reduce"])]
    first, second, ring = (r.details["pid"] for r in finish(device.submit("a", points)).results)
    assert first == second != ring


def test_a_child_inherits_quotas_and_paths_but_no_math_settings(monkeypatch):
    removed = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NVIDIA_TF32_OVERRIDE CUDA_LAUNCH_BLOCKING "
    removed += "PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING "
    removed += "CUBLAS_WORKSPACE_CONFIG TORCH_CUDNN_SDPA_PREFERRED TRITON_INTERPRET "
    removed += "TORCHDYNAMO_DISABLE TORCH_COMPILE_DISABLE TORCHINDUCTOR_MAX_AUTOTUNE"
    kept = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE NCCL_ALGO TRITON_PTXAS_PATH TORCHINDUCTOR_CACHE_DIR"
    kept += " TORCHINDUCTOR_VEC_ISA_OK"
    for name in (names := {*removed.split(), *kept.split()}):
        monkeypatch.setenv(name, "1")
    child = Child("stub_worker", {"PYTHONPATH": str(Path(__file__).parent)})
    assert child.call("inherited").keys() & names == set(kept.split())
    child.stop()


@pytest.mark.parametrize(("room_gb", "status"), [(17, None), (14, None), (13, "out_of_memory")])
def test_a_gpu_is_sent_only_what_may_nearly_fit(room_gb, status):
    card = sources.predicted("h100-sxm").device
    large = point("matmul", card, ["torch"], m=65536, n=65536, k=8, dtype="fp32")  # 17.2 GB
    found = limits.refusal(large, "torch", card, room_gb * 10**9)
    assert (found and found[0]) == status


def test_unified_memory_is_capped_by_what_the_host_can_spare(monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 100)
    assert [limits.gpu_room_bytes(8, 2, unified) for unified in (False, True)] == [10, 77]


def test_a_death_without_a_culprit_has_each_variant_run_alone(stub, capsys):
    job = stub().submit("a", [matmul(stub_worker.DIES_WHILE_TIMED, "triton", "torch")])
    jobs.wait(job, "matmul", quiet=True)
    assert [(r.variant, r.status) for r in job.results] == [("triton", "failed"), ("torch", "ok")]
    assert job.results[0].reason == "the worker exited with status 3, while timing"
    assert "ran again one by one" in capsys.readouterr().err


def test_a_worker_that_fills_the_host_is_stopped(stub, monkeypatch):
    monkeypatch.setattr(limits, "HOST_SHARE", 10**8 / CPU.memory_bytes)
    job = finish(stub().submit("a", [matmul(stub_worker.HOARDS), matmul(1)]))
    assert [result.status for result in job.results] == ["failed", "ok"]
    assert "using over 100 MB of the host" in job.results[0].reason


def test_an_unknown_experiment_does_not_stop_the_queue(stub):
    device = stub()
    bad = finish(device.submit("a", [replace(matmul(1), experiment="absent")]))
    assert "unknown experiment 'absent'" in bad.error
    assert finish(device.submit("a", [matmul(1)])).results[0].ok


def test_the_terminal_shows_its_place_behind_another_program(stub, capsys):
    script = (
        "import pathlib; from perfcore.runner import lock\n"
        f"lock._FOLDER = pathlib.Path({str(lock._FOLDER)!r})\n"
        f"with lock.device_lock({CPU.uuid!r}): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        job = stub().submit("a", [matmul(1)])
        wait_until(lambda: job.ahead)
        threading.Timer(0.4, holder.kill).start()
        jobs.wait(job, "matmul", quiet=False)
    expected = f"matmul: 0/1, number 2 in the queue, behind process {holder.pid}"
    assert expected in capsys.readouterr().err
    assert job.results[0].ok


def matmul_page(size):
    app = AppTest.from_file(APP, default_timeout=60).switch_page("pages/matmul.py")
    app.query_params.update(start=size, stop=size, size=size, variants="torch")
    return app


def test_the_page_shows_its_place(pretend):
    gpu, release = pretend(), threading.Event()
    finish(gpu.source.measure("a", gpu.source.lacking_ceilings()))
    gpu.source.queue.warm_up()
    gpu.before = lambda job: release.wait(60)
    try:
        for name in "ab":
            gpu.source.queue.submit(name, [point("matmul", gpu.device)])
        (bar,) = matmul_page(256).run().get("progress")
    finally:
        release.set()
    assert bar.proto.text == "0 of 1 done: number 3 in the queue"


def test_a_closed_tabs_job_stops_and_its_page_says_so_on_return(pretend):
    gpu, release = pretend(), threading.Event()
    finish(gpu.source.measure("a", gpu.source.lacking_ceilings()))
    gpu.before = lambda job: release.wait(60)
    app = matmul_page(256)
    app.query_params["stop"] = 1024
    job = app.run().session_state["job"]
    job.is_watched.func.return_value = False  # AppTest's runtime is a mock
    release.set()
    assert finish(job).done <= 1 < job.total
    assert any("lost its connection" in info.value for info in app.run().info)


def test_a_point_that_the_store_refuses_is_still_shown(pretend, monkeypatch):
    def full(store):
        raise StoreError("the disk is full")

    gpu = pretend()
    monkeypatch.setattr(Store, "_save", full)
    jobs.measure_ceilings(gpu.source, quiet=True)
    app = settle(matmul_page(256))
    assert "measured" in app.metric[0].label
    assert any("the disk is full" in error.value for error in app.error)
    with pytest.raises(PerfcoreError, match="the disk is full"):
        jobs.raise_if_stopped(app.session_state["job"])
