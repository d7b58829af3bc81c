"""Real worker processes on the CPU: turns, cancelling, deaths and the device lock."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from helpers import finish, point

from perfcore.errors import PerfcoreError
from perfcore.hardware import local
from perfcore.processes.child import Child, ChildDiedError
from perfcore.results.store import Store
from perfcore.runner.lock import device_lock
from perfcore.sources import LiveSource

CPU = replace(local.cpu(), uuid="CPU-test-runner")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = LiveSource(CPU, Store(tmp_path_factory.mktemp("store") / "results.sqlite"))
    finish(source.queue.submit("setup", points(1)))
    yield source
    source.queue.close()


def points(*sizes):
    return [point("matmul", CPU, ["torch"], m=size, n=8, k=8) for size in sizes]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_viewers_take_turns_point_by_point(source):
    with device_lock(CPU.uuid):
        first = source.queue.submit("a", points(11, 12, 13))
        wait_until(lambda: first.stage == "waiting for the device")
        second = source.queue.submit("b", points(21, 22))
        assert first.done == 0
        assert second.stage == "number 2 in the queue, waiting for the device"
    finish(first), finish(second)
    order = [result.params["m"] for result in source.measurements("matmul").values()]
    assert [size for size in order if 10 < size < 30] == [11, 21, 12, 22, 13]


def test_a_newer_request_replaces_the_viewers_older_one(source):
    with device_lock(CPU.uuid):
        older = source.queue.submit("a", points(31, 32))
        newer = source.queue.submit("a", points(33))
    assert older.cancelled and not older.running
    assert [result.params["m"] for result in finish(newer).results] == [33]
    assert [row.needs_timing for row in source.rows(points(31, 32, 33))] == [True, True, False]


def test_a_dead_worker_costs_one_point_which_is_tried_again(source):
    slow = point("matmul", CPU, ["torch"], m=2048, n=2048, k=2048)
    job = source.queue.submit("a", [*points(41), slow, *points(42)])
    wait_until(lambda: job.done == 1 and job.stage == "timing")
    source.queue._workers["time_point"].kill()
    assert [result.status for result in finish(job).results] == ["ok", "failed", "ok"]
    assert "killed by signal 9" in job.results[1].reason
    assert source.rows([slow])[0].needs_timing


def test_a_store_that_cannot_be_written_stops_the_job_and_keeps_the_result(source):
    source.store._db.execute("PRAGMA query_only = ON")
    job = finish(source.queue.submit("a", points(51, 52)))
    source.store._db.execute("PRAGMA query_only = OFF")
    assert "cannot write to the store" in job.error
    assert [result.status for result in job.results] == ["ok"]


def test_compiled_fusion_is_timed_and_then_profiled(source):
    fusion = [point("fusion", CPU, ["eager", "compiled"], elements=4096)]
    finish(source.measure("a", source.rows(fusion)))
    assert [(row.status, row.launches) for row in source.rows(fusion)] == [("ok", 9), ("ok", 1)]


@pytest.fixture
def sleeper(tmp_path):
    (tmp_path / "sleeper.py").write_text(
        "import os, time\n"
        "def nap(report, seconds):\n"
        "    report(os.getpid()); time.sleep(seconds); return 'awake'\n"
    )
    return {"PYTHONPATH": str(tmp_path)}


def test_a_hung_worker_is_replaced(sleeper, monkeypatch):
    child = Child("sleeper", sleeper)
    child.start()
    with monkeypatch.context() as patch:
        patch.setattr("perfcore.processes.child._SILENCE_LIMIT_S", 0.3)
        with pytest.raises(ChildDiedError, match="hung"):
            child.call("nap", 60)
    assert child.call("nap", 0) == "awake"
    child.stop()


@pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.cold)])
def test_a_worker_dies_with_the_thread_that_started_it(start):
    child = Child("perfcore.runner.ring_rank")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(child.start).result()
        assert child.running
    wait_until(lambda: not child.running)
    child.stop()


def test_a_worker_that_cannot_start_says_why():
    with pytest.raises(PerfcoreError, match=r"could not start: .*No module named 'absent'"):
        Child("absent").start()


def test_a_busy_worker_dies_with_its_killed_parent(sleeper):
    script = (
        "from perfcore.processes.child import Child\n"
        f"Child('sleeper', {sleeper}).call('nap', 60, on_stage=lambda s: print(s, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone)
    assert gone()


def test_the_lock_goes_to_whoever_waited():
    name, order, waiting = f"test-{os.getuid()}", [], threading.Event()

    def rival():
        with device_lock(name, waiting.set):
            order.append("rival")

    thread = threading.Thread(target=rival)
    with device_lock(name):
        thread.start()
        assert waiting.wait(10)
    with device_lock(name):
        order.append("holder")
    thread.join()
    assert order == ["rival", "holder"]
