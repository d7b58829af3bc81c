"""What a run is, and naming, deleting, exporting and importing runs."""

import io
import json
import time
from dataclasses import replace

import pytest
from helpers import measured
from run_helpers import HOSTILE, SCOPE, STORED, add, run_file, run_of, timed

from perfcore.cli.main import main
from perfcore.errors import InputError
from perfcore.results import history, run_files
from perfcore.results.runs import case_of
from perfcore.results.store import RUN_GAP_S, Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path))
    return Store(tmp_path / "results.sqlite")


def sizes(store):
    return {run.id: run.size for run in history.in_store(store)}


def test_a_run_lasts_until_a_pause_a_name_or_another_process(store, monkeypatch):
    add(store, timed(1))
    add(store, timed(2))
    history.rename(store, "latest", "before")
    add(store, timed(3))
    add(Store(store.path), timed(4))
    later = time.time() + RUN_GAP_S
    monkeypatch.setattr(time, "time", lambda: later)
    add(store, timed(5))
    add(store, timed(6), versions={"torch": "2"})
    assert sizes(store) == {"1": 2, "2": 1, "3": 1, "4": 1, "5": 1, "all-1": 5}


def test_a_combined_run_leaves_out_older_code_and_says_so(store):
    add(store, timed(1, 9.0), revision="old")
    add(Store(store.path), timed(1, 2.0))
    combined = history.load(store, "all-2")
    assert [each.time_s for each in combined.measurements] == [2.0]
    assert "1 measurement of older code" in combined.notes[0]


def test_deleting_shows_at_once_in_every_process_and_a_running_job_goes_on(store):
    other = Store(store.path)
    add(store, timed(1, 1.0))
    add(other, timed(1, 2.0), timed(2))
    assert len(store.measurements(SCOPE)) == len(other.measurements(SCOPE)) == 2
    history.delete(store, history.deletable(store, ["2"]))
    assert store.measurements(SCOPE) == other.measurements(SCOPE) == {timed().key: timed(1, 1.0)}
    add(other, timed(3))
    assert sizes(store) == {"1": 1, "3": 1, "all-1": 2}


@pytest.mark.parametrize(
    "name", ["", "7", "all-1", "Latest", "h100-sxm", "TAKEN", "\x1b", "x" * 81]
)
def test_a_name_that_could_mislead_is_refused(store, name):
    add(store, timed())
    history.import_run(store, run_of(timed()), "taken")
    with pytest.raises(InputError):
        history.rename(store, "1", name)
    assert history.load(store, history.rename(store, "1", HOSTILE).name).run.id == "1"


def test_an_import_of_this_cards_own_run_is_never_live(pretend, tmp_path):
    gpu = pretend()
    measured(gpu.source, "matmul", ["torch"])
    out = tmp_path / "mine.json"
    assert main(["runs", "export", "latest", "--out", str(out)]) == 0
    assert main(["runs", "delete", "1", "--yes"]) == 0
    assert main(["runs", "import", str(out), str(out)]) == 0
    runs = history.in_store(gpu.source.store)
    assert [(run.name, run.kind) for run in runs] == [
        ("mine (3)", "imported"),
        ("mine", "imported"),
    ]
    assert runs[0].device["uuid"] == gpu.device.uuid
    assert gpu.source.measurements("matmul") == {}


@pytest.mark.parametrize("ending", ["json", "json.gz", "csv", "CSV.gz", "md"])
def test_an_export_reads_back_with_unknown_experiments_and_hostile_names(store, tmp_path, ending):
    results = [
        timed(1, 2.5e-6, throttle=["power cap", "heat"], contended=True, samples=9),
        timed(
            experiment="plugin", variant=HOSTILE, params={HOSTILE: "-x", "samples": 3, "b": True}
        ),
        timed(2, None, status="failed", reason=HOSTILE),
    ]
    history.import_run(store, run_of(*results), "mixed")
    out = tmp_path / f"a.{ending}"
    assert main(["runs", "export", "mixed", "--out", str(out)]) == 0
    for read, written in zip(run_files.read(out).measurements, results, strict=True):
        assert case_of(read) == case_of(written)
        assert replace(read, params=written.params) == written
    if ending == "csv":
        assert ",=1+1" not in out.read_text()


def test_the_shell_lists_names_and_asks_before_deleting(store, capsys, monkeypatch):
    add(store, timed())
    assert main(["runs", "name", "latest", "before"]) == 0
    assert main(["runs", "delete", "before"]) == 2
    assert "add --yes" in capsys.readouterr().err
    for answer, ids in (("n", ["1", "h100-sxm", "h200-sxm"]), ("y", ["h100-sxm", "h200-sxm"])):
        monkeypatch.setattr("sys.stdin", terminal := io.StringIO(answer))
        terminal.isatty = lambda: True
        assert main(["runs", "delete", "before"]) == 0
        capsys.readouterr()
        assert main(["runs", "--json"]) == 0
        assert [run["id"] for run in json.loads(capsys.readouterr().out)["runs"]] == ids


def test_a_bad_word_changes_nothing(store, tmp_path, capsys):
    add(store, timed())
    (good := tmp_path / "good.json").write_bytes(run_file(timed(), name="\x1b[2J\ud800"))
    assert main(["runs", "delete", "1", "h100-sxm", "--yes"]) == 2
    assert main(["runs", "import", str(good), str(STORED / "released.sqlite")]) == 2
    assert main(["runs", "import", str(good), "--name", "12"]) == 2
    assert sizes(store) == {"1": 1}
    assert main(["runs", "import", str(good)]) == main(["runs", "list"]) == 0
    assert "\x1b" not in capsys.readouterr().out
