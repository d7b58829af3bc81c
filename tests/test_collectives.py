"""The ring model, and real gloo ranks on loopback: alone, dying, hanging and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from helpers import measured, point, predicted

from perfcore import sources
from perfcore.cli.main import main
from perfcore.costmodel.counts.collectives import COLLECTIVES, Collective, ring, ring_states
from perfcore.costmodel.timing.collectives import Link, LinkFit, Protocol, usual_link
from perfcore.errors import InputError
from perfcore.hardware import catalogue, local
from perfcore.results import nccl_tests
from perfcore.runner import ring as rings
from perfcore.runner.turns import TIMING

CPU = local.cpu()


PUBLIC = Path(__file__).parents[2] / "shared" / "data" / "cards" / "collectives.csv"
LOG = """\
# Collective test starting: alltoall_perf
#  Rank  0 Group  0 Pid 11 on box device  0 [0000:06:00] NVIDIA H200
#  Rank  1 Group  0 Pid 11 on box device  1 [0000:09:00] NVIDIA H200
#   size   count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
       0       0  float   none    -1    0.20   0.00   0.00      0    0.20   0.00   0.00    N/A
    1024     128  float   none    -1    6.50   0.16   0.08      0    9.00   0.11   0.06    N/A
"""


def test_a_collective_takes_its_fastest_protocol():
    protocols = {"LL": Protocol(1, 0.5, 0.5), "Simple": Protocol(10, 1, 1)}
    link = Link(LinkFit(protocols, protocols, {"ring": (0.25, 1, 1)}, 1.1), 100)
    assert link.timing(Collective("all_reduce", 800, 8)) == ("LL", 1 + 7, 28)
    assert link.timing(Collective("all_reduce", 8000, 8)) == ("Simple", 10 + 14, 140)
    assert [link.bus_bytes_per_s("all_gather", n) for n in (2, 4, 64)] == [25, 100, 100]
    assert 25 < link.bus_bytes_per_s("all_gather", 3) < 100
    own = replace(link, own_bytes_per_s=1000, own_hop_s=0)
    assert own.time_s(ring("all_gather", 800, 8, 3)) == pytest.approx(3 * (1 + 1.4))
    assert link.time_s(ring("all_reduce", 800, 1)) == 0


def test_a_link_rests_on_the_nearest_timings_and_its_range_says_so():
    links = [usual_link(catalogue.by_key(gpu)) for gpu in ("h100-sxm", "h800-sxm", "rtx-4090")]
    assert [link.basis for link in links] == ["public", "sibling", "datasheet"]
    assert links[0].spread(8) < links[1].spread(8) < links[1].spread(16) < links[2].spread(8)
    h100, h800 = (link.bus_bytes_per_s("all_reduce", 8) for link in links[:2])
    assert h800 / h100 == pytest.approx(200 / 450)


def test_the_gpus_time_is_apart_from_the_hosts():
    small, large = (
        predicted("collectives", "all_reduce", "h200-sxm", ranks=2, size_bytes=size).to_json()
        for size in (1024, 2**29)
    )
    assert 5e-6 < small["predicted_kernel_time_s"] < 8e-6 < 20e-6 < small["predicted_s"]
    assert large["predicted_kernel_time_s"] == pytest.approx(large["predicted_s"])
    assert large["predicted_bus_bytes_per_s"] == pytest.approx(315e9, rel=0.05)
    assert large["predicted_kernel_high_s"] == pytest.approx(large["predicted_high_s"])
    assert [term["origin"] for term in large["terms"]] == ["sibling"] * 2
    alone = predicted("collectives", "all_to_all", ranks=1, size_bytes=2**30).to_json()
    assert alone["predicted_kernel_time_s"] == pytest.approx(2**31 / 3e12, rel=0.15)


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public timings")
def test_the_shipped_fits_follow_the_public_timings():
    errors = [
        abs(usual_link(catalogue.by_key(gpu)).timing(call).time_s / time_s - 1)
        for gpu, call, time_s in nccl_tests.parse(PUBLIC.read_text())
    ]
    assert sum(errors) / len(errors) < 0.08


def test_timings_are_read_from_a_log_or_a_table():
    expected = [("NVIDIA H200", ("all_to_all", 1024, 2), 6.5e-6)]
    table = "My run\n\nGPU;Collective;Ranks;Size bytes;time_s\nNVIDIA H200;AllToAll;2;1024;6,5e-6"
    older = LOG.partition("\n")[2].replace("none    -1", "")
    assert nccl_tests.parse(LOG) == nccl_tests.parse(table) == expected
    assert nccl_tests.parse(older, "all_to_all") == expected
    assert nccl_tests.parse(LOG + "8 2 float none -1 1.2e+07 0 0 0")[-1].time_s == 12
    for text, cause in (
        (table.replace("6,5e-6", "nan"), "line 4: time_s"),
        ("", "no timing"),
        (LOG * 5000, "limit of 20,000 lines"),
    ):
        with pytest.raises(InputError, match=cause):
            nccl_tests.parse(text)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_the_step_through_takes_the_models_hops_to_the_right_end(name, ranks):
    states = ring_states(name, ranks)
    assert len(states) - 1 == Collective(name, 1, ranks).hops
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


def ranks_of(parent):
    """Not their sweepers, which are forks of them."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if child.cmdline()[-1:] == ["perfcore.runner.ring_rank"] else []
    return found


def test_gloo_ranks_give_checked_times_and_survive_a_death_and_a_hang(monkeypatch):
    monkeypatch.setenv("PERFCORE_RANK_LIMIT_S", "3")
    local_ring = rings.LocalRing()
    where = point("collectives", CPU, COLLECTIVES, size_bytes=1001, ranks=3)

    ranks = []

    def run(at, sending=None):
        def report(stage):
            if stage == "timing":
                children = (rank.child for rank in local_ring._ring._ranks.values())
                ranks[:] = (psutil.Process(child._process.pid) for child in children)
                if sending:
                    ranks[1].send_signal(sending)

        return local_ring.measure(at, CPU, report)

    try:
        results = run(where)
        assert [(r.variant, r.status) for r in results] == [(name, "ok") for name in COLLECTIVES]
        assert all(0 < r.time_low_s <= r.time_s and r.details["backend"] == "gloo" for r in results)
        listening = [c for rank in ranks for c in rank.net_connections()]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        results = run(where, signal.SIGKILL)
        assert all("of 3 failed: the worker was killed" in r.reason for r in results)
        assert not any(rank.is_running() for rank in ranks)

        two = replace(point("collectives", CPU, size_bytes=1), variants=("all_reduce",))
        assert run(two)[0].ok
        (result,) = run(two, signal.SIGSTOP)
        assert (result.status, "silent for 3 s" in result.reason) == ("failed", True)
        assert not any(rank.is_running() for rank in ranks)
    finally:
        local_ring.close()


@pytest.mark.long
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
@pytest.mark.long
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
