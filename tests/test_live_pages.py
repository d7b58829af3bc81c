"""Pages that measure, on a pretend GPU and on the real card."""

import pytest
from helpers import finish, point, settle
from page_helpers import charts, visit

from perfcore import sources
from perfcore.hardware import local
from perfcore.health import run
from perfcore.health.report import single


def test_the_health_button_finds_the_card_sound(source):
    app = visit("health")
    app.button("check").click().run()
    assert run.latest(source).finished.wait(120)
    (judged,) = (report := single(run.latest(source).evidence)).devices
    assert report.unfinished is None and len(app.run().get("download_button")) == 2
    assert all(line.measurement.status in ("ok", "unsupported") for line in judged.card.timings)
    if source.device.uuid != "GPU-pretend":
        assert all(each.state.power_w for each in judged.evidence.rounds)
        wanted = "sound" if judged.card.reference else "cannot_tell"
        assert report.verdict.status == wanted, report.verdict.reasons


def test_two_viewers_at_once_each_get_their_own_points(source):
    sweep = {"axis": "m", "m": 512, "start": 512, "stop": 2048, "step": 512, "variants": "torch"}
    apps = {k: visit("matmul", unfold=False, **sweep, n=1024, k=k) for k in (1000, 3000)}
    for k, app in apps.items():
        settle(app)
        points = [point("matmul", source.device, ["torch"], m=m, n=1024, k=k) for m in (512, 2048)]
        assert all(row.time_s and not row.contended for row in source.rows(points))
        (data,) = charts(app).values()
        assert set(data[data.kind == "measured"].x) >= {512, 1024, 1536, 2048}


@pytest.mark.gpu
@pytest.mark.alone
def test_a_point_that_really_runs_out_of_memory_costs_that_variant_only():
    """It is a twentieth too large, which is near enough to be tried."""
    source = sources.live(local.find())
    seq = int((1.05 * source.device.memory_bytes / (2 * 64 * 2)) ** 0.5) // 64 * 64
    given = {"batch": 4, "heads": 16, "kv_heads": 16, "seq": seq, "head_dim": 16}
    points = [point("attention", source.device, ["naive", "flash"], **given)]
    finish(source.measure("test", source.rows(points)))
    naive, flash = source.rows(points)
    assert (naive.status, naive.measurement.timing) == ("out_of_memory", "graph")
    app = visit("attention", **given, variants="naive,flash")
    assert flash.time_s and "memory" in app.metric[0].value.lower()
