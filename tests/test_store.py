import sqlite3
from dataclasses import replace

import pytest

from perfcore.errors import PerfcoreError
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.hardware.device import Device
from perfcore.results import recorded
from perfcore.results.store import SCHEMA_VERSION, Scope, Store, versions_key
from perfcore.results.types import Measurement, Profile

CARD = Device("cuda", "card", 1, uuid="GPU-a")
VERSIONS = {"torch": "1"}
SCOPE = Scope("matmul", "rev", "GPU-a", versions_key(VERSIONS))
RESULT = Measurement("matmul", "torch", {"m": 1, "dtype": "bf16"}, "burst", "ok", time_s=1.0)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "new folder" / "results.sqlite")


def add(store, *results):
    store.add(store.start_run(CARD, VERSIONS), "rev", results)


def test_another_process_sees_new_results(store):
    other = Store(store.path)
    assert other.measurements(SCOPE) == {}
    add(store, RESULT)
    assert other.measurements(SCOPE) == {RESULT.key: RESULT}


@pytest.mark.parametrize("field", Scope._fields)
def test_nothing_is_reused_across_cards_versions_or_code(store, field):
    add(store, RESULT)
    assert store.measurements(SCOPE._replace(**{field: "other"})) == {}


def test_the_newest_success_wins_and_a_failure_hides_none(store):
    failure = replace(RESULT, status="failed", time_s=None)
    add(store, failure, RESULT, replace(RESULT, time_s=2.0), failure)
    assert store.measurements(SCOPE)[RESULT.key].time_s == 2.0


def test_a_profile_stored_without_grids_still_opens(store):
    add(store, profile := Profile("matmul", "torch", {"m": 1}, ["kernel"]))
    with sqlite3.connect(store.path) as db:
        db.execute("UPDATE profiles SET data = json_remove(data, '$.grids')")
    assert Store(store.path).profiles(SCOPE) == {profile.key: profile}


def test_a_newer_store_is_refused_untouched(store):
    with sqlite3.connect(store.path) as db:
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    before = store.path.read_bytes()
    with pytest.raises(PerfcoreError, match="upgrade perfcore"):
        Store(store.path)
    assert store.path.read_bytes() == before


def test_a_damaged_store_is_refused_untouched(tmp_path):
    path = tmp_path / "results.sqlite"
    path.write_text("not a database" * 100)
    with pytest.raises(PerfcoreError, match="cannot open the store"):
        Store(path)
    assert path.read_text() == "not a database" * 100


def test_the_recordings_stay_under_two_megabytes():
    assert recorded.recorded_gpus() == ["h100-sxm", "h200-sxm"]
    assert sum(path.stat().st_size for path in recorded.FOLDER.rglob("*.gz")) < 2_000_000


@pytest.mark.parametrize("gpu", recorded.recorded_gpus())
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_is_recorded_alone_on_the_card_and_without_a_failure(gpu, experiment):
    results = recorded.load(gpu, experiment).measurements.values()
    assert {result.status for result in results} <= {"ok", "out_of_memory"}
    assert not any(result.contended for result in results)
    timed = {result.variant for result in results if result.ok}
    assert timed >= set(EXPERIMENTS[experiment].choose_variants())
