"""The further variants of the matmul and linear experiments, and the ladder of the matmul's."""

import shutil

import pytest
import torch
from cuda_on_host import OnHost
from helpers import point, settle
from page_helpers import press, visit

from perfcore import sources
from perfcore.analysis.causes import waterfall_s
from perfcore.costmodel.counts.matmul import gemm_cost, with_plan
from perfcore.costmodel.kernels import Gemm
from perfcore.experiments.matmul import LADDER, PLAN_VARIANTS
from perfcore.experiments.spec import Case
from perfcore.hardware import local
from perfcore.kernels import _nvrtc
from perfcore.kernels.plans import Plan
from perfcore.kernels.quantize import quantize
from perfcore.measure.check import check
from perfcore.results.types import Measurement, Point
from perfcore.ui.matmul import ladder
from perfcore.workloads import factory
from perfcore.workloads.linear import torch_int4_operands

THIN = {"m": 8, "n": 2560, "k": 12288}


def predicted(experiment, variants, gpu="h100-sxm", to_measure=False, **given):
    source = sources.predicted(gpu)
    params = point(experiment, source.device, **given).params
    return source.predict([Point(experiment, params, (*variants,))], to_measure=to_measure)


@pytest.mark.parametrize(
    ("sizes", "best"),
    [({"m": 8, "n": 768, "k": 12288}, "cuda_split_k"), (dict.fromkeys("mnk", 1536), "cuda_fitted")],
)
def test_the_step_that_gains_most(sizes, best):
    climbed = ladder.steps(predicted("matmul", LADDER, **sizes), "measured")
    assert ladder.finding(climbed).subject == best
    assert min(step.gain for step in climbed[4:]) > 0.97  # Triton's own rule can pick a worse tile


def test_the_gain_from_tma_names_the_padding_on_misaligned_rows():
    rows = predicted("matmul", LADDER, **dict.fromkeys("mnk", 1793))
    found = ladder.finding(ladder.steps(rows, "measured"))
    assert found.subject == "triton_128x128" and "padded" in found.text


def test_a_gain_never_divides_a_measurement_by_a_prediction():
    rows = predicted("matmul", [*LADDER][:3], **THIN)
    for row, time_s in zip(rows, (6.0, 2.0), strict=False):
        row.measurement = Measurement("matmul", row.variant, THIN, "burst", "ok", time_s=time_s)
    first, second = ladder.steps(rows, "recorded")
    assert first[1:] == (3, "recorded")
    assert second[1:] == (rows[1].predicted_s / rows[2].predicted_s, "predicted")


def test_the_pages_button_measures_every_step(pretend):
    source = pretend().source
    press(settle(visit("matmul", start=512, stop=512, size=512)), "Measure the ladder")
    assert {each.variant for each in source.measurements("matmul").values()} == {"torch", *LADDER}


def test_the_untiled_kernel_loses_nothing_to_misalignment():
    rows = predicted("matmul", LADDER, **THIN)
    assert abs(waterfall_s(rows[0])["misalignment"]) < 1e-12  # the untiled kernel's transposing


def test_a_misaligned_result_alone_does_not_narrow_the_pointer_kernels_loads():
    aligned_s, odd_n_s, odd_k_s = (
        predicted("matmul", ["triton_pointers"], m=4096, n=n, k=k)[0].predicted_s
        for n, k in ((4096, 4096), (4095, 4096), (4096, 4095))
    )
    assert aligned_s < odd_n_s < 1.5 * aligned_s < odd_k_s / 2


def test_only_a_split_with_a_second_kernel_holds_its_partial_sums_in_memory():
    gemm, plan = Gemm(8, 2557, 12288, "bf16"), Plan(64, 16, split=3)
    held = [
        with_plan(gemm_cost(gemm), gemm, each, 132).memory_bytes - 2 * 8 * 2557
        for each in (plan, plan._replace(in_cluster=True))
    ]
    assert held == [3 * 8 * 2560 * 4, 0]


@pytest.mark.parametrize("gpu", ["h200-sxm", "h20"])
def test_idle_sms_never_lift_the_others_past_their_peak(gpu):
    (row,) = predicted("matmul", ["cuda"], gpu, sms=8)
    assert 1 <= row.predicted_s / row.roofline_s < 1.1


def test_one_launch_pads_both_operands():
    (row,) = predicted("matmul", ["cuda"], m=512, n=1024, k=1023)
    assert [call.traffic_bytes for call in row.cost.kernels[1:]] == [2 * 2 * 1536 * 1023]
    assert waterfall_s(row)["misalignment"] > 0


@pytest.mark.parametrize("given", [{"gpu": "a100-sxm-40gb"}, {"dtype": "fp8"}], ids=str)
def test_a_plan_is_refused_where_its_kernel_cannot_run(given):
    assert {row.status for row in predicted("matmul", PLAN_VARIANTS, **given)} == {"unsupported"}


@pytest.mark.parametrize(("gpu", "shown"), [("h100-sxm", True), ("a100-sxm-40gb", False)])
def test_the_page_opens_with_the_cuda_kernel_where_it_can_run(gpu, shown):
    app = visit("matmul", unfold=False, source=f"predicted-{gpu}", start=512, stop=512, size=512)
    assert any("cuda" in metric.label for metric in app.metric) == shown


def test_a_large_untiled_product_is_predicted_only():
    (row,) = predicted("matmul", ["untiled"], to_measure=True, **dict.fromkeys("mnk", 16384))
    assert row.predicted_s > 1 and not row.measurable


def checked(experiment, variant, device, **given):
    case = Case(point(experiment, device, **given).params, variant, device)
    workload = factory.build(experiment, case)
    return check(workload, inputs := workload.inputs(), workload.bind(inputs)())


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_the_untiled_kernel_thread_by_thread(monkeypatch, tmp_path, layout):
    monkeypatch.setattr(_nvrtc, "launch", OnHost(tmp_path))
    assert checked("matmul", "untiled", local.cpu(), m=19, n=35, k=27, layout=layout) < 1e-6


@pytest.mark.skipif(bool(local.gpus()), reason="they run for real below")
def test_the_workloads_pass_their_check_in_the_interpreter():
    sizes = {"n": 9, "k": 130, "dtype": "fp16"}
    assert checked("matmul", "triton", local.cpu(), m=3, **sizes) < 1e-3


def test_torchs_int4_operands_stand_for_the_same_weights():
    weight = quantize(torch.randn(16, 256).bfloat16(), 4)
    pairs, scales = torch_int4_operands(weight)
    assert (pairs.dtype, pairs.shape, scales.shape) == (torch.uint8, (16, 128), (2, 16, 2))
    fields = torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1).int()
    packed = torch._convert_weight_to_int4pack_for_cpu(fields, 8)
    x = torch.eye(256).bfloat16()
    product = torch._weight_int4pack_mm_for_cpu(x, packed, 128, scales)
    assert torch.equal(product.T, weight.dequantize().bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experiment", "variants", "given"),
    [
        ("matmul", LADDER, THIN),
        ("matmul", LADDER, {"m": 1531, "n": 1533, "k": 777, "layout": "nn"}),
        ("linear", ["int4", "torch_int4"], {"tokens": 5, "n": 1000, "k": 1152}),
    ],
)
def test_each_variant_passes_its_check_on_a_card(experiment, variants, given):
    device = local.gpus()[0]
    if experiment == "matmul" and device.capability[0] != 9:
        pytest.skip("the ladder's last steps need Hopper")
    for variant in variants:
        assert checked(experiment, variant, device, **given) < 8e-3
