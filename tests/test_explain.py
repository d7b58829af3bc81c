"""The sentence under the chart must follow from the numbers beside it."""

import pytest
from helpers import predicted

from perfcore.analysis.explain import caveats, explain, explanation, formula, slowest_kernel
from perfcore.results.types import Measurement
from perfcore.ui.why import check_outcome


def timed(row, gap, **fields):
    """The row as if it had taken `gap` times its prediction."""
    case = (row.experiment.name, row.variant, row.case.params, "burst", "ok")
    row.measurement = Measurement(*case, time_s=gap * row.predicted_s, **fields)
    return row


def square(size, variant="torch", gpu="a100-sxm-40gb"):
    return predicted("matmul", variant, gpu, m=size, n=size, k=size)


@pytest.mark.parametrize(
    ("row", "cause", "figures"),
    [
        (timed(square(1793), 1), "alignment", {"padded": ["N to 1856", "K to 1856"]}),
        (timed(square(1793), 0.2), "compute", {}),  # no cliff
        (square(2112, "triton_128x256", "h100-sxm"), "partial wave", {"idle_sms": 111, "sms": 132}),
        (predicted("matmul", "torch", m=512, n=2048, k=10584), "alignment", {}),
        (predicted("matmul", "torch", m=1), "memory", {"smallest": "M"}),
        (predicted("matmul", "triton", m=128, n=128), "partial wave", {}),
        (predicted("matmul", "triton", m=8, n=50257), "memory", {}),
        (timed(square(32), 1), "launch", {}),
        (timed(square(8192), 1.15, throttle=["power cap"]), "power", {}),
        (timed(square(8192), 3, throttle=["power cap"]), "compute", {}),
        (timed(predicted("fusion", "eager"), 1), "memory", {"launches": 9, "passes": 22}),
        (predicted("attention", "naive"), "memory", {"level": "DRAM", "passes": 4}),
        (predicted("attention", "naive", seq=32768), "capacity", {}),
    ],
)
def test_the_limit_and_its_figures(row, cause, figures):
    finding = explain(row)
    assert (finding.subject, finding.cause) == (row.variant, cause)
    assert {name: finding.figures[name] for name in figures} == figures


def test_a_limit_is_only_expected_until_a_measurement_bears_it_out():
    rows = square(8192), timed(square(8192), 3), timed(square(8192), 1)
    assert [explain(row).origin for row in rows] == ["predicted", "predicted", ""]


def test_a_fused_kernel_is_held_against_a_copy_only_when_it_is_slower():
    assert "copy_share" not in explain(timed(predicted("fusion", "triton"), 1)).figures
    assert explain(timed(predicted("fusion", "builtin"), 1.6)).figures["copy_share"] < 1 / 1.5


@pytest.mark.parametrize(
    ("row", "causes"),
    [
        (timed(square(8192), 1), []),
        (timed(square(1793), 0.2), ["quicker"]),
        (predicted("fusion", "eager", "l40s", elements=2**22), ["cached"]),
        (timed(square(8192), 3, throttle=["power cap"]), ["unexplained", "throttled"]),
        (timed(square(8192), 1, time_low_s=1e-3, time_high_s=9e-3), ["noisy"]),
    ],
)
def test_caveats(row, causes):
    assert [each.cause for each in caveats(row)] == causes


def test_what_throttling_cannot_account_for_is_unexplained():
    unexplained, _ = caveats(timed(square(8192), 3, throttle=["power cap"]))
    assert unexplained.figures["unexplained_share"] == pytest.approx(0.63, abs=0.02)


def test_variants_with_the_same_limit_share_a_line():
    rows = [predicted("fusion", name) for name in ("eager", "triton", "compiled")]
    assert len(explanation(rows)) == 2


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_passes_over_the_scores_are_those_of_the_cost(direction, causal):
    row = predicted("attention", "naive", direction=direction, causal=causal, head_dim=16)
    figures = explain(row).figures
    assert figures["passes"] == row.cost.traffic_bytes // figures["score_bytes"]


def test_the_slowest_kernel_of_a_chain_is_named():
    row = predicted("attention", "naive")
    figures = slowest_kernel(row).figures
    assert figures["name"] == "softmax" and 0.4 < figures["time_s"] / row.predicted_s < 1
    assert figures["moved_bytes_per_s"] * figures["time_s"] == pytest.approx(2 * 2**31)
    assert slowest_kernel(predicted("attention", "flash")) is None


def test_a_check_blames_only_the_side_that_gave_no_time():
    before, after = square(1793), timed(square(1856), 1)
    assert check_outcome(before, after) is None  # the change alone has been measured
    before.measurement, before.status = (
        Measurement("matmul", "torch", {}, "burst", "failed"),
        "failed",
    )
    assert check_outcome(before, after).figures == {"status": "failed"}


def test_the_formula_holds_the_rows_numbers():
    text = "\n".join(formula(square(4096)))
    assert "2 · 4096 · 4096 · 4096" in text
    assert "max(137 GFLOP / 312 TFLOP/s, 101 MB / 1,555 GB/s) = 441 µs" in text


@pytest.mark.parametrize(("contended", "reused"), [(False, True), (True, False)])
def test_a_contended_timing_is_not_reused(contended, reused):
    row = timed(square(4096), 1, contended=contended)
    row.measurable = True
    assert row.needs_timing != reused
