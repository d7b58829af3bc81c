"""Each topic's default view in the shipped recordings. `pytest -s` prints the figures."""

import re
import statistics

import pytest

from perfcore import sources
from perfcore.experiments.listing import TOPICS
from perfcore.experiments.topic import Seen

pytestmark = [
    pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"]),
    pytest.mark.parametrize("name", TOPICS),
]


def opening_rows(gpu, name, axis=""):
    source = sources.RecordedSource(gpu)
    return source.rows(TOPICS[name].opening_points(source.device, axis))


def test_every_axis_is_recorded_with_its_probes(gpu, name):
    for axis in TOPICS[name].axes:
        rows = [row for row in opening_rows(gpu, name, axis) if row.status == "ok"]
        assert rows and all(row.time_s and not row.contended for row in rows)
        assert all(p.origin == "recorded" for row in rows for p in row.priced if p.term.probe)


def test_the_median_error_away_from_the_probes_is_within_15_percent(gpu, name, request):
    if (gpu, name) == ("h200-sxm", "columnar"):
        request.applymarker(pytest.mark.xfail(reason="a miss: see docs/topics.md", strict=True))
    errors = [row.error for row in opening_rows(gpu, name) if row.time_s and not row.is_probe]
    print(f"\n{name} {gpu}: {statistics.median(errors):.1%} of {len(errors)}", end="")
    assert statistics.median(errors) <= 0.15


def test_the_effect_is_stated_from_recorded_figures(gpu, name):
    source, topic = sources.RecordedSource(gpu), TOPICS[name]
    selected, *rest = topic.opening_points(source.device)
    also = topic.also(selected)
    swept = [each for each in (selected, *rest) if each not in also]
    rows = (source.rows(points) for points in ([selected], swept, also))
    takeaway = topic.takeaway(Seen.of(*rows, next(iter(topic.axes)), "recorded"))
    print(f"\n{name} {gpu}: {takeaway}", end="")
    if name == "collectives":  # the recorded machines had one GPU each
        assert takeaway.startswith("With one rank nothing crosses a link")
    else:
        assert re.match(r"Recorded: .*\d", takeaway) and "Predicted" not in takeaway
