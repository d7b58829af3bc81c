"""The health report's verdicts, its files, its command and its page."""

import json
import re
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from page_helpers import press, text, visit

from perfcore import sources
from perfcore.cli.main import main
from perfcore.hardware import catalogue, condition, nvml, telemetry
from perfcore.hardware.condition import Condition
from perfcore.hardware.modes import Modes
from perfcore.hardware.telemetry import GpuProcess, Telemetry
from perfcore.health import doctor, html, plan, run
from perfcore.health.check import answer
from perfcore.health.evidence import Round, from_recording
from perfcore.health.report import merged, single
from perfcore.results import calibrations
from perfcore.results.recorded import recorded_gpus
from perfcore.results.types import Measurement
from perfcore.ui import health_views

REFERENCE_DATA = Path(__file__).parents[2] / "shared" / "data" / "measured"
HEALTHY = Condition(700, 700, 89, True, 0, 0, 0, 0, None, False, False, 5, 5, 16, 16, False)
LOADED = Telemetry(1440, 1980, 2619, 698, 700, 62, 2 * 10**9, ("power cap",), ())
HOSTILE = '<img src=x onerror="alert(1)">{0}`</code></title><script>'


def card(slow=lambda m: 1, change=lambda m: {}, gpu="h100-sxm", **fields):
    """A live card at the share of the recorded card's speed that `slow` gives."""

    def altered(m):
        return replace(m, **{"time_s": m.time_s / slow(m)} | change(m))

    found = from_recording(gpu)
    rounds = [Round(altered(found.rounds[0].measurement), LOADED)] * 6
    live = {"source": "live", "host": "box", "condition": HEALTHY, "nvml_silence": None}
    timed = {"bursts": list(map(altered, found.bursts)), "rounds": rounds}
    return replace(found, **live | timed | fields)


def statuses(report):
    return {check.subject: check.status for check in report.devices[0].checks}


def causes(report):
    return [ground.cause for ground in report.verdict.grounds]


def failing(variant, status="failed"):
    lost = {"status": status, "reason": "boom", "time_s": None}
    return lambda m: lost if m.variant == variant else {}


@pytest.mark.parametrize("gpu", recorded_gpus())
def test_a_recording_holds_every_point_and_is_sound(gpu):
    found = from_recording(gpu)
    assert len(found.bursts) == sum(len(point.variants) for point in plan.bursts(found.device))
    assert found.rounds[0].measurement.params == plan.soak(found.device)[0].params
    report = single(found)
    assert report.devices[0].card.power_cap != "not_reached"
    assert report.verdict.status == "sound" and causes(report)[-1] == "not_judged"
    assert "Sound, as recorded" in html.document(report) and "Measured" not in html.details(report)


@pytest.mark.parametrize("gpu", recorded_gpus())
def test_other_runs_on_healthy_cards_are_sound(gpu):
    probes = calibrations.shipped(gpu).probes
    again = {
        (p["variant"], p["load"]): p["time_s"] for p in probes if p["experiment"] == "ceilings"
    }
    repeat = card(change=lambda m: {"time_s": again.get((m.variant, m.load), m.time_s)}, gpu=gpu)
    assert single(repeat).verdict.status == "sound"


@pytest.mark.skipif(not REFERENCE_DATA.is_dir(), reason="needs the reference data")
@pytest.mark.parametrize("gpu", recorded_gpus())
def test_independent_timings_of_healthy_cards_are_sound(gpu):
    theirs = json.loads((REFERENCE_DATA / f"{gpu[:4]}.json").read_text())["ceilings"]
    settled = [each["tflops"] for each in theirs["sustained"] if each["t_s"] > 1]
    flops = 2 * 8192**3
    times_s = {(d, "burst"): flops / theirs[d] / 1e12 for d in ("fp32", "tf32", "bf16", "fp8")}
    times_s["bf16", "sustained"] = flops / (sum(settled) / len(settled)) / 1e12
    times_s["copy", "burst"] = (
        next(c["cold_us"] for c in theirs["copy"] if c["bytes"] == 2**31) / 1e6
    )
    other = card(change=lambda m: {"time_s": times_s.get((m.variant, m.load), m.time_s)}, gpu=gpu)
    assert single(other).verdict.status == "sound"


@pytest.mark.parametrize(
    ("fields", "verdict", "name"),
    [
        ({"slow": lambda m: 0.93 if m.variant == "copy" else 1}, "suspect", "Memory bandwidth"),
        ({"slow": lambda m: 0.85 if m.variant == "copy" else 1}, "unsound", "Memory bandwidth"),
        ({"slow": lambda m: 0.85 if m.variant == "bf16" else 1}, "unsound", "Compute"),
        ({"slow": lambda m: 0.7 if m.variant == "fp8" else 1}, "suspect", "Compute"),
        ({"slow": lambda m: 0.8 if m.load == "sustained" else 1}, "unsound", "Sustained load"),
        ({"slow": lambda m: 0.8 if m.variant == "flash" else 1}, "suspect", "PyTorch's kernels"),
        ({"change": lambda m: {"throttle": ["temperature"]}}, "suspect", "Throttling"),
        ({"change": lambda m: {"throttle": ["power brake"]}}, "unsound", "Throttling"),
        ({"change": failing("fp16", "wrong_result")}, "unsound", "Correct results"),
        ({"change": failing("fp8")}, "cannot_tell", "Compute"),
        ({"change": failing("cudnn")}, "cannot_tell", "PyTorch's kernels"),
        ({"change": failing("copy", "out_of_memory")}, "cannot_tell", "Memory bandwidth"),
        ({"crashes": ["the worker died"]}, "suspect", "Crashes"),
        ({"condition": replace(HEALTHY, power_limit_w=500)}, "suspect", "Power limit"),
        ({"condition": replace(HEALTHY, slowdown_temperature_c=65)}, "suspect", "Temperature"),
        ({"condition": replace(HEALTHY, uncorrected_errors=1)}, "unsound", "Memory errors"),
        ({"condition": replace(HEALTHY, remapping_failed=True)}, "unsound", "Memory errors"),
        ({"condition": replace(HEALTHY, repair_pending=True)}, "suspect", "Memory errors"),
        ({"condition": replace(HEALTHY, pcie_lanes=4)}, "suspect", "PCIe link"),
    ],
)
def test_a_flaw_is_named_first(fields, verdict, name):
    found = single(card(**fields)).verdict
    assert (found.status, found.grounds[0].subject) == (verdict, name)


def test_what_does_not_count_against_a_card():
    scarred = replace(HEALTHY, corrected_errors=9, remapped_rows=2, pcie_generation=4)
    idle = replace(LOADED, processes=(GpuProcess(7, "jupyter", 10**9, ours=False),))
    found = card(lambda m: 0.96, failing("triton"), condition=scarred, state_before=idle)
    report = single(found)
    assert report.verdict.status == "sound"
    assert report.verdict.grounds[-1].figures == {"names": "Triton and CUDA kernels"}
    notes = [name for name, status in statuses(report).items() if status == "note"]
    assert notes == ["Other processes", "Memory errors", "PCIe link"]


def test_a_contended_run_is_neither_cleared_nor_blamed():
    shared = card(lambda m: 0.5, lambda m: {"contended": True})
    verdict = single(shared).verdict
    assert verdict.status == "cannot_tell" and verdict.grounds[0].cause == "contended"
    broken = replace(shared, condition=replace(HEALTHY, uncorrected_errors=3))
    verdict = single(broken).verdict
    assert verdict.status == "unsound" and verdict.grounds[1].cause == "contended"


@pytest.mark.parametrize(
    ("name", "speed", "verdict", "cause"),
    [
        ("NVIDIA GH200 480GB", 1, "cannot_tell", "no_recording"),
        ("NVIDIA GH200 480GB", 0.4, "suspect", "low"),
        ("NVIDIA Z1", 0.1, "cannot_tell", "no_datasheet"),
    ],
)
def test_a_card_without_a_recording_is_never_cleared(name, speed, verdict, cause):
    found = card(lambda m: speed)
    report = single(replace(found, device=replace(found.device, name=name)))
    assert report.verdict.status == verdict and causes(report)[0] == cause
    assert "Recorded card" not in html.document(report)


def test_a_card_that_fades_under_load_is_suspect_even_without_a_recording():
    found = card()
    unknown = replace(found.device, name="NVIDIA Z1")
    fading = replace(found, device=unknown, rounds=found.rounds + card(lambda m: 0.7).rounds)
    ground = single(fading).verdict.grounds[0]
    assert (ground.cause, ground.figures["faded_share"]) == ("fading", pytest.approx(0.3))


def small_card(key, gemm_share, flags=("power cap",), power_w=69, limit_w=70):
    """A 70 W card on half of its lanes, whose GEMMs slow by 15% as it warms."""
    sheet = catalogue.by_key(key)
    device = replace(sheet.as_device(), name=sheet.names[0])
    dtype = plan.soak(device)[0].variants[0]
    params = plan.bursts(device)[0].params
    gemm_s = 2 * 8192**3 / (gemm_share * sheet.peak_flops_per_s[dtype])
    state = Telemetry(765, 1590, 5000, power_w, limit_w, 78, 10**9, flags, ())

    def timed(variant, time_s, load="burst"):
        return Measurement("ceilings", variant, params, load, "ok", time_s=time_s, contended=False)

    return card(
        device=device,
        bursts=[timed("copy", 2**31 / (0.75 * sheet.bandwidth_bytes_per_s)), timed(dtype, gemm_s)],
        rounds=[Round(timed(dtype, gemm_s / k, "sustained"), state) for k in [1] * 3 + [0.85] * 3],
        condition=Condition(limit_w, 70, 93, True, 0, 0, 0, None, 0, False, None, 3, 3, 8, 16),
    )


@pytest.mark.parametrize(
    ("found", "verdict", "first", "throttling"),
    [
        (small_card("t4", 0.33), "cannot_tell", "no_recording", "default"),
        (small_card("l4", 0.38), "cannot_tell", "no_recording", "default"),
        (small_card("t4", 0.33, flags=()), "cannot_tell", "no_recording", "default"),
        (small_card("t4", 0.1), "suspect", "low", "default"),
        (small_card("t4", 0.33, flags=(), power_w=40), "suspect", "low", "not_reached"),
        (small_card("t4", 0.33, power_w=30), "suspect", "low", "early"),
        (small_card("t4", 0.33, power_w=60, limit_w=60), "suspect", "lowered", "lowered"),
    ],
)
def test_a_small_card_is_judged_by_whether_it_is_at_its_power_cap(
    found, verdict, first, throttling
):
    report = single(found)
    assert (report.verdict.status, causes(report)[0]) == (verdict, first)
    by_name = {check.subject: check.cause for check in report.devices[0].checks}
    assert by_name["Throttling"] == f"power_cap_{throttling}"
    assert (found.rounds[0].throttle == []) == (throttling == "not_reached")


def test_under_mps_a_card_is_not_cleared_and_without_readings_it_is_not_blamed():
    shared = single(card(change=lambda m: {"contended": None}, modes=Modes(mps=True)))
    assert (shared.verdict.status, causes(shared)) == ("cannot_tell", ["mps"])
    silent = single(card(condition=Condition(), modes=Modes(vgpu=True)))
    assert silent.verdict.status == "sound" and statuses(silent)["vGPU"] == "note"
    assert {statuses(silent)[name] for name in ("Power limit", "Memory errors")} == {"unknown"}


def test_ranks_are_compared_within_a_model_and_the_slow_ones_named():
    speeds = [0.93, 1, 0.7, 0.99]
    cards = [card(lambda m, speed=speed: speed, rank=n) for n, speed in enumerate(speeds)]
    report = merged([*cards, card(gpu="h200-sxm", rank=4)], {})
    assert [each.evidence.rank for each in report.slow] == [2, 0]
    assert report.verdict.status == "unsound"
    assert causes(report) == ["slow_rank", "slow_rank", "sound"]
    assert report.verdict.grounds[2].figures["ranks"] == ["1", "3", "4"]
    assert merged([cards[1]], {0: "it died"}).verdict.status == "cannot_tell"


def test_outside_text_stays_text_and_nothing_is_fetched():
    crowd = replace(LOADED, processes=(GpuProcess(7, HOSTILE, None, ours=False),))
    lost = {"status": "failed", "reason": HOSTILE, "time_s": None}
    found = card(change=lambda m: lost if m.variant == "flash" else {}, state_before=crowd)
    device = replace(found.device, name=HOSTILE, uuid=HOSTILE)
    found = replace(found, device=device, host=HOSTILE, versions={HOSTILE: HOSTILE}, rank=0)
    for report in (single(replace(found, stopped=HOSTILE)), merged([found], {1: HOSTILE})):
        page = html.document(report)
        assert "&lt;img src=x" in page and page.count("</title>") == 1
        assert not re.search(r"<script|<img|<link|https?:|url\(|@import", page)
        assert len(page) < 30_000


def check(source):
    running = run.start(source)
    assert running.finished.wait(300)
    return single(running.evidence)


@pytest.mark.parametrize(
    ("constants", "verdict", "name"),
    [
        ({}, "sound", "Memory bandwidth"),
        ({"dram_bytes_per_s": 2.2e12}, "unsound", "Memory bandwidth"),
        ({"bf16_flops_per_s": 5e14}, "unsound", "Compute"),
        ({"sustained_share": 0.6}, "unsound", "Sustained load"),
    ],
)
def test_pretend_cards(pretend, constants, verdict, name):
    source = pretend(**calibrations.shipped("h100-sxm").constants | constants).source
    found = check(source).verdict
    assert (found.status, found.grounds[0].subject) == (verdict, name)


def test_it_measures_afresh_stores_nothing_and_reads_nvml_under_load(pretend, monkeypatch):
    gpu, jobs = pretend(), []
    monkeypatch.setattr("perfcore.probe_run._POLL_S", 0.001)
    monkeypatch.setattr(telemetry, "read", lambda device: LOADED)
    monkeypatch.setattr(condition, "read", lambda device: HEALTHY)
    gpu.before = lambda job: (jobs.append(job), time.sleep(0.01))
    assert statuses(check(gpu.source))["Temperature"] == "ok"
    assert len(jobs) == 5 + plan.SOAK_ROUNDS
    monkeypatch.setattr(run, "_LAST_ROUND_BY_S", 0)
    assert len(check(gpu.source).devices[0].evidence.rounds) == 3
    assert len(jobs) == 5 + plan.SOAK_ROUNDS + 5 + 3 and not gpu.source.measurements("ceilings")


def stall_at(gpu, point):
    """Returns two events: that the worker has reached `point`, and that it may go on."""
    reached, release, jobs = threading.Event(), threading.Event(), []

    def before(job):
        jobs.append(job)
        if len(jobs) == point:
            reached.set()
            release.wait(30)

    gpu.before = before
    return reached, release


def test_the_command_writes_a_file_and_sets_its_status(pretend, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report", "--gpu", "H200-SXM", "--strict"]) == 0
    (page,) = tmp_path.glob("health-*.html")
    assert "NVIDIA H200" in page.read_text() and f"wrote {page.name}" in capsys.readouterr().out

    pretend(sustained_share=0.5)
    with pytest.raises(SystemExit, match="3"):
        main(["report", "--json", "--strict", "--out", "slow.json"])
    document = json.loads(capsys.readouterr().out)
    assert document == json.loads(Path("slow.json").read_text())
    assert (document["verdict"], document["source"]) == ("unsound", "live")
    assert document["devices"][0]["rows"][-1]["recorded_share"] < 0.6


def test_a_hung_point_ends_at_the_time_limit_and_keeps_the_rest(pretend, monkeypatch, capsys):
    _, release = stall_at(pretend(**calibrations.shipped("h100-sxm").constants), 2)
    shut_down = sources.shut_down
    monkeypatch.setattr(sources, "shut_down", lambda: (release.set(), shut_down()))
    assert main(["report", "--json", "--timeout", "1"]) == 1
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert "time limit of 1 s" in err and document["verdict"] == "cannot_tell"
    assert {row["experiment"] for row in document["devices"][0]["rows"]} == {"ceilings"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu", "t4"], "no recording of 't4'"),
        (["--out", "report.pdf"], ".html or .json"),
        (["--out", "/nowhere/report.html"], "no folder"),
        (["--timeout", "0"], "--timeout must be a whole number"),
        (["--device", "cpu", "--gpu", "t4"], "not allowed with"),
    ],
)
def test_bad_input(arguments, cause, capsys):
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def shown(app):
    assert not app.exception
    return " ".join(element.proto.body for element in app.get("html"))


def test_the_page_checks_cancels_and_shows_the_doctor(pretend, monkeypatch):
    monkeypatch.setattr(
        doctor, "examine", lambda *_, **__: [answer("NVRTC", "fault", "", "Absent.")]
    )
    health_views.examination_of.clear()
    gpu = pretend(**calibrations.shipped("h100-sxm").constants)
    reached, release = stall_at(gpu, 2)
    app = visit("health")
    app.button("check").click().run()
    assert reached.wait(30)
    app.button("cancel check").click().run()
    assert run.latest(gpu.source).finished.wait(30)
    release.set()
    assert "incomplete, as it was cancelled" in shown(app.run()) and "Absent." in shown(app)

    app.button("check").click().run()
    assert run.latest(gpu.source).finished.wait(30)
    assert "<h2>Sound</h2>" in shown(app.run()) and len(app.get("download_button")) == 2
    finished = run.latest(gpu.source).evidence

    reached, release = stall_at(gpu, 2)
    app.button("check").click().run()
    assert reached.wait(30)
    app.button("cancel check").click().run()
    assert run.latest(gpu.source).finished.wait(30)
    release.set()
    assert run.latest(gpu.source).to_show is finished and "<h2>Sound</h2>" in shown(app.run())
    assert "Sound, as recorded" in shown(press(visit("health", source="cpu"), "Recorded H200"))


def test_the_overview_explains_a_missing_nvml(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(nvml, "why_unavailable", lambda: "NVML is unavailable: no library")
    assert "`NVML is unavailable: no library`" in text(visit("overview"))
