"""Cards that we cannot run on: their fits, their siblings, and what their predictions rest on."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import predicted

from perfcore import sources
from perfcore.analysis import accuracy
from perfcore.analysis.causes import waterfall_s
from perfcore.calibration import public
from perfcore.costmodel import fits
from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.errors import InputError
from perfcore.hardware import catalogue
from perfcore.results import calibrations, cards

ROOT = Path(__file__).parents[1]
PUBLIC = ROOT.parent / "shared" / "data" / "cards"
LARGE = dict.fromkeys("mnk", 8192)


def spread(row):
    return row.prediction.high_s / row.predicted_s


def share_of_peak(gpu, dtype="bf16"):
    row = predicted("matmul", "torch", gpu, dtype=dtype, **LARGE)
    return row.roofline_s / row.predicted_s


@pytest.mark.parametrize(
    ("gpu", "dtype", "architecture", "basis"),
    [
        ("h100-sxm", "bf16", "hopper", "recorded"),
        ("h100-pcie", "bf16", "hopper", "sibling"),
        ("a100-sxm-80gb", "bf16", "ampere", "public"),
        ("a100-sxm-80gb", "fp32", "ampere", "sibling"),
        ("a100-pcie-40gb", "fp32", "ampere", "public"),
        ("a10", "bf16", "ada", "datasheet"),
        ("rtx-4090", "bf16", "ada", "sibling"),
        ("t4", "fp32", "turing", "public"),
        ("t4", "fp16", "turing", "datasheet"),
        ("v100-sxm2-16gb", "fp32", "volta", "sibling"),
        ("b300", "bf16", "blackwell", "sibling"),
        ("rtx-pro-6000-server", "bf16", "rtx-blackwell", "public"),
    ],
)
def test_a_prediction_says_what_it_rests_on(gpu, dtype, architecture, basis):
    row = predicted("matmul", "torch", gpu, dtype=dtype)
    assert (row.card.fit.architecture, row.to_json()["predicted_basis"]) == (architecture, basis)


def test_a_range_widens_as_its_basis_weakens():
    public_, sibling, datasheet = (
        spread(predicted("matmul", "torch", gpu)) for gpu in ("l40s", "rtx-4090", "a10")
    )
    assert spread(predicted("matmul", "torch")) < public_ < sibling < datasheet


def test_a_siblings_rate_follows_its_power_limit():
    assert share_of_peak("l4") < share_of_peak("l40s") < 0.75 < 0.85 < share_of_peak("rtx-4090") < 1
    assert share_of_peak("h100-pcie") / share_of_peak("h100-sxm") == pytest.approx(0.81, abs=0.03)
    assert share_of_peak("l4", "fp32") < 0.4 < share_of_peak("rtx-4090", "fp32")
    assert sources.predicted("rtx-4090").card().constants["sustained_share"] > 0.94


def test_misalignment_costs_more_where_the_tensor_cores_are_faster():
    def penalty(gpu):
        odd, even = (predicted("matmul", "torch", gpu, k=k).predicted_s for k in (4098, 4096))
        return odd / even

    assert 1 < penalty("rtx-4090") < 1.4 < penalty("a100-sxm-80gb") < penalty("h100-sxm")
    assert penalty("h100-sxm") < penalty("b200")


@pytest.mark.parametrize("experiment", ["matmul", "attention"])
@pytest.mark.parametrize("gpu", ["h100-sxm", "b200", "l40s"])
def test_our_kernels_use_tma_on_hopper_alone(experiment, gpu):
    usual, pointers = (predicted(experiment, v, gpu) for v in ("triton", "triton_pointers"))
    assert (usual.prediction == pointers.prediction) == (gpu != "h100-sxm")


@pytest.mark.parametrize("architecture", fits.ARCHITECTURES)
def test_the_waterfall_adds_up_on_every_architecture(architecture):
    gpu = fits.named(architecture).gpu
    for m, n, k in [(1, 4096, 4096), (4096, 4096, 64), (1000, 3001, 777), (8192, 8192, 8192)]:
        row = predicted("matmul", "torch", gpu, m=m, n=n, k=k, dtype="fp16")
        causes_s = waterfall_s(row)
        assert sum(causes_s.values()) == pytest.approx(row.predicted_s)
        assert row.predicted_s - causes_s["served from L2"] >= row.roofline_s


def test_an_fp4_layer_converts_its_input_and_is_predicted_only():
    sizes = {"tokens": 16, "n": 8192, "k": 8192}
    fp4, fp8, bf16 = (predicted("linear", v, "b200", **sizes) for v in ("fp4", "fp8", "torch"))
    convert, multiply = fp4.cost.kernels
    assert convert.traffic_bytes == 16 * 8192 * (2 + 9 / 16)
    assert multiply.traffic_bytes == (16 + 8192) * 8192 * 9 / 16 + 2 * 16 * 8192
    assert fp4.predicted_s < fp8.predicted_s < bf16.predicted_s
    assert fp4.prediction.basis == "public" and fp4.experiment.cannot_run(fp4.case)
    assert predicted("linear", "fp4", "h100-sxm").status == "unsupported"
    assert predicted("linear", "fp4", "b200", k=4112).status == "unsupported"


def test_an_fp4_matmul_runs_at_its_own_peak():
    fp4, fp8 = (predicted("matmul", "torch", "b200", dtype=d, **LARGE) for d in ("fp4", "fp8"))
    assert fp4.roofline_s == pytest.approx(2 * 8192**3 / 9e15)
    assert fp4.roofline_s < fp4.predicted_s < fp8.predicted_s
    assert predicted("matmul", "triton", "b200", dtype="fp4").status == "unsupported"


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "others", "backend"),
    [
        ((9, 0), "bf16", 128, {"grouped": True}, "cudnn"),
        ((9, 0), "bf16", 128, {"one_key": True}, "flash"),
        ((10, 0), "bf16", 256, {}, "flash"),
        ((8, 0), "bf16", 128, {"grouped": True}, "flash"),
        ((8, 0), "bf16", 128, {"masked": True}, "efficient"),
        ((8, 0), "bf16", 128, {"masked": True, "grouped": True}, "math"),
        ((8, 0), "bf16", 192, {"value_dim": 128}, "efficient"),
        ((8, 9), "bf16", 224, {"training": True}, "efficient"),
        ((9, 0), "fp32", 128, {}, "efficient"),
        ((9, 0), "fp32", 128, {"grouped": True}, "math"),
        ((7, 5), "fp16", 128, {}, "efficient"),
        ((7, 0), "fp16", 128, {"grouped": True}, "math"),
        ((7, 0), "fp16", 100, {}, "math"),
        ((7, 5), "bf16", 128, {}, "math"),
    ],
)
def test_the_backend_that_torch_chooses(capability, dtype, head_dim, others, backend):
    assert sdpa_backend(capability, dtype, head_dim, **others) == backend


@pytest.mark.parametrize(("gpu", "dtype"), [("t4", "fp16"), ("h100-sxm", "fp32")])
def test_grouped_queries_can_bring_back_the_scores(gpu, dtype):
    given = {"batch": 1, "heads": 16, "dtype": dtype}
    fused, math = (predicted("attention", "sdpa", gpu, kv_heads=n, **given) for n in (16, 4))
    score_bytes = 4 * 16 * 4096**2
    assert fused.cost.memory_bytes < score_bytes / 10
    assert 2.25 * score_bytes < math.cost.memory_bytes < 2.5 * score_bytes
    assert fused.predicted_s < math.predicted_s


def test_a_calibration_keeps_the_kernels_that_it_was_made_with(tmp_path):
    fields = json.loads((ROOT / "tests" / "stored" / "calibration.json").read_text())
    sheet = catalogue.by_key("b200")
    fields["device"] |= {"name": "NVIDIA B200", "capability": [10, 0], "sm_count": sheet.sm_count}

    def card_of(name, **more):
        (path := tmp_path / name).write_text(json.dumps(fields | more))
        return calibrations.read(path).card

    old, new = card_of("old.json"), card_of("new.json", architecture="blackwell")
    assert (old.fit.architecture, new.fit.architecture) == ("hopper", "blackwell")
    assert old.flops_per_s["fp4"] > old.flops_per_s["fp8"]
    with pytest.raises(InputError, match="architecture"):
        card_of("bad.json", architecture="../hopper")


def test_a_card_newer_than_any_fit_rests_on_its_datasheet():
    sheet = replace(catalogue.by_key("rtx-5090"), key="next", capability=(13, 0), power_w=None)
    card = cards.catalogued(sheet)
    assert (card.fit.architecture, card.basis, card.bases) == ("rtx-blackwell", "datasheet", {})


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the reference data")
def test_the_held_out_public_timings_meet_their_targets_as_the_page_says():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "cards.py"))
    lines = benchmark["held_out_rows"]([*public.matmuls(PUBLIC), *public.prefills(PUBLIC)])
    for line, shown in zip(lines, accuracy.public_scores(), strict=True):
        assert line["mean_error"] == pytest.approx(shown["mean_error"], abs=0.003)
        if line["target_error"]:
            assert line["mean_error"] <= line["target_error"], line
            assert 0.8 <= line["in_range_share"] <= 0.97, line
