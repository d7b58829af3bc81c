"""What the Training and Inference pages conclude, as data."""

from dataclasses import replace

import pytest
from inference_helpers import deploy

from perfcore import sources
from perfcore.costmodel.timing.collectives import usual_link
from perfcore.llm.configs import load
from perfcore.llm.configs.style import style_of
from perfcore.llm.inference import findings as inference
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.training import findings as training
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import Setup
from perfcore.llm.training.timing import ELEMENTWISE, GEMMS


def step(name="llama-3.2-1b", batch=4, seq=2048, link=None, **setup):
    loaded, card = load.from_preset(name), sources.predicted("h100-sxm").card()
    link = replace(usual_link(card.sheet), own_bytes_per_s=link)
    return Forecast(loaded.model, style_of(loaded), Setup(batch, seq, **setup), card, link)


def served(name="llama-3.1-8b", batch=8, context=2048, **settings):
    return StaticBatch(deploy(name, calibrated=True, **settings), batch, context)


def test_half_of_an_uncompiled_step_is_gemms_and_the_rest_can_be_fused():
    forecast = step()
    finding, operators_s = training.limit(forecast), forecast.step.operators_s
    charted_s = sum(operators_s[name] for name in ("layer GEMMs", "logits GEMM", "attention"))
    assert (finding.cause, finding.share) == (GEMMS, pytest.approx(0.5, abs=0.02))
    assert finding.share == pytest.approx(charted_s / forecast.step.time_s, abs=0.01)
    assert sum(finding.figures.values()) == pytest.approx(1)
    assert "torch.compile" in finding.change


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"batch": 1, "seq": 128}, "host"),
        ({"gpus": 8, "link": 1e9}, "link"),
        ({"batch": 1, "seq": 4096, "attention": "eager"}, ELEMENTWISE),
        ({"precision": "fp32"}, GEMMS),
    ],
)
def test_what_limits_a_step(settings, cause):
    assert training.limit(step(**settings)).cause == cause


@pytest.mark.parametrize(
    ("settings", "cause", "part"),
    [
        ({}, "fits", "activations"),  # 17.1 GB, against 14.8 GB of state
        ({"batch": 8}, "only just fits", "activations"),
        ({"checkpointing": True, "batch": 32}, "does not fit", "logits"),
        ({"batch": 1, "seq": 16}, "fits", "state"),
    ],
)
def test_whether_a_step_fits_and_what_fills_the_card(settings, cause, part):
    forecast = step(**settings)
    assert (training.fit(forecast).cause, training.largest_part(forecast).cause) == (cause, part)


@pytest.mark.parametrize(
    ("name", "settings", "remedies"),
    [
        ("llama-3.2-1b", {"batch": 10}, ["a fused loss", "16-bit precision", "a batch of 8"]),
        (
            "llama-3.1-8b",
            {},
            [
                "16-bit precision and a batch of 2",
                "checkpointing and 16-bit precision",
                "checkpointing and 8-bit AdamW",
            ],
        ),
        ("mixtral-8x7b", {}, ["FSDP over 16 GPUs and checkpointing"]),
        ("llama-3.1-70b", {"seq": 2**20}, []),
    ],
)
def test_the_fewest_changes_that_fit_come_before_more_gpus(name, settings, remedies):
    found = step(name, **settings).remedies
    assert list(found) == remedies and all(other.fits for other in found.values())


@pytest.mark.parametrize(
    ("batch", "phase", "cause", "best"),
    [
        (served(), "decode", "memory", "int4 weights"),
        (served(batch=12, context=32768), "decode", "memory", "an fp8 cache"),
        (served(), "prefill", "compute", "fp8 weights"),
        (served(weights="fp8"), "prefill", "compute", None),
        (served("qwen3-0.6b", ranks=16), "decode", "link", "8 cards"),
    ],
)
def test_a_phase_is_told_the_change_that_gains_most(batch, phase, cause, best):
    finding = inference.limit(batch, phase)
    assert (finding.cause, finding.figures.get("best")) == (cause, best)
    assert best is None or finding.after_s == batch.alternatives[best].phase(phase).time_s


def test_a_batch_that_does_not_fit_is_told_each_single_cure():
    assert inference.misfit(served()) is None
    assert inference.misfit(served("llama-3.1-70b")).figures["cures"] == ["fp8 weights", "2 cards"]
    cures = inference.misfit(served(batch=256)).figures["cures"]
    assert cures[:3] == ["a batch of 249", "a context of 1,992 tokens", "an fp8 cache"]
