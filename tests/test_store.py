import sqlite3
from dataclasses import replace

import pytest
from run_helpers import SCOPE, add
from topic_helpers import awaits_recording

from perfcore.experiments.registry import EXPERIMENTS
from perfcore.results import recorded
from perfcore.results.store import Scope, Store
from perfcore.results.types import Measurement, Profile

RESULT = Measurement("matmul", "torch", {"m": 1, "dtype": "bf16"}, "burst", "ok", time_s=1.0)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "new folder" / "results.sqlite")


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


def test_a_limit_on_reads_gives_the_newest_cases_and_deletes_none(store):
    store.most_cases = 2
    for m in (1, 2, 1, 3):
        add(store, replace(RESULT, params={"m": m}))
        held = store.measurements(SCOPE)
    assert [result.params["m"] for result in held.values()] == [1, 3]
    assert len(Store(store.path).measurements(SCOPE)) == 3


def test_a_profile_stored_without_grids_still_opens(store):
    add(store, profile := Profile("matmul", "torch", {"m": 1}, ["kernel"]))
    with sqlite3.connect(store.path) as db:
        db.execute("UPDATE profiles SET data = json_remove(data, '$.grids')")
    assert Store(store.path).profiles(SCOPE) == {profile.key: profile}


def test_fields_from_a_later_version_are_ignored(store):
    add(store, RESULT)
    with sqlite3.connect(store.path) as db:
        db.execute("UPDATE measurements SET data = json_set(data, '$.joules', 3)")
    assert store.measurements(SCOPE) == {RESULT.key: RESULT}
    assert store.notice is None


def test_the_recordings_stay_under_two_megabytes():
    assert recorded.recorded_gpus() == ["h100-sxm", "h200-sxm"]
    assert sum(path.stat().st_size for path in recorded.FOLDER.rglob("*.gz")) < 2_000_000


@pytest.mark.parametrize("gpu", recorded.recorded_gpus())
@pytest.mark.parametrize(
    "experiment", [name for name, each in EXPERIMENTS.items() if each.recorded]
)
def test_every_experiment_is_recorded_alone_on_the_card_and_without_a_failure(gpu, experiment):
    if awaits_recording(gpu, experiment):
        pytest.skip("not recorded on this card")
    results = recorded.load(gpu, experiment).measurements.values()
    assert {result.status for result in results} <= {"ok", "out_of_memory"}
    assert not any(result.contended for result in results)
    timed = {result.variant for result in results if result.ok}
    usual = EXPERIMENTS[experiment].opening_variants(recorded.load(gpu, experiment).device)
    assert all(name in timed or awaits_recording(gpu, experiment, name) for name in usual)
