"""Predictions against real H100 steps of the Llama-3.2-1B shape. `pytest -s` prints the errors."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from perfcore import sources
from perfcore.analytic.training.forecast import Forecast
from perfcore.analytic.training.setup import Setup
from perfcore.models import load
from perfcore.models.style import style_of

MEASURED = Path(__file__).parents[2] / "shared" / "data" / "measured" / "h100.json"
DATASHEET = sources.predicted("h100-sxm").ceilings()

pytestmark = pytest.mark.skipif(not MEASURED.exists(), reason="needs the reference data")


@pytest.fixture(scope="module")
def h100():
    return json.loads(MEASURED.read_text())


def forecasts(h100, ceilings):
    loaded = load.from_preset("llama-3.2-1b")
    for case in h100["llama_1b_training"]:
        setup = Setup(case["batch"], case["seq"])
        memory_bytes = h100["device"]["memory"]
        yield case, Forecast(loaded.model, style_of(loaded), setup, memory_bytes, ceilings, 1e9)


def measured_ceilings(h100):
    rates, largest_copy = h100["ceilings"], h100["ceilings"]["copy"][-1]
    launches = h100["profiler_residue"]["before"]
    return replace(
        DATASHEET,
        bandwidth_bytes_per_s=largest_copy["bytes"] / largest_copy["cold_us"] * 1e6,
        peak_flops_per_s={dtype: rates[dtype] * 1e12 for dtype in ("bf16", "fp32")},
        launch_s=launches["graph_us"] * 1e-6,
        eager_launch_s=launches["eager_us"] * 1e-6,
        origin="measured",
    )


def test_memory_grows_with_the_tokens_as_it_did_on_the_card(h100):
    gaps_bytes = []
    for case, forecast in forecasts(h100, DATASHEET):
        predicted_bytes = forecast.memory.total_bytes
        print(f"\n{case}: {predicted_bytes:,} B, {predicted_bytes / case['peak'] - 1:+.1%}", end="")
        gaps_bytes.append(case["peak"] - predicted_bytes)
    # Each measured peak is above the prediction by the same amount, whatever the batch.
    assert max(gaps_bytes) - min(gaps_bytes) < 5e6
    assert 0 <= min(gaps_bytes) < 1.2e9


def test_the_step_time_is_a_best_case(h100):
    for ceilings in (DATASHEET, measured_ceilings(h100)):
        for case, forecast in forecasts(h100, ceilings):
            predicted_ms = forecast.step.time_s * 1e3
            error = predicted_ms / case["ms"] - 1
            print(f"\n{case}, {ceilings.origin}: {predicted_ms:.1f} ms, {error:+.1%}", end="")
            assert -0.6 < error < 0
