"""Files as they were once written must go on opening whole. Add to `stored/`; change nothing there.

Those named `released` were written by commit fd9ddc9.
"""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from run_helpers import STORED, add, timed

from perfcore.results import calibrations, history, recorded, run_files
from perfcore.results.store import Scope, Store
from perfcore.results.types import Measurement, Profile


def opened(name, folder):
    return Store(shutil.copy(STORED / name, folder / "results.sqlite"))


def query(store, statement):
    with closing(sqlite3.connect(store.path)) as db:
        return db.execute(statement).fetchall()


def test_the_released_store_opens_whole_and_unchanged(tmp_path):
    store = opened("released.sqlite", tmp_path)
    runs = history.in_store(store)
    assert [run.size for run in runs] == [4, 4, 2, 2, 2, 6, 20]
    everything = history.load(store, "all-1")
    written = query(store, "SELECT data FROM measurements")
    assert everything.measurements == [Measurement(**json.loads(data)) for (data,) in written]
    *scope, data = query(
        store,
        "SELECT experiment, revision, device_uuid, versions, data "
        "FROM profiles JOIN runs ON runs.id = run_id",
    )[-1]
    assert Profile(**json.loads(data)) in store.profiles(Scope(*scope)).values()
    assert len(store.measurements(Scope(*scope))) == len(everything.profiles) == 4
    assert store.path.read_bytes() == (STORED / "released.sqlite").read_bytes()


def test_a_store_with_names_and_an_import_opens_whole(tmp_path):
    store = opened("labelled.sqlite", tmp_path)
    named = [(run.name, run.kind, run.size) for run in history.in_store(store) if run.name]
    assert named == [("their H200", "imported", 8), ("before the upgrade", "stored", 2)]
    original = run_files.read(STORED / "released-gpu-run.json.gz")
    assert history.load(store, "their h200").measurements == original.measurements


def test_todays_store_keeps_the_released_tables(tmp_path):
    add(store := Store(tmp_path / "new.sqlite"), timed())
    history.rename(store, "1", "named")
    released = opened("released.sqlite", tmp_path)
    for statement in (
        "PRAGMA user_version",
        "SELECT sql FROM sqlite_master WHERE name != 'labels'",
    ):
        assert query(store, statement) == query(released, statement)


@pytest.mark.parametrize("name", ["released-run.json", "released-gpu-run.json.gz"])
def test_a_released_run_file_opens_whole(name):
    data = (STORED / name).read_bytes()
    document = json.loads(gzip.decompress(data) if name.endswith("gz") else data)
    contents = run_files.parse(data, name)
    assert (contents.run.device, contents.run.versions) == (
        document["device"],
        document["versions"],
    )
    for row, read in zip(document["rows"], contents.rows(), strict=True):
        assert "grids" not in row
        assert all(
            read[key] == row[key] for key in read.keys() & row.keys() if row[key] is not None
        )
    timed_rows = [row for row in document["rows"] if row["time_s"]]
    assert len(recorded._recording(document).measurements) == len(timed_rows) > 0


@pytest.mark.parametrize(
    ("name", "rows", "first_s"),
    [
        ("released-run.csv", 6, pytest.approx(67.7e-6, rel=1e-3)),
        ("released-run.md", 4, 1.60682e-05),
        ("exported-run.json", 4, pytest.approx(64.3e-6, rel=1e-3)),
    ],
)
def test_the_other_run_files_open_whole(name, rows, first_s):
    contents = run_files.read(STORED / name)
    assert (len(contents.measurements), contents.measurements[0].time_s) == (rows, first_s)
    assert contents.run.versions == {"torch": "2.13.0+cpu", "triton": "3.7.1"}
    assert contents.run.device_name.startswith("Intel") and contents.run.perfcore_version == "0.1.0"


def test_a_calibration_file_opens_whole():
    written = json.loads((STORED / "calibration.json").read_text())
    read = json.loads(calibrations.read(STORED / "calibration.json").to_json())
    assert {name: read[name] for name in written} == written
