"""The small decoder's counts, against hand-worked and measured figures."""

import pytest
from helpers import predicted

from perfcore.experiments.kv_cache import cache_bytes, model_bytes, most_that_fits


@pytest.mark.parametrize(("layers", "expected"), [(32, 134_217_728), (28, 117_440_512)])
def test_the_cache_is_sized_by_kv_heads(layers, expected):
    params = predicted("kv_cache", "cached", layers=layers, heads=32, kv_heads=8).case.params
    assert cache_bytes(params, context=1024, batch=1) == expected


@pytest.mark.parametrize("axis", ["context", "batch"])
def test_the_cache_fills_the_card_exactly_where_predictions_stop_fitting(axis):
    params, _, device = predicted("kv_cache", "cached", kv_heads=1, context=32768).case
    most = most_that_fits(params, axis, device)
    rows = [predicted("kv_cache", "cached", **params | {axis: most + by}) for by in (0, 1)]
    assert [row.status for row in rows] == ["ok", "out_of_memory"]


@pytest.mark.parametrize(("kv_heads", "peak_bytes"), [(4, 643_608), (1, 1_159_704)])
def test_decoding_memory_matches_peaks_measured_on_an_h200(kv_heads, peak_bytes):
    row = predicted("kv_cache", "cached", "h200-sxm", kv_heads=kv_heads)
    assert row.predicted_memory_bytes == pytest.approx(peak_bytes, rel=1e-3)


def test_decoding_is_memory_bound_and_feeding_the_context_again_compute_bound():
    cached, uncached = (predicted("kv_cache", name) for name in ("cached", "uncached"))
    assert cached.cost.flops == uncached.cost.flops
    assert [row.prediction.limit for row in (cached, uncached)] == ["memory", "compute"]
    params = cached.case.params  # of the embedding table, one row is read
    assert cached.cost.traffic_bytes < model_bytes(params) + cache_bytes(params)
    assert uncached.cost.input_bytes == model_bytes(params)


def test_fp32_doubles_every_byte():
    half, full = (predicted("kv_cache", "cached", dtype=dtype).cost for dtype in ("bf16", "fp32"))
    assert (full.traffic_bytes, full.input_bytes) == (2 * half.traffic_bytes, 2 * half.input_bytes)


def test_batching_and_grouped_queries_raise_decode_intensity():
    def intensity(kv_heads, batch):
        row = predicted("kv_cache", "cached", kv_heads=kv_heads, batch=batch, context=8192)
        return row.cost.intensity_flops_per_byte

    assert intensity(16, 1) < intensity(16, 32) < intensity(4, 32) < intensity(1, 32)
