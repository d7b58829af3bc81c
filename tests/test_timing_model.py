"""The calibrated model: its laws, its waterfall, its advice, and its error on real timings."""

import csv
import json
import math
from pathlib import Path
from statistics import fmean

import pytest
from helpers import point, predicted
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from perfcore import sources
from perfcore.analysis import accuracy
from perfcore.analysis.advice import advise
from perfcore.analysis.causes import assumed_tile, parse_tile, real_kernel, waterfall_s
from perfcore.analysis.explain import explain, formula
from perfcore.errors import InputError
from perfcore.experiments import registry
from perfcore.hardware import catalogue
from perfcore.llm.configs.load import presets
from perfcore.results import calibrations
from perfcore.results.types import Measurement, Point

MEASURED = Path(__file__).parents[2] / "shared" / "data" / "measured"
cards = pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])


@st.composite
def any_row(draw):
    experiment = registry.find(draw(st.sampled_from(list(registry.EXPERIMENTS))))
    source, values = sources.predicted(draw(st.sampled_from(list(catalogue.catalogue())))), {}
    for param in experiment.params:
        if param.is_text:
            values[param.name] = draw(st.sampled_from(list(presets())))
        elif param.is_number:
            values[param.name] = round(param.high ** draw(st.floats(0, 1)))
        else:
            values[param.name] = draw(st.sampled_from(param.choices or (False, True)))
    if "model" in values:
        values["layers"] %= 12
    if "kv_heads" in values:
        values["kv_heads"] = math.gcd(values["kv_heads"], values["heads"])
    if "machines" in values:
        values["machines"] = math.gcd(values["machines"], values["ranks"])
    if experiment.name == "kv_cache":
        values["head_dim"] = -(-values["head_dim"] // 8) * 8
    values = {
        name: max(v, experiment.param(name).low) if type(v) is int else v
        for name, v in values.items()
    }
    variant = draw(st.sampled_from(experiment.variants)).name
    load = draw(st.sampled_from(["burst", "sustained"]))
    try:
        params = experiment.resolve(values, source.device)
    except InputError:  # sizes that do not go together
        reject()
    return source, source.predict([Point(experiment.name, params, (variant,), load)])[0]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(any_row())
def test_any_case_on_any_card_has_a_sound_prediction_and_waterfall(drawn):
    source, row = drawn
    assert explain(row).text
    if row.status != "ok":
        return
    prediction, causes_s = row.prediction, waterfall_s(row)
    assert 0 < prediction.low_s < prediction.time_s < prediction.high_s < math.inf
    assert sum(causes_s.values()) == pytest.approx(prediction.time_s)
    # Only a chain whose tensors stay in L2 can beat the bound.
    if not row.by_terms:
        assert prediction.time_s > row.roofline_s or causes_s["served from L2"] < 0
    elif row.roofline_s and row.experiment.name != "working_set":
        assert prediction.time_s > 0.99 * row.roofline_s  # a card's clock can pass its datasheet's
    assert all(advice.speedup >= 1.1 for advice in advise(row, source.predict))
    assert formula(row)


def largest_cause(row):
    causes_s = waterfall_s(row)
    return max(causes_s.keys() - {"roofline"}, key=causes_s.get)


@pytest.mark.parametrize(
    ("variant", "shape", "cause"),
    [
        ("torch", (8192, 8192, 8192), "attainable ceiling"),
        ("torch", (64, 64, 64), "launch"),
        ("torch", (8192, 50257, 768), "misalignment"),
        ("triton_128x256", (2176, 2048, 8192), "partial wave"),
        ("triton_128x256", (129, 33792, 8192), "tile padding"),
        ("triton_64x64", (8192, 8192, 8192), "kernel limits"),
    ],
)
def test_the_waterfall_names_the_cause(variant, shape, cause):
    row = predicted("matmul", variant, **dict(zip("mnk", shape, strict=True)))
    assert largest_cause(row) == cause


@pytest.mark.parametrize(("throttle", "throttled_share"), [([], 0), (["power cap"], 0.05)])
def test_the_waterfall_ends_at_the_measurement(throttle, throttled_share):
    row = predicted("matmul", "torch", m=8192, n=8192, k=8192)
    case = ("matmul", "torch", row.case.params, "burst", "ok")
    row.measurement = Measurement(*case, time_s=1.05 * row.predicted_s, throttle=throttle)
    causes_s = waterfall_s(row)
    assert sum(causes_s.values()) == pytest.approx(row.time_s)
    assert causes_s["throttling"] == pytest.approx(throttled_share * row.predicted_s)


def test_sustained_load_slows_only_what_draws_the_power():
    source = sources.predicted("h200-sxm")

    def slowdown(m):
        burst = point("matmul", source.device, ["torch"], m=m, n=8192, k=8192)
        short, long = source.predict(
            [burst, Point("matmul", burst.params, ("torch",), "sustained")]
        )
        return long.predicted_s / short.predicted_s

    assert slowdown(8192) > 1.1 and slowdown(1) == 1


def test_a_long_thin_product_is_split_and_a_batch_fills_the_card():
    assert assumed_tile(predicted("matmul", "torch", m=64, n=256, k=16384)).split > 1
    assert assumed_tile(predicted("matmul", "torch")).split == 1
    one, many = (predicted("bmm", "torch", batch=b, m=128, n=128, k=128) for b in (1, 64))
    assert many.predicted_s < 3 * one.predicted_s


def advice_for(experiment, variant, **given):
    row = predicted(experiment, variant, **given)
    return {each.cause: each for each in advise(row, sources.predicted("h100-sxm").predict)}


def test_advice():
    vocabulary = advice_for("matmul", "torch", m=8192, n=50257, k=768)
    assert vocabulary["pad"].change == "pad N from 50257 to 50304"
    assert vocabulary["pad"].speedup == pytest.approx(6.67 / 0.873, rel=0.25)  # as recorded
    assert vocabulary["variant"].point.variants == ("cuda",) and "trim" not in vocabulary
    assert (
        advice_for("matmul", "torch", dtype="fp32")["dtype"].change
        == "use tf32, at lower precision"
    )
    cliff = advice_for("matmul", "triton_128x256", m=2080, n=2048)["trim"]
    assert cliff.point.params["m"] == 2048 and cliff.change.endswith("for 1.5% less work")
    assert advice_for("attention", "naive")["variant"].change == "use cudnn"
    assert advice_for("fusion", "triton") == {}


@pytest.mark.parametrize(
    ("kernel", "tile"),
    [
        ("nvjet_sm90_tst_80x64_64x11_1x2_h_bz_TNN", (64, 80)),
        (
            "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_256x128_tn_align1>",
            (128, 256),
        ),
        ("cutlass_80_tensorop_bf16_s16816gemm_bf16_128x64_64x6_tn_align2", (64, 128)),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize64x128x8_stage3_warpsize1x4x1", (64, 128)),
        ("void gemmSN_TN_kernel<float, 128, 16, 2, 4, 4, 4, true>", None),
    ],
)
def test_tiles_in_kernel_names(kernel, tile):
    assert parse_tile(kernel) == tile


@cards
def test_a_recorded_kernels_grid_covers_its_tiles(gpu):
    source = sources.RecordedSource(gpu)
    (row,) = source.rows([point("matmul", source.device, ["torch"], m=8192, n=50257, k=768)])
    real = real_kernel(row)
    tiles = math.ceil(8192 / real.tile[0]) * math.ceil(50257 / real.tile[1])
    assert tiles <= math.prod(real.grid) < 1.1 * tiles


def test_other_cards_are_scaled_with_a_wider_range():
    known, other = (predicted("matmul", "torch", gpu) for gpu in ("h100-sxm", "a100-sxm-40gb"))
    assert sources.predicted("a100-sxm-40gb").card().kind == "uncalibrated"
    assert other.prediction.high_s / other.predicted_s > known.prediction.high_s / known.predicted_s
    assert other.predicted_s / known.predicted_s == pytest.approx(989.4 / 312, rel=0.15)


@cards
def test_the_shipped_calibration_meets_its_targets_on_the_recorded_cases(gpu):
    source = sources.RecordedSource(gpu)
    rows, probes = source.accuracy_rows(), source.calibration()[0].probes
    assert not any(row.case.params == probe["params"] for _, row in rows for probe in probes)
    scores = accuracy.scores(rows)
    assert [s for s in scores if s["mean_error"] > (s["target_error"] or 0.08)] == []
    most = 0.97 if gpu == "h200-sxm" else 0.95  # the fit has seen the H200's cases
    assert 0.85 <= scores[-1]["in_range_share"] <= most


def test_the_h200_from_the_h100s_calibration():
    source = sources.RecordedSource("h200-sxm").using(calibrations.named("h100-sxm"))
    assert source.card().kind == "uncalibrated"
    assert max(s["mean_error"] for s in accuracy.scores(source.accuracy_rows())) <= 0.12


@cards
@pytest.mark.skipif(not MEASURED.is_dir(), reason="needs the reference data")
def test_on_independent_timings(gpu):
    """`pytest -s` prints the errors."""
    errors = {}

    def score(family, us, *case, **given):
        error = abs(predicted(*case, gpu, **given).predicted_s * 1e6 / float(us) - 1)
        errors.setdefault(family, []).append(error)

    for line in csv.DictReader((MEASURED / f"{gpu[:4]}-matmul.csv").read_text().splitlines()):
        shape = {name: line[name] for name in ("m", "n", "k", "layout")}
        score(line["kind"], line["us"], "matmul", "torch", **shape)
    others = json.loads((MEASURED / f"{gpu[:4]}.json").read_text())
    for case in others["attention"]:
        shape = dict(zip(("batch", "heads", "seq", "head_dim"), case["shape"], strict=True))
        if case["variant"] in ("flash", "cudnn"):
            for direction, us in (("forward", case["us"]), ("backward", case["backward_us"])):
                given = shape | {"causal": case["causal"], "direction": direction}
                score(case["variant"], us, "attention", case["variant"], **given)
    for case in others["gelu"]:
        variant = {"manual": "eager", "neg": "copy"}.get(case["variant"], case["variant"])
        dtype = case["dtype"].removeprefix("torch.")
        score("pointwise", case["us"], "fusion", variant, elements=case["n"], dtype=dtype)
    for case in others["ceilings"]["copy"]:
        score("pointwise", case["cold_us"], "fusion", "copy", elements=case["bytes"] // 4)
    means = {family: fmean(each) for family, each in errors.items()}
    print(gpu, {family: f"{mean:.1%} of {len(errors[family])}" for family, mean in means.items()})
    targets = {"llm": 0.05, "aligned": 0.07, "ragged": 0.15, "pointwise": 0.05}
    assert [family for family, mean in means.items() if mean > targets.get(family, 0.08)] == []


def only_row(gpu, name, **values):
    source, experiment = sources.predicted(gpu), registry.find(name)
    return source.predict([experiment.point(source.device, **values)])[0]


def test_short_sums_pay_for_writing_their_results():
    row = only_row("rtx-5060", "accumulation", length=8, sums=2**21)
    assert row.prediction.time_s > row.roofline_s


def test_a_step_with_nothing_to_train_is_unsupported():
    settings = {"lora_rank": 8, "lora_targets": "qv", "optimizer": "adamw_8bit"}
    row = only_row("h100-sxm", "train_step", model="nemotron-3-nano-30b", layers=1, **settings)
    assert row.status == "unsupported"
