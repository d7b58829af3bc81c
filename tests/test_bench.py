"""The benchmark's arithmetic and output, with times that the tests make up."""

import csv
import json
from dataclasses import replace
from functools import partial

import pytest

from perfcore import sources
from perfcore.analysis import bench
from perfcore.cli.main import main
from perfcore.hardware import catalogue, local
from perfcore.results.types import Measurement
from perfcore.runner.queue import Queue

TIMES_S = {"torch": [8, 8], "int8": [2, 8], "int4": [4, 4]}  # at two cases
TIMES_S |= {"torch_int4": [4, 16], "graph": [0.005, 0.01]}


def pretend(monkeypatch, gpu="h100-sxm", **changes):
    """A card whose worker answers with TIMES_S. `changes` alter int8's last result."""
    card = catalogue.by_key(gpu).as_device()
    card = replace(card, name="NVIDIA H100 80GB HBM3") if gpu == "h100-sxm" else card
    monkeypatch.setitem(bench.GROUPS, "linear", bench.GROUPS["linear"]._replace(cases=2))
    answered = []

    def answer(self, lane, job, point):
        answered.append(point)
        last = len(answered) > 1
        return [
            Measurement(
                point.experiment,
                variant,
                point.params,
                point.load,
                **(
                    {"status": "ok", "time_s": TIMES_S[variant][last]}
                    | (changes if last and variant == "int8" else {})
                ),
            )
            for variant in point.variants
        ]

    monkeypatch.setattr(local, "gpus", lambda: (card,))
    monkeypatch.setattr(Queue, "_run", answer)


def all_rows_of(capsys, group="linear"):
    assert main(["bench", group, "--seed", "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["rows"]


def rows_of(capsys):
    return all_rows_of(capsys)[:2]


@pytest.mark.parametrize("name", bench.GROUPS)
def test_every_case_can_run_on_hopper(name):
    source = sources.predicted("h100-sxm")
    rows = source.predict(bench.GROUPS[name].points(source.device, 1), to_measure=True)
    assert {(row.status, row.case.params["dtype"]) for row in rows} == {("ok", "bf16")}


def test_a_target_is_judged_on_the_geometric_mean(monkeypatch, capsys):
    pretend(monkeypatch)
    int8, int4 = rows_of(capsys)
    assert (int8["speedup"], int8["lowest"], int8["highest"]) == pytest.approx((2, 1, 4))
    assert (int8["met"], int4["met"]) == (True, False)


def test_the_fastest_library_is_chosen_at_each_case(monkeypatch, capsys):
    pretend(monkeypatch)
    rows = {(row["ours"], row["peer"]): row for row in all_rows_of(capsys)}
    cases = rows["int4", bench.FASTEST]["cases"]
    assert [(case["peer_s"], case["speedup"]) for case in cases] == [(4, 1), (8, 2)]


def test_the_decoder_is_set_against_the_datasheets_bandwidth(monkeypatch, capsys):
    pretend(monkeypatch)
    (row,) = all_rows_of(capsys, "decoder")
    for case, time_s in zip(row["cases"], TIMES_S["graph"], strict=True):
        read_bytes = 15.01e9 + 131_072 * case["params"]["context"]  # no embedding table
        assert case["speedup"] == pytest.approx(read_bytes / 3.35e12 / time_s, rel=0.005)
    assert (row["target"], row["met"]) == (0.8, False)


def test_one_slow_case_misses_a_target_for_the_lowest(monkeypatch, capsys):
    pretend(monkeypatch)
    pairings = [bench.Pairing("int8", "torch", 1.6, lowest) for lowest in (1.0, 1.1)]
    monkeypatch.setitem(bench.GROUPS, "linear", bench.GROUPS["linear"]._replace(pairings=pairings))
    assert [row["met"] for row in rows_of(capsys)] == [True, False]


@pytest.mark.parametrize("name", bench.GROUPS)
def test_a_seed_gives_the_same_cases_and_another_gives_fresh_ones(name):
    points = partial(bench.GROUPS[name].points, sources.predicted("h100-sxm").device)
    assert points(1) == points(1) != points(2)


def test_the_table_names_a_miss_and_the_file_has_every_case(monkeypatch, capsys, tmp_path):
    pretend(monkeypatch)
    assert main(["bench", "LINEAR", "--seed", "1", "--out", str(tmp_path / "bench.csv")]) == 0
    printed = capsys.readouterr().out
    assert "1.60× met" in printed and "3.00× MISSED" in printed
    lines = csv.DictReader((tmp_path / "bench.csv").read_text("utf-8-sig").splitlines())
    assert [float(line["speedup"]) for line in lines][:4] == [4, 1, 2, 2]


def test_a_failed_case_leaves_no_mean(monkeypatch, capsys):
    pretend(monkeypatch, status="wrong_result", reason="far off", time_s=None)
    int8, int4 = rows_of(capsys)
    assert (int8["speedup"], int8["met"], int4["met"]) == (None, None, False)
    assert int8["cases"][1]["reason"] == "int8: far off"


@pytest.mark.parametrize("setting", [{"contended": True}, {"gpu": "a100-sxm-40gb"}])
def test_a_shared_card_or_another_one_is_not_judged(monkeypatch, capsys, setting):
    pretend(monkeypatch, **setting)
    int8, _ = rows_of(capsys)
    assert (int8["speedup"], int8["met"]) == (pytest.approx(2), None)


@pytest.mark.parametrize(
    ("words", "cause"), [(["fast"], "no group 'fast'"), (["--device", "cpu"], "need an NVIDIA GPU")]
)
def test_bad_input_gets_one_line(capsys, words, cause):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
