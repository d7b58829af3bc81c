"""Calibrating and checking accuracy, from the command line, on a pretend card."""

import gzip
import json
from dataclasses import replace
from functools import partial
from operator import methodcaller

import pytest
from helpers import point

from perfcore import sources
from perfcore.analysis import accuracy, mixes
from perfcore.calibration import run as calibrate
from perfcore.cli.main import main
from perfcore.results import calibrations

SLOWER = {"dram_bytes_per_s": 2e12, "dram_read_bytes_per_s": 2.1e12, "launch_s": 2e-6}
SLOWER |= {"bf16_flops_per_s": 6e14, "load2_bytes_per_cycle": 5, "cudnn_forward_share": 0.7}


def document(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_calibration_finds_the_cards_constants_and_predictions_follow(pretend, capsys):
    gpu = pretend(**SLOWER)
    assert gpu.source.card().kind == "shipped"
    before = document(capsys, "accuracy", "--cases", "60", "--seed", "5")["scores"][-1]
    found = document(capsys, "calibrate")["constants"]
    assert {name: found[name] for name in SLOWER} == pytest.approx(SLOWER, rel=0.08)
    after = document(capsys, "accuracy", "--cases", "60", "--seed", "5")
    assert after["calibration"]["kind"] == "calibrated"
    assert after["scores"][-1]["mean_error"] < 0.03 and before["mean_error"] > 0.15

    gpu.versions = {"torch": "2.13.0"}
    used = document(capsys, "predict", "matmul")["calibration"]
    assert (used["kind"], used["constants"]) == ("calibrated", found)
    assert len(used["notes"]) == 1 and after["calibration"]["notes"] == []


@pytest.mark.long
def test_another_architectures_card_is_calibrated_from_that_architectures_fit(pretend, capsys):
    gpu, usual = pretend(), sources.predicted("l40s").card()
    gpu.device = replace(usual.device, name="NVIDIA L40S", l2_bytes=usual.l2_bytes, uuid="GPU-ada")
    gpu.card = usual.cold.with_constants({"bf16_flops_per_s": 1.8e14})
    found = document(capsys, "calibrate")["constants"]
    card = gpu.source.card()
    assert (card.fit.architecture, card.basis, card.warm_activations) == ("ada", "measured", False)
    for name in ("bf16_flops_per_s", "tile_load_bytes_per_cycle"):
        assert found[name] == pytest.approx(gpu.card.constants[name], rel=0.08)


@pytest.fixture
def calibrated(pretend):
    """An uncatalogued card with a good calibration of its own."""
    gpu = pretend("NVIDIA Z1")
    assert not gpu.source.card().modelled
    assert main(["calibrate", "--json"]) == 0
    return gpu


def test_a_disturbed_calibration_says_so_and_replaces_nothing(calibrated, capsys):
    path = calibrations.own_path(calibrated.device)
    good = path.read_bytes()
    for changes, cause in [
        ({"contended": True}, "another process"),
        ({"throttle": ["temperature"]}, "throttled (temperature)"),
        ({"throttle": ["power cap"]}, "throttled (power cap)"),
        ({"status": "failed", "reason": "the worker died", "time_s": None}, "the worker died"),
    ]:
        calibrated.changes = changes
        assert main(["calibrate", "--json"]) == 1
        assert cause in capsys.readouterr().err

    def disturb(job, last_probe):
        calibrated.changes = last_probe if job.done == job.total - 1 > 1 else {}

    for last_probe in ({"contended": True}, {"status": "failed", "reason": "x", "time_s": None}):
        calibrated.before = partial(disturb, last_probe=last_probe)
        assert main(["calibrate", "--json"]) == 1
    assert calibrated.source.measurements("ceilings") == {}

    calibrated.changes = {}
    calibrated.before = lambda job: job.done == 50 and calibrate.latest(calibrated.source).cancel()
    assert main(["calibrate", "--json"]) == 1
    assert "cancelled" in capsys.readouterr().err
    assert path.read_bytes() == good


@pytest.mark.long
def test_a_flawed_one_is_kept_only_for_lack_of_a_good_one(pretend, capsys):
    gpu = pretend()
    gpu.changes = {"throttle": ["power cap"]}
    assert main(["calibrate", "--json"]) == 1  # the shipped one is good
    gpu = pretend("NVIDIA Z1")
    gpu.changes = {"throttle": ["power cap"]}
    assert main(["calibrate", "--json"]) == 0
    (flaw,) = calibrations.own(gpu.device).flaws
    assert flaw in capsys.readouterr().err and flaw in gpu.source.card().notes[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:500], "not a usable calibration"),
        (lambda text: "[]", "not a usable calibration"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer version"),
        (lambda text: text.replace('"clock_hz": ', '"clock_hz": -'), "no GPU comes near"),
        (lambda text: text.replace('"spreads"', '"other"'), "field `spreads`"),
        (lambda text: text.replace('"flaws": []', '"flaws": "bad"'), "flaws"),
        (lambda text: text.replace('"bf16_flops_per_s"', '"other"'), "no bf16_flops_per_s"),
        (lambda text: text, "another card's"),
    ],
)
def test_an_unreadable_file_is_named_ignored_and_never_overwritten(pretend, damage, cause):
    gpu = pretend()
    text = damage((calibrations.SHIPPED / "h100-sxm.json").read_text())
    path = calibrations.own_path(gpu.device)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    assert gpu.source.card().kind == "shipped" and cause in gpu.source.card().notes[0]
    assert gpu.source.predict([point("matmul", gpu.device)])[0].predicted_s
    calibrations.save(replace(calibrations.shipped("h100-sxm"), device=gpu.device))
    assert gpu.source.card().kind == "calibrated"
    assert [aside.read_text() for aside in path.parent.glob("*.unreadable-*")] == [text]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.json.gz", lambda text: gzip.compress(text.encode())),
        ("b.cal", methodcaller("encode", "utf-16")),
    ],
)
def test_a_named_file_is_used_and_labelled(capsys, tmp_path, name, save):
    (tmp_path / name).write_bytes(save((calibrations.SHIPPED / "h100-sxm.json").read_text()))
    used = document(
        capsys, "predict", "matmul", "--gpu", "h100-sxm", "--calibration", str(tmp_path / name)
    )
    assert used["calibration"]["kind"] == "file" and name in used["calibration"]["label"]


def test_drawn_cases_are_seeded_distinct_and_never_a_probe(pretend):
    device = pretend().device
    drawn = [each.point for each in accuracy.draw(device, 1, 600)]
    keys = {(each.experiment, *each.params.values()) for each in drawn}
    assert len(keys) == len(drawn) > 580
    assert not keys & {
        (each.experiment, *each.params.values()) for each in mixes.probe_points(device)
    }
    assert (
        accuracy.draw(device, 2, 20) == accuracy.draw(device, 2, 20) != accuracy.draw(device, 3, 20)
    )


def test_explain_adds_the_waterfall_tiles_and_advice(pretend, capsys):
    pretend()
    shape = ["m=8192", "n=50257", "k=768", "--variants", "torch"]
    (row,) = document(capsys, "run", "matmul", *shape, "--profile", "--explain")["rows"]
    assert sum(row["waterfall_s"].values()) == pytest.approx(row["time_s"])
    assert row["real_kernel"]["tile"] == [128, 256] and row["assumed_tile"]["tile_m"]
    assert row["advice"][0]["params"]["n"] == 50304


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("calibrate --device cpu", "only a GPU can be calibrated"),
        ("accuracy --device cpu", "--gpu h100-sxm scores a recording"),
        ("accuracy fast", "no family 'fast'"),
        ("accuracy --cases 0", "cases must be a whole number"),
        ("accuracy --gpu t4", "no cases are recorded for t4"),
        ("accuracy --gpu h100-sxm --seed 1", "takes no --seed"),
        ("predict matmul --calibration t4", "no calibration 't4'"),
        ("predict matmul --calibration missing.json", "cannot read the calibration"),
    ],
)
def test_bad_input_gets_one_line(capsys, words, cause):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.long
def test_one_failed_dtype_leaves_the_rest_to_be_calibrated(pretend, capsys):
    gpu = pretend("NVIDIA H100 NVL", **SLOWER)
    gpu.failing = ("fp8",)
    made = document(capsys, "calibrate")
    assert made["constants"]["bf16_flops_per_s"] == pytest.approx(6e14, rel=0.08)
    assert len(made["flaws"]) == 1 and gpu.source.card().kind == "calibrated"
    gpu = pretend("NVIDIA Z1")
    calibrations.own_path(gpu.device).unlink()
    gpu.failing = ("fp8",)  # an unknown card has no rate to put in its place
    assert main(["calibrate", "--json"]) == 1
