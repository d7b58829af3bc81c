"""Each topic's default view in the shipped recordings. `pytest -s` prints the figures."""

import statistics

import pytest
from topic_helpers import awaits_recording, takeaway

from perfcore import sources
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.sweeps import opening_points
from perfcore.findings import words

# From shapes, on any source.
COMPUTED = ("longest sequence", "scores", "transposes", "occupancy")
TOPICS = {name: each for name, each in EXPERIMENTS.items() if each.page and each.recorded}

pytestmark = [
    pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"]),
    pytest.mark.parametrize("name", TOPICS),
]


@pytest.fixture(autouse=True)
def is_recorded(gpu, name):
    if awaits_recording(gpu, name):
        pytest.skip("not recorded on this card")


def opening_rows(gpu, name, axis=""):
    source = sources.RecordedSource(gpu)
    rows = source.rows(opening_points(TOPICS[name], source.device, axis))
    return [row for row in rows if not awaits_recording(gpu, name, row.variant)]


def test_every_axis_is_recorded_with_its_probes(gpu, name):
    for axis in TOPICS[name].axes:
        rows = [row for row in opening_rows(gpu, name, axis) if row.status == "ok"]
        assert rows and all(row.time_s and not row.contended for row in rows)
        assert all(p.origin == "recorded" for row in rows for p in row.priced if p.term.probe)


def test_the_median_error_away_from_the_probes_is_within_15_percent(gpu, name, request):
    if (gpu, name) == ("h200-sxm", "columnar"):
        request.applymarker(
            pytest.mark.xfail(reason="a miss: see docs/method/accuracy.md", strict=True)
        )
    errors = [row.error for row in opening_rows(gpu, name) if row.time_s and not row.is_probe]
    print(f"\n{name} {gpu}: {statistics.median(errors):.1%} of {len(errors)}", end="")
    assert statistics.median(errors) <= 0.15


def test_the_effect_is_stated_from_recorded_figures(gpu, name):
    found = takeaway(sources.RecordedSource(gpu), name)
    print(f"\n{name} {gpu}: {words(*found)}", end="")
    if name == "collectives":  # the recorded machines had one GPU each
        assert [each.cause for each in found] == ["one rank"]
    elif name == "linear" and awaits_recording(gpu, name, "int4"):
        assert {each.origin for each in found} <= {"recorded", "predicted"} and found
    else:
        assert {each.origin for each in found if each.cause not in COMPUTED} == {"recorded"}
