"""The card that predictions are made on, and the fit of its architecture."""

import pickle
import runpy
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from helpers import finish, point, predicted

from perfcore import sources
from perfcore.analysis import accuracy
from perfcore.calibration.fitting import log_error
from perfcore.costmodel import fits
from perfcore.costmodel.kernels import Elementwise, KernelCall
from perfcore.costmodel.predict import predict
from perfcore.hardware import catalogue
from perfcore.results import calibrations, cards

ROOT = Path(__file__).parents[1]
HOPPER = fits.fit_for((9, 0))
H100 = "NVIDIA H100 80GB HBM3"


def measure_ceilings(gpu, failing=()):
    gpu.failing = failing
    finish(gpu.source.measure("test", gpu.source.lacking_ceilings()))
    return gpu.source.card()


def times_s(source, experiment, variant, **given):
    (row,) = source.predict([point(experiment, source.device, [variant], **given)])
    return row.predicted_s


def test_a_card_is_resolved_again_only_when_what_it_rests_on_changes(pretend):
    gpu = pretend()
    first = gpu.source.card()
    assert gpu.source.card() is first and first.ceilings.origin == "recorded"
    measured = measure_ceilings(gpu)
    assert gpu.source.card() is measured and measured.ceilings.origin == "measured"
    calibrations.save(replace(calibrations.shipped("h200-sxm"), device=gpu.device))
    assert (measured.kind, gpu.source.card().kind) == ("shipped", "calibrated")


@pytest.mark.parametrize("sheet", catalogue.catalogue().values(), ids=lambda sheet: sheet.key)
def test_a_catalogued_card_is_the_same_however_it_is_found(sheet):
    card = pickle.loads(pickle.dumps(sources.predicted(sheet.key).card()))
    assert cards.catalogued(sheet).record() == card.record()
    assert card.flops_per_s.keys() == sheet.peak_flops_per_s.keys()


@pytest.mark.parametrize("name", [H100, "NVIDIA GH200 480GB", "NVIDIA Z1"])
@pytest.mark.parametrize("failing", ["fp32", "fp16", "launch", "eager_launch"])
def test_one_failed_ceiling_blocks_no_other(pretend, name, failing):
    gpu = pretend(name)
    card, source = measure_ceilings(gpu, [failing]), gpu.source
    assert source.has_ceilings and card.ceilings.origin == "measured"
    assert set(card.ceilings.peak_flops_per_s) == {"fp32", "tf32", "fp16", "bf16", "fp8"} - {
        failing
    }
    assert [note.split()[1] for note in card.notes if "ceiling" in note] == [failing]
    assert [row.variant for row in source.lacking_ceilings()] == [failing]
    for case in [("matmul", "torch"), ("fusion", "eager"), ("attention", "naive")]:
        assert times_s(source, *case) == pytest.approx(predicted(*case).predicted_s, rel=0.6)
    # An unknown card borrows no rate, and a catalogued one has its model's.
    lacks_fp32 = failing == "fp32" and source.sheet is None
    assert (times_s(source, "matmul", "torch", dtype="fp32") is None) == lacks_fp32


def test_a_catalogued_card_whose_copy_failed_keeps_its_models_bandwidth(pretend):
    gpu = pretend()
    usual = gpu.source.card().ceilings
    card = measure_ceilings(gpu, ["copy"])
    assert card.ceilings.bandwidth_bytes_per_s == usual.bandwidth_bytes_per_s
    assert card.ceilings.launch_s != usual.launch_s and len(card.notes) == 1


def test_each_row_knows_its_own_source(pretend):
    recorded, gpu = sources.RecordedSource("h100-sxm"), pretend()
    usual, odd = (point("matmul", gpu.device, ["torch"], m=m) for m in (4096, 4099))
    assert [row.source for row in recorded.rows([usual, odd])] == ["recorded", "predicted"]
    assert [row.source for row in recorded.predict([usual])] == ["predicted"]
    finish(gpu.source.measure("test", gpu.source.rows([odd])))
    assert [row.source for row in gpu.source.rows([usual, odd])] == ["predicted", "live"]


def test_an_elementwise_kind_without_a_fit_is_a_copy_with_a_wide_range():
    card = sources.predicted("h100-sxm").card()
    copy, other = (
        predict([KernelCall(kind, 0, 2**26, kernel=Elementwise(kind, 2**24))], card)
        for kind in ("copy", "never timed")
    )
    assert other.time_s == copy.time_s
    assert other.high_s / other.time_s == pytest.approx(card.spreads["unmodelled"])


def test_a_released_calibration_predicts_as_well_as_it_did():
    stored = calibrations.read(ROOT / "tests" / "stored" / "calibration.json")
    rows = sources.RecordedSource("h100-sxm").using(stored).accuracy_rows()
    assert accuracy.scores(rows)[-1]["mean_error"] < 0.056


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "fit_kernels.py"))


def test_no_fitted_number_is_on_a_bound(script):
    for table in fits.TABLES:
        for name, entry in getattr(HOPPER, table).items():
            for field, value in entry._asdict().items() if ":" not in name else ():
                _, least, most = script["neutral"]((table, name, field))
                assert value == entry._field_defaults[field] or 1.005 * least < value < most / 1.005


def test_the_script_makes_part_of_the_fit_again_from_the_kept_timings(script):
    """The whole takes a minute: `python scripts/fit_kernels.py` must leave the file as it is."""
    gpus = script["ARCHITECTURES"]["hopper"]
    blank = {gpu: script["blank_card"](gpu) for gpu in gpus}
    timed = [each for gpu in gpus for each in script["timings"](gpu)]
    timed = [each for each in timed if each.cost.kernels[0].kernel[0] == "cudnn"]
    timed = [each for each in timed if each.experiment == "attention"]
    shared = {("memory", "all", name): v for name, v in HOPPER.memory["all"]._asdict().items()}
    made = script["fit_architecture"](blank, timed, shared)

    def mean_error(fit):
        cards = {gpu: replace(card, fit=fit) for gpu, card in made.items()}
        return fmean(abs(log_error(t.cost, t.time_s, cards[t.gpu])) for t in timed)

    assert mean_error(made[gpus[0]].fit) == pytest.approx(mean_error(HOPPER), abs=0.005)
    text = script["as_toml"](made[gpus[0]], HOPPER.spreads, len(timed))
    assert fits.parse(text).attention.items() >= made[gpus[0]].fit.attention.items()
