import csv
import json
import os
import subprocess
import sys

import pytest
from run_helpers import run_file, run_of, timed

from perfcore.cli.main import main
from perfcore.results import compare_findings, history
from perfcore.results.compare import Comparison, mean_change
from perfcore.results.compare_lines import lines

FAILED = timed(time_s=None, status="failed", reason="an assert")
WRONG = timed(time_s=None, status="wrong_result")


def slower(time_s, **changes):
    return timed(1, time_s, **changes)


@pytest.mark.parametrize(
    ("a", "b", "verdict", "outcome"),
    [
        ([timed()], [slower(1.015)], "within_noise", "passed"),
        ([timed()], [slower(1.05)], "slower", "passed"),
        ([timed()], [slower(1.06)], "slower", "regressed"),
        ([slower(1.06)], [timed()], "faster", "passed"),
        ([timed()], [slower(1.04, throttle=["power cap"])], "within_noise", "passed"),
        ([timed()], [slower(1.3, throttle=["power cap"])], "slower", "regressed"),
        ([timed()], [slower(1.08, timing="eager")], "within_noise", "passed"),
        ([timed()], [slower(1.2, timing="host")], "within_noise", "passed"),
        ([timed()], [slower(1.1, time_low_s=1.0, time_high_s=1.2)], "within_noise", "passed"),
        ([slower(t) for t in (0.8, 1, 1.2)], [slower(1.15)], "within_noise", "passed"),
        ([timed()], [slower(t) for t in (1, 1, 1, 1, 9)], "within_noise", "passed"),
        ([timed()], [slower(3, contended=True)], "contended", "inconclusive"),
        ([slower(3, contended=True)], [slower(2)], "contended", "inconclusive"),
        ([timed()], [timed(), slower(3, contended=True), FAILED], "within_noise", "passed"),
        ([timed()], [FAILED], "broken", "regressed"),
        ([timed()], [WRONG, timed()], "broken", "regressed"),
        ([FAILED], [timed()], "fixed", "inconclusive"),
        ([FAILED], [FAILED], "untimed", "inconclusive"),
        ([timed()], [timed(load="sustained")], "only_in_a", "inconclusive"),
    ],
)
def test_verdicts(a, b, verdict, outcome):
    comparison = Comparison(run_of(*a), run_of(*b))
    assert (comparison.pairs[0].verdict, comparison.outcome()) == (verdict, outcome)


def test_noise_by_hand():
    a = timed(time_low_s=0.985, time_high_s=1.015, samples=9)  # 3% × 3 / 3
    b = slower(2, time_low_s=1.92, time_high_s=2.08, samples=36)  # 8% × 3 / 6
    (pair,) = Comparison(run_of(a), run_of(b)).pairs
    assert (pair.change, pair.noise) == (1, pytest.approx(0.05))


def test_the_mean_is_geometric_and_leaves_out_contended_cases():
    a, b = map(timed, (1, 2, 3)), (timed(1, 2), timed(2, 0.5), timed(3, 9, contended=True))
    assert mean_change(Comparison(run_of(*a), run_of(*b)).pairs) == pytest.approx(0)


@pytest.mark.parametrize(
    ("b", "cause"),
    [
        (timed(experiment="mine"), ("matmul", "mine")),
        (timed(2), ("1", "2")),
        (timed(params={"m": 1, "notes": "x"}), ("m", "m notes")),
    ],
)
def test_nothing_in_common_names_what_differs(b, cause):
    finding = compare_findings.headline(Comparison(run_of(timed()), run_of(b)))
    assert (finding.cause, finding.figures["a"], finding.figures["b"]) == ("nothing shared", *cause)


@pytest.mark.parametrize("time_s", [0.79, 0.7999, 0.81, 1.24, 1.2501])
def test_a_change_is_judged_only_if_it_exceeds_the_noise_beside_it(time_s):
    (pair,) = Comparison(run_of(timed(timing="host")), run_of(slower(time_s))).pairs
    cells = compare_findings.cells(pair)
    change, noise = (abs(float(cells[name].removesuffix("%"))) for name in ("change", "noise"))
    assert change <= noise if pair.verdict == "within_noise" else change >= noise
    assert (abs(pair.change) > pair.change_noise) == (pair.verdict != "within_noise")


def test_the_h200_copies_faster_and_the_square_sweep_is_found():
    comparison = Comparison(history.recording("h100-sxm"), history.recording("h200-sxm"))
    (copy,) = (p for p in comparison.by_experiment["ceilings"] if p.case.variant == "copy")
    assert (copy.verdict, copy.change) == ("faster", pytest.approx(3.35 / 4.8 - 1, abs=0.03))
    torch = [pair for pair in comparison.by_experiment["matmul"] if pair.case.variant == "torch"]
    assert lines(torch)[0].label == "m = n = k at dtype=bf16 layout=nt"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path / "home"))
    (tmp_path / "a.json").write_bytes(run_file(timed(1), timed(2)))
    (tmp_path / "b.json").write_bytes(run_file(timed(1, 1.1)))
    (tmp_path / "c.json").write_bytes(run_file(timed(3)))
    return tmp_path


def status(words):
    try:
        return main(["compare", *words.split()])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("a.json a.json", 0),
        ("a.json b.json", 3),
        ("b.json a.json", 0),
        ("a.json b.json --threshold 15%", 0),
        ("a.json b.json --noise 12", 0),
        ("a.json b.json --threshold 15 --strict", 4),
        ("a.json c.json", 4),
        ("a.json missing.json", 2),
        ("a.json nameless", 2),
        ("a.json b.json --threshold nan", 2),
        ("a.json b.json --experiments matmull", 2),
        ("a.json b.json --out nowhere/x.json", 2),
        ("a.json b.json --out /dev/full", 1),
    ],
)
def test_exit_status(files, words, expected):
    assert status(words) == expected


def test_json_and_out_give_the_same_rows_and_files_need_no_store(files, capsys):
    assert status("a.json b.json --json --out changes.csv") == 3
    document = json.loads(capsys.readouterr().out)
    assert (document["outcome"], document["regressions"]) == ("regressed", 1)
    assert (document["a"]["name"], document["counts"]["only_in_a"]) == ("a.json", 1)
    rows = csv.DictReader((files / "changes.csv").read_text().splitlines())
    assert [row["verdict"] for row in rows] == [row["verdict"] for row in document["rows"]]
    assert not (files / "home").exists()


def test_a_stored_run_is_found_by_name_or_id(files, capsys):
    assert main(["runs", "import", "a.json", "--name", "Before"]) == 0
    assert status("before b.json") == status("1 b.json") == 3
    assert "A: run 1, Before (imported)" in capsys.readouterr().out


def test_a_closed_pipe_does_not_turn_a_regression_into_a_pass(files):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "perfcore", "compare", "a.json", "b.json"]
    assert subprocess.run(command, stdout=writing).returncode == 3
    os.close(writing)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_repeat_on_the_card_is_within_noise(files, capsys):
    for name in ("a.json", "b.json"):
        assert main(["run", "matmul", "m=512:4096:256", "--variants", "torch", "--out", name]) == 0
    capsys.readouterr()
    code, printed = status("a.json b.json --json"), capsys.readouterr().out
    assert code == 0 and json.loads(printed)["counts"]["within_noise"] >= 14, printed


@pytest.mark.parametrize(
    ("timings", "note"),
    [
        (("graph", "graph"), []),
        (("graph", "eager"), [("some on the host", 1)]),
        (("host", "eager"), [("all on the host", 2)]),
    ],
)
def test_slower_cases_that_time_the_host_are_pointed_out(timings, note):
    a, b = (
        run_of(*(timed(m, time_s, timing=t) for m, t in enumerate(timings)))
        for time_s in (1.0, 2.0)
    )
    findings = compare_findings.notes(Comparison(a, b))
    assert [(each.cause, each.figures["cases"]) for each in findings if each.text] == note


@pytest.mark.parametrize("experiment", ["fusion", "a_plugin"])
@pytest.mark.parametrize("place", [0, 3, 7, 99])
@pytest.mark.parametrize(
    "notes", [(None, ["", "#2 is odd"]), (None, ["ok", "odd"]), (["old", ""], ["", "new"])]
)
@pytest.mark.parametrize("reordered", [False, True])
def test_a_column_added_by_hand_hides_no_regression(files, experiment, place, notes, reordered):
    header = ["experiment", "variant", "op", "elements", "dtype", "width", "status", "reason"]
    for name, time_s, added in zip(("a.csv", "b.csv"), (1.01, 2.01), notes, strict=True):
        rows = [[*header, "time_s"]]
        rows += [
            [experiment, "eager", "gelu", elements, "bf16", 8, "ok", "", own_s]
            for elements, own_s in ((1, 1.01), (2, time_s))
        ]
        rows = [row[::-1] if reordered else row for row in rows]
        for row, note in zip(rows, ["notes", *added] if added else (), strict=False):
            row.insert(place, note)
        (files / name).write_text("\n".join(",".join(map(str, row)) for row in rows))
    assert status("a.csv b.csv") == 3
