"""The ring model, and real gloo ranks on loopback: alone, dying, hanging and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from helpers import measured, point, predicted

from perfcore import sources
from perfcore.cli.main import main
from perfcore.costmodel.counts.collectives import COLLECTIVES, Link, ring, ring_states
from perfcore.hardware import local
from perfcore.runner import ring as rings
from perfcore.runner.turns import TIMING

CPU = local.cpu()


def test_an_all_reduce_is_a_scatter_and_a_gather():
    whole = ring("all_reduce", 800, 8)
    assert (whole.hops, whole.sent_bytes) == (14, 2 * 7 / 8 * 800)
    halves = ring("reduce_scatter", 800, 8) + ring("all_gather", 800, 8)
    assert Link(100, 0.5).time_s(whole) == Link(100, 0.5).time_s(halves) == 7 + 14
    assert Link(100).time_s(ring("all_reduce", 800, 1)) == 0


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_the_step_through_takes_the_models_hops_to_the_right_end(name, ranks):
    states = ring_states(name, ranks)
    assert len(states) - 1 == ring(name, 1, ranks).hops
    for rank, held in enumerate(states[-1].shares):
        complete = [chunk for chunk, shares in enumerate(held) if shares == ranks]
        assert complete == ([rank] if name == "reduce_scatter" else list(range(ranks)))
    assert all(sorted(state.received) == list(range(ranks)) for state in states[1:])


def test_more_ranks_than_gpus_are_predicted_and_not_run(pretend):
    source = pretend().source
    assert point("collectives", source.device).params["ranks"] == 1
    row = source.rows([point("collectives", source.device, ranks=8)])[0]
    assert "this machine has 1" in row.reason and row.predicted_s and not row.measurable
    one, two = (predicted("collectives", "all_reduce", machines=n) for n in (1, 2))
    assert two.predicted_s > 5 * one.predicted_s


def ranks_of(parent=None):
    """Not their sweepers, which are forks of them."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if child.cmdline()[-1:] == ["perfcore.runner.ring_rank"] else []
    return found


def test_gloo_ranks_give_checked_times_and_survive_a_death_and_a_hang(monkeypatch):
    monkeypatch.setenv("PERFCORE_RANK_LIMIT_S", "3")
    local_ring, where = rings.LocalRing(), point("collectives", CPU, size_bytes=1001, ranks=3)

    def run(at, sending=None):
        def report(stage):
            if sending and stage == "timing":
                ranks_of()[1].send_signal(sending)

        return local_ring.measure(at, CPU, report)

    try:
        results = run(where)
        assert [(r.variant, r.status) for r in results] == [(name, "ok") for name in COLLECTIVES]
        assert all(0 < r.time_low_s <= r.time_s and r.details["backend"] == "gloo" for r in results)
        listening = [c for rank in ranks_of() for c in rank.net_connections()]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        results = run(where, signal.SIGKILL)
        assert all("of 3 failed: the worker was killed" in r.reason for r in results)
        assert not ranks_of()

        two = replace(point("collectives", CPU, size_bytes=1), variants=("all_reduce",))
        assert run(two)[0].ok
        (result,) = run(two, signal.SIGSTOP)
        assert (result.status, "silent for 3 s" in result.reason) == ("failed", True)
        assert not ranks_of()
    finally:
        local_ring.close()


def test_the_worker_prices_the_link_from_its_probes():
    source = sources.live(CPU)
    if not source.has_ceilings:
        measured(source, "ceilings")
    row = measured(source, "collectives", ["all_reduce"], size_bytes=2**20)["all_reduce"]
    assert [each.origin for each in row.priced] == ["measured", "measured"]
    assert row.to_json()["bus_bytes_per_s"] == 2**20 / row.time_s
    worker = psutil.Process(source.queue._workers[TIMING]._process.pid)
    assert len(ranks_of(worker.pid)) == 2
    family = [worker, *worker.children(recursive=True)]
    sources.shut_down()
    psutil.wait_procs(family, timeout=10)
    assert not [each for each in family if each.is_running() and each.status() != "zombie"]


def torchrun(sizes):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "perfcore", "run", "collectives", "--json"]
    command += [f"size_bytes={sizes}", "--device", "cpu", "--variants", "all_gather"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **pipes)


@pytest.mark.skipif(not any(psutil.Process().num_ctx_switches()), reason="no count of switches")
def test_under_torchrun_a_death_costs_only_the_unfinished_points():
    job, deadline_s = torchrun("4:20000:4"), time.monotonic() + 100

    def busy_rank():
        """Rank 1, once it has sent far more messages than the first point takes."""
        ranks = (rank for command in job.children() for rank in ranks_of(command.pid))
        seconds = (rank for rank in ranks if rank.environ().get("RANK") == "1")
        return next((rank for rank in seconds if rank.num_ctx_switches().voluntary > 3000), None)

    while not (rank := busy_rank()) and time.monotonic() < deadline_s:
        time.sleep(0.2)
    rank.kill()
    out, errors = job.communicate(timeout=60)
    assert job.returncode == 1 and "rank 1 of 2 failed: the worker was killed" in errors
    assert {row["status"] for row in json.loads(out)["rows"]} == {"ok", "failed"}


def test_under_torchrun_rank_0_reports():
    done = torchrun("4096,65536")
    out, errors = done.communicate(timeout=200)
    assert done.returncode == 0, errors[-2000:]
    rows = json.loads(out)["rows"]
    assert [row["params"] for row in rows] == [
        {"size_bytes": size, "ranks": 2, "machines": 1} for size in (4096, 65536)
    ]
    assert all(row["time_s"] and row["terms"][-1]["origin"] == "measured" for row in rows)


def test_torchrun_decides_the_ranks(monkeypatch, capsys):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "0")
    assert main(["run", "collectives", "ranks=4", "--device", "cpu"]) == 2
    assert "leave out ranks=4" in capsys.readouterr().err
