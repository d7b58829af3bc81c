"""Running on some of a card's SMs: the parameter, the prediction, and the green context."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from page_helpers import charts, press, text, visit

import perfcore
from perfcore import sources
from perfcore.cli import jobs
from perfcore.errors import InputError
from perfcore.experiments.matmul import MATMUL, fewer_sms_preset
from perfcore.experiments.sms import partition_sizes
from perfcore.hardware import driver, local
from perfcore.measure import green_context
from perfcore.results import run_files
from perfcore.results.compare import Comparison
from perfcore.results.types import Point
from perfcore.runner.uploads import declared_parameters
from perfcore.workloads.base import UnsupportedError

H100 = sources.RecordedSource("h100-sxm")
FIXED = "triton_128x256"


def square(source, size, variant=FIXED, load="burst", **given):
    params = MATMUL.resolve(dict.fromkeys("mnk", size) | given, source.device)
    return source.rows([Point("matmul", params, (variant,), load)])[0]


@pytest.mark.parametrize("sms", [0, 132, "all", ""])
def test_all_sms_are_the_point_that_was_recorded_without_the_parameter(sms):
    row = square(H100, 4096, "torch", sms=sms)
    assert row.source == "recorded" and row.card is H100.card()
    assert list(row.to_json()["params"]) == ["m", "n", "k", "dtype", "layout"]


def test_more_sms_than_the_device_has_are_refused():
    for device, sms in ((H100.device, 133), (local.cpu(), 8)):
        with pytest.raises(InputError, match=f"sms is {sms}"):
            MATMUL.resolve({"sms": sms}, device)


@pytest.mark.parametrize(("sms", "last_in_one_wave"), [(32, 1024), (72, 1536), (104, 1792)])
def test_the_cliff_is_where_the_tiles_outnumber_the_sms(sms, last_in_one_wave):
    def step(**given):
        before, after = (square(H100, last_in_one_wave + more, **given) for more in (0, 64))
        return after.predicted_s / before.predicted_s

    assert step(sms=sms) > 1.6 > 1.15 > step()


def test_the_roofline_has_the_peak_of_those_sms_and_the_whole_bandwidth():
    row = square(H100, 8192, "torch", sms=33)
    assert row.source == "predicted"
    assert row.roofline_s == pytest.approx(2 * 8192**3 / (989.4e12 / 4), rel=1e-3)
    assert row.card.sheet.bandwidth_bytes_per_s == H100.sheet.bandwidth_bytes_per_s


def test_half_a_card_stays_under_the_power_limit():
    def slowdown(**given):
        loads = (square(H100, 8192, "torch", load, **given) for load in ("sustained", "burst"))
        return next(loads).predicted_s / next(loads).predicted_s

    assert slowdown(sms=64) == 1 and slowdown() > 1.1


def test_each_architecture_has_its_own_partitions():
    sizes = {gpu: partition_sizes(sources.predicted(gpu).device) for gpu in ("t4", "a100-sxm-40gb")}
    assert sizes == {"t4": range(2, 40, 2), "a100-sxm-40gb": range(4, 108, 2)}
    assert [*partition_sizes(H100.device)][-2:] == [120, 128]


def test_what_no_green_context_can_do_is_predicted_and_not_measured(pretend, monkeypatch):
    source = pretend().source
    assert square(source, 2048, sms=104).measurable
    odd = square(source, 2048, sms=108)
    assert odd.status == "unsupported" and odd.predicted_s and not odd.measurable
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 4))
    assert "12.8" in square(source, 2048, sms=104).reason and square(source, 2048).measurable


@pytest.mark.parametrize("ending", ["json", "csv"])
def test_a_run_on_fewer_sms_is_never_compared_with_the_whole_card(pretend, tmp_path, ending):
    pretend()
    mixed, whole = (perfcore.run("matmul", variants="torch", sms=sms) for sms in ([0, 64], 0))
    assert mixed.chart("time") and "sms" not in mixed.to_dict()["rows"][0]["params"]
    runs = []
    for name, rows in (("mixed", mixed), ("whole", whole)):
        path = tmp_path / f"{name}.{ending}"
        path.write_text(
            rows.to_frame().to_csv(index=False) if ending == "csv" else json.dumps(rows.to_dict())
        )
        runs.append(run_files.read(path, declared_parameters()))
    sides = {pair.params.get("sms"): set(pair.sides) for pair in Comparison(*runs).pairs}
    assert sides == {None: {"A", "B"}, 64: {"A"}}


def test_the_slider_moves_the_wave_boundaries_of_a_recording():
    def first_boundary(app):
        marks = charts(app)["Arithmetic rate"]
        assert set(marks.x[marks.kind == "predicted"]) == set(range(1024, 3073, 64))
        assert not (marks.kind == "ring").any()  # no misaligned size
        return marks.x[marks.kind == "boundary"].min()

    app = press(visit("matmul", unfold=False, source="recorded-h100-sxm"), "Fewer SMs")
    assert first_boundary(app) == 1793 and "from the datasheet, on 104 SMs" in text(app)
    fewer = fewer_sms_preset(H100.device) | {"sms": 72}
    assert first_boundary(visit("matmul", source="recorded-h100-sxm", **fewer)) == 1537


def test_the_overviews_roofs_follow_the_slider():
    def peaks(**given):
        app = visit("overview", unfold=False, source="recorded-h100-sxm", **given)
        (marks,) = charts(app).values()
        roofs = marks.query("group == 'bf16'")
        return roofs.groupby("kind").y.max().to_dict(), set(marks.kind)

    (whole, _), (half, kinds) = peaks(), peaks(sms=66)
    assert half["roofline"] == pytest.approx(whole["roofline"] / 2)
    assert half["ceiling"] == pytest.approx(whole["ceiling"] / 2)
    assert "measured" not in kinds  # the whole card's results would lie above these roofs


@pytest.mark.parametrize(("granted", "runs"), [(120, True), (114, False), (None, False)])
def test_only_the_sms_that_were_asked_for_will_do(monkeypatch, granted, runs):
    def create(*, num_sms, device_id):  # by keyword, as torch 2.13 insists
        if granted is None:
            raise RuntimeError("cuda driver too old to use green context!")
        return SimpleNamespace(Stream=lambda: "green")

    seen = []
    green_context._partition.cache_clear()
    monkeypatch.setattr(torch.cuda.green_contexts.GreenContext, "create", create)
    monkeypatch.setattr(green_context, "_granted_sms", lambda stream: granted)
    monkeypatch.setattr(green_context, "_size_cublas_for", lambda sms, device: seen.append(sms))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextmanager(lambda s: (yield seen.append(s))))
    failure = ZeroDivisionError if runs else UnsupportedError
    with pytest.raises(failure), green_context.on_sms(120, H100.device):
        raise ZeroDivisionError
    green_context._partition.cache_clear()
    assert seen == ([120, "green", 0] if runs else [])


@pytest.mark.gpu
@pytest.mark.alone
def test_the_measured_cliff_moves_with_the_sms_and_the_whole_card_comes_back():
    source = sources.live(local.find())
    jobs.measure_ceilings(source, quiet=True)

    def measured(size, variant=FIXED, **given):
        row = square(source, size, variant, **given)
        point = Point("matmul", row.case.params, (variant,))
        (row,), _ = jobs.measure(source, [point], "matmul", True, None)
        assert row.status == "ok", row.reason
        return row

    whole = measured(4096, "torch")
    for sms, size in ((32, 1024), (72, 1536)):
        if sms < source.device.sm_count:
            before, after = measured(size, sms=sms), measured(size + 64, sms=sms)
            assert after.time_s > 1.5 * before.time_s
            assert max(before.error, after.error) < 0.1
    slowdown = measured(4096, "torch", sms=32).time_s / whole.time_s
    assert slowdown == pytest.approx(source.device.sm_count / 32, rel=0.25)
    assert measured(4096, "torch").time_s == pytest.approx(whole.time_s, rel=0.1)
