"""Predictions against real H100 steps of the Llama-3.2-1B shape. `pytest -s` prints the errors."""

import json
from pathlib import Path

import pytest

from perfcore import sources
from perfcore.costmodel.timing.collectives import usual_link
from perfcore.llm.configs import load
from perfcore.llm.configs.style import style_of
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import Setup

MEASURED = Path(__file__).parents[2] / "shared" / "data" / "measured" / "h100.json"

pytestmark = pytest.mark.skipif(not MEASURED.exists(), reason="needs the reference data")


@pytest.fixture(scope="module")
def h100():
    return json.loads(MEASURED.read_text())


def forecasts(h100):
    loaded, source = load.from_preset("llama-3.2-1b"), sources.predicted("h100-sxm")
    hardware = (source.card(), usual_link(source.sheet))
    for case in h100["llama_1b_training"]:
        setup = Setup(case["batch"], case["seq"])
        yield case, Forecast(loaded.model, style_of(loaded), setup, *hardware)


def test_memory_grows_with_the_tokens_as_it_did_on_the_card(h100):
    gaps_bytes = []
    for case, forecast in forecasts(h100):
        predicted_bytes = forecast.memory.total_bytes
        print(f"\n{case}: {predicted_bytes:,} B, {predicted_bytes / case['peak'] - 1:+.1%}", end="")
        gaps_bytes.append(case["peak"] - predicted_bytes)
    # Each measured peak is above the prediction by the same amount, whatever the batch.
    assert max(gaps_bytes) - min(gaps_bytes) < 5e6
    assert 0 <= min(gaps_bytes) < 1.2e9


def test_the_step_time_is_within_10_percent_where_the_gpu_is_the_limit(h100):
    limited_by_python = []
    for case, forecast in forecasts(h100):
        step = forecast.step
        error = step.time_s * 1e3 / case["ms"] - 1
        print(f"\n{case}: {step.time_s * 1e3:.1f} ms, {error:+.1%}", end="")
        limited_by_python.append(step.host_s > step.kernels_s)
        assert abs(error) < (0.2 if limited_by_python[-1] else 0.1)
    assert limited_by_python == [case["seq"] == 1024 for case in h100["llama_1b_training"]]
