"""The sentence under the chart must follow from the numbers beside it."""

import pytest
from helpers import predicted

from perfcore.analysis.explain import explain, formula
from perfcore.hardware import catalogue
from perfcore.results.types import Measurement


def timed(row, gap, **fields):
    """The row as if it had taken `gap` times its prediction."""
    case = (row.experiment.name, row.variant, row.case.params, "burst", "ok")
    row.measurement = Measurement(*case, time_s=gap * row.predicted_s, **fields)
    return row


def square(size, variant="torch", gpu="a100-sxm-40gb"):
    return predicted("matmul", variant, gpu, m=size, n=size, k=size)


@pytest.mark.parametrize(
    ("row", "limit", "words"),
    [
        (timed(square(1793), 1), "alignment", "Pad N to 1856 and K to 1856"),
        (timed(square(1793), 0.2), "compute", "quicker than the model can explain"),  # no cliff
        (square(2112, "triton_128x256", "h100-sxm"), "partial wave", "111 of 132 SMs idle"),
        (predicted("matmul", "torch", m=512, n=2048, k=10584), "alignment", "inside a cache line"),
        (predicted("matmul", "torch", m=1), "memory", "A larger M"),
        (predicted("matmul", "triton", m=128, n=128), "partial wave", "SMs idle"),
        (predicted("matmul", "triton", m=8, n=50257), "memory", "limited by memory"),
        (predicted("fusion", "eager", "l40s", elements=2**22), "memory", "partly stay in L2"),
        (timed(square(32), 1), "launch", "Batch several"),
        (timed(square(8192), 1.15, throttle=["power cap"]), "power", "power cap"),
        (
            timed(square(8192), 3, throttle=["power cap"]),
            "compute",
            "62% of that time is unexplained",
        ),
        (timed(square(8192), 3), "compute", "should be limited by"),
        (square(8192), "compute", "should be limited by compute: predicted"),
        (timed(predicted("fusion", "eager"), 1), "memory", "9 operators make 22 passes"),
        (timed(predicted("fusion", "triton"), 1), "memory", "only fewer bytes help"),
        (timed(predicted("fusion", "builtin"), 1.6), "memory", "a better kernel"),
        (predicted("attention", "naive", seq=32768), "capacity", "will not fit"),
    ],
)
def test_the_limit_and_the_advice(row, limit, words):
    finding = explain(row)
    assert finding.limit == limit
    assert words in finding.text


def test_the_formula_holds_the_rows_numbers():
    text = "\n".join(formula(square(4096), catalogue.by_key("a100-sxm-40gb"), None))
    assert "2 · 4096 · 4096 · 4096" in text
    assert "max(137 GFLOP / 312 TFLOP/s, 101 MB / 1,555 GB/s) = 441 µs" in text


@pytest.mark.parametrize(("contended", "reused"), [(False, True), (True, False)])
def test_a_contended_timing_is_not_reused(contended, reused):
    row = timed(square(4096), 1, contended=contended)
    row.measurable = True
    assert row.needs_timing != reused
