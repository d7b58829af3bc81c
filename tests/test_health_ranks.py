"""`perfcore report` on several ranks: under real torchrun, and in threads for the lost ones."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from test_health import card

from perfcore.errors import InputError, PerfcoreError
from perfcore.health import ranks

# Rank 1 is really slow: its worker waits nine times as long as each fp32 matmul took.
SLOW_WORKER = """
import time, torch
from perfcore.runner.worker import profile_point, time_point
def mm(a, b, real=torch.mm):
    started_s, result = time.perf_counter(), real(a, b)
    time.sleep(9 * (time.perf_counter() - started_s) * (a.dtype == torch.float32))
    return result
torch.mm = mm
"""
LAUNCHER = """
import os, sys
if os.environ["RANK"] == "1":
    from perfcore.runner import queue
    queue._WORKER, os.environ["PYTHONPATH"] = "slow_worker", os.getcwd()
from perfcore.cli.main import main
status = main(["report", "--device", "cpu", "--json", "--out", "all.html"])
sys.exit(status or "torch" in sys.modules)
"""


def free_port():
    for port in range(29620, 29630):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port
    pytest.skip("no free port")


def test_torchrun_merges_cpu_ranks_and_names_the_slow_one(tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCHER)
    (tmp_path / "slow_worker.py").write_text(SLOW_WORKER)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "launch.py"]
    document = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=300))
    assert [device["rank"] for device in document["devices"]] == [0, 1]
    assert document["slow_ranks"][0] == 1 and document["devices"][1]["peer_shares"]["compute"] < 0.5
    assert [path.name for path in tmp_path.glob("*.html")] == ["all.html"]
    assert "Rank 1 is slow (cpu on" in (tmp_path / "all.html").read_text()


class Board:
    """Stands in for the child that reaches torchrun's store."""

    def __init__(self):
        self.values, self.lock, self.down = {}, threading.Lock(), False
        self.kill = self.stop = lambda: None

    def call(self, function, key, value=None):
        with self.lock:
            if self.down:
                raise PerfcoreError("connection reset")
            if function == "get":
                return [self.values.get(each) for each in key]
            self.values[key] = value if function == "put" else self.values.get(key, 0) + value
            return self.values[key]


def finished(rank):
    done = threading.Event()
    done.set()
    return SimpleNamespace(evidence=card(rank=rank), finished=done, cancel=lambda reason: None)


def hanging(rank):
    run = SimpleNamespace(evidence=card(rank=rank, rounds=[]), finished=threading.Event())

    def cancel(reason):
        run.evidence = replace(run.evidence, stopped=reason)
        run.finished.set()

    run.cancel = cancel
    return run


def without_a_gpu(rank):
    raise InputError(f"no cuda:{rank}")


@pytest.fixture
def job(monkeypatch):
    """Runs a rank for each function given; None is one that has died. Gives who wrote what."""
    board = Board()
    for name, value in {"_POLL_S": 0.005, "_STEP_S": 0.2, "_GRACE_S": 0.05}.items():
        monkeypatch.setattr(ranks, name, value)
    monkeypatch.setattr(ranks, "Child", lambda module: board)

    def launch(*starts, timeout_s=0.05, sigterm=False):
        teams = []
        for rank in (rank for rank, start in enumerate(starts) if start):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(starts))}
            with monkeypatch.context() as patch:
                patch.setattr(os, "environ", place)
                teams.append(ranks.TorchrunRank(timeout_s))
            if sigterm:
                teams[-1].hurry(interrupted=False)
        with ThreadPoolExecutor(len(teams)) as pool:
            reports = pool.map(
                lambda team: team.check(lambda: starts[team.number](team.number)), teams
            )
            return {team.number: made for team, made in zip(teams, reports, strict=True) if made}

    launch.board = board
    return launch


def test_ranks_that_hang_die_or_cannot_start_cost_only_themselves(job):
    ((writer, report),) = job(finished, hanging, None, without_a_gpu).items()
    assert writer == 0 and report.verdict.status == "cannot_tell"
    assert [each.verdict.status for each in report.devices] == ["sound", "cannot_tell"]
    assert report.devices[1].evidence.bursts and report.lost_ranks[3] == "no cuda:3"
    assert "rank 1: the time limit" in report.unfinished
    assert "rank 2: it sent nothing before the time limit" in report.unfinished


def test_one_other_rank_writes_when_rank_0_dies(job):
    (report,) = job(None, finished, finished, timeout_s=300, sigterm=True).values()
    assert [each.evidence.rank for each in report.devices] == [1, 2]
    assert report.lost_ranks == {0: "it sent nothing before torchrun ended the job"}


def test_without_the_store_each_rank_keeps_its_own(job):
    job.board.down = True
    for rank, report in sorted(written := job(finished, finished).items()):
        assert [each.evidence.rank for each in report.devices] == [rank]
        assert "connection reset" in report.lost_ranks[1 - rank]
    assert len(written) == 2
