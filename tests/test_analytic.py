"""Worked figures from the literature, which must fall out of the general formulas."""

import pytest
from helpers import predicted
from hypothesis import given, settings
from hypothesis import strategies as st

from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.counts.attention import AttentionShape, fused_cost, naive_cost
from perfcore.costmodel.counts.fusion import elementwise_call, fusion_cost
from perfcore.costmodel.counts.matmul import (
    Tiling,
    alignment,
    matmul_call,
    matmul_cost,
    wave_boundaries,
)
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.predict import predict
from perfcore.costmodel.roofline import attainable_flops_per_s, ridge_flops_per_byte
from perfcore.hardware.device import Device

seeded = settings(derandomize=True, max_examples=60, deadline=None)
CEILINGS = Ceilings(1e12, {"fp32": 1e13, "bf16": 1e14}, 2e-6, 10e-6, "measured")
CARD = Card(Device("cuda", "unknown", 2**30), ceilings=CEILINGS)


def test_the_ridge_of_an_a100():
    assert ridge_flops_per_byte(312e12, 1.5e12) == 208
    assert round(ridge_flops_per_byte(312e12, 1555e9)) == 201
    assert attainable_flops_per_s(104, 312e12, 1.5e12) == 156e12
    assert attainable_flops_per_s(1000, 312e12, 1.5e12) == 312e12


@pytest.mark.parametrize(("dtype", "intensity"), [("fp32", 1 / 8), ("fp16", 1 / 4)])
def test_the_intensity_of_relu(dtype, intensity):
    relu = elementwise_call("relu", 1000, 2, dtype)
    assert relu.flops / relu.traffic_bytes == intensity


def test_a_prediction_charges_each_step_its_own_limit():
    steps = (KernelCall("copy", 0, 1e9, count=2), KernelCall("product", 1e11, 1e8, "bf16"))
    prediction = predict(steps, CARD)
    assert prediction.time_s == pytest.approx(3 * 2e-6 + 2e-3 + 1e-3)
    assert (prediction.low_s, prediction.high_s) == pytest.approx((3e-3, 3.106e-3))
    assert prediction.limit == "memory"


def test_an_eager_call_waits_for_python():
    cost = Cost(0, "fp32", (KernelCall("tiny", 0, 4, count=100),), 0, 0)
    assert predict(cost.kernels, CARD, python_s=CARD.python_s()).time_s == pytest.approx(
        100 * 10e-6
    )


def test_matmul_work_and_traffic():
    cost = matmul_cost(4096, 4096, 4096, "bf16")
    assert (cost.flops, cost.traffic_bytes) == (2 * 4096**3, 3 * 2 * 4096**2)
    assert matmul_cost(16, 32, 64, "fp8").traffic_bytes == 16 * 64 + 64 * 32 + 2 * 16 * 32


def test_small_matmuls_are_launch_bound_and_skinny_ones_memory_bound():
    shapes = [(64, 64, 64), (1, 8192, 8192), (4096, 4096, 4096)]
    limits = [predicted("matmul", "torch", m=m, n=n, k=k).prediction.limit for m, n, k in shapes]
    assert limits == ["launch", "memory", "compute"]


def test_one_more_element_costs_an_a100_a_second_wave():
    fits, spills = (Tiling(size, size, 256, 128, 108) for size in (1792, 1793))
    assert (fits.tiles, fits.waves, spills.tiles, spills.waves) == (98, 1, 120, 2)
    assert Tiling(1793, 1793, 256, 128, 132).waves == 1
    assert wave_boundaries(Tiling(1000, 1000, 256, 128, 108), spills) == [(1793, 1793)]


@seeded
@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 150))
def test_tiles_cover_the_result_exactly(m, n, sm_count):
    tiling = Tiling(m, n, 256, 128, sm_count)
    filled = [share for _, _, share in tiling.slots()]
    assert sum(filled) * 256 * 128 == pytest.approx(m * n)
    assert sum(filled) / len(filled) == pytest.approx(tiling.utilisation)


@seeded
@given(st.integers(1, 2000), st.integers(0, 900), st.integers(1, 5000))
def test_wave_boundaries_match_a_search_of_every_size(start, length, m):
    def at(n):
        return Tiling(m, n, 256, 128, 20)

    every = [(m, n) for n in range(start + 1, start + length + 1) if at(n).waves > at(n - 1).waves]
    assert wave_boundaries(at(start), at(start + length)) == every


def test_padding_the_vocabulary_aligns_it():
    assert (alignment(50257, 768), alignment(50304, 768)) == (1, 128)


@pytest.mark.parametrize(
    ("op", "launches", "passes"), [("gelu", 9, 22), ("sincos", 5, 11), ("softmax", 5, 8)]
)
def test_fusion_saves_launches_and_passes_but_no_arithmetic(op, launches, passes):
    eager, fused = (fusion_cost(op, 1000, "bf16", fused=fused) for fused in (False, True))
    assert (eager.launches, fused.launches) == (launches, 1)
    assert (eager.traffic_bytes, fused.traffic_bytes) == (passes * 2000, 2 * 2000)
    assert eager.flops == fused.flops


def head(seq, head_dim=128, causal=False):
    return AttentionShape(1, 1, 1, seq, head_dim, causal, "fp16")


def test_one_heads_scores():
    assert round(head(2048).score_bytes / 1e6, 1) == 8.4
    assert round(head(16384).score_bytes / 1e6) == 537


def test_naive_intensity_is_half_the_head_size_and_fused_half_the_sequence():
    shape = head(16384)
    assert naive_cost(shape, backward=False).intensity_flops_per_byte == pytest.approx(64, rel=0.02)
    assert fused_cost(shape, 0, backward=False).intensity_flops_per_byte == 16384 / 2


def test_attention_flops_are_useful_work():
    assert 12 * 12 * head(1024, 64).flops(backward=False) == 38_654_705_664  # GPT-2 small
    assert head(1024, causal=True).flops(backward=True) == head(1024).flops(backward=False) * 1.25
    causal = naive_cost(head(1024, causal=True), backward=False)
    assert causal.executed_flops > 2 * causal.flops


@pytest.mark.parametrize(
    ("variant", "given", "peak_bytes"),
    [
        ("naive", {}, 4_362_076_160),
        ("flash", {}, 68_157_464),
        ("cudnn", {}, 67_109_136),
        ("flash", {"batch": 1, "heads": 4, "seq": 2048}, 10_584_088),  # splits its keys
        ("flash", {"batch": 2, "heads": 8, "kv_heads": 2, "seq": 256, "head_dim": 160}, 13_975_576),
        ("naive", {"kv_heads": 4, "causal": True, "direction": "backward"}, 6_509_559_808),
        ("flash", {"kv_heads": 4, "causal": True, "direction": "backward"}, 504_365_056),
        ("cudnn", {"kv_heads": 4, "causal": True, "direction": "backward"}, 370_147_584),
    ],
)
def test_attention_memory_matches_peaks_measured_on_an_h100(variant, given, peak_bytes):
    row = predicted("attention", variant, **given)
    assert row.predicted_memory_bytes == pytest.approx(peak_bytes, rel=1e-4)


def test_kv_projections_turn_compute_bound_near_as_many_tokens_as_the_ridge():
    def intensity(tokens):
        step = matmul_call("K, V", tokens, 2 * 8192, 8192, "bf16")
        return step.flops / step.traffic_bytes

    assert intensity(208) < 208 < intensity(220)
