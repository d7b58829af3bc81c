"""The training formulas against worked figures, the model's own counts and measured steps."""

import json
from dataclasses import replace

import pytest
from random_configs import random_config

from perfcore import sources
from perfcore.costmodel.timing.collectives import usual_link
from perfcore.hardware.device import RUNTIME_BYTES
from perfcore.llm import model as counts
from perfcore.llm.configs import load
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.families import families
from perfcore.llm.configs.style import is_checked, style_of
from perfcore.llm.training.budget import Run
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.passes import segments
from perfcore.llm.training.setup import SHARDINGS, Setup
from perfcore.llm.training.timing import exchange

H100 = sources.predicted("h100-sxm")


def forecast(model, setup, capacity_bytes=80 * 10**9):
    loaded = load.from_preset(model) if isinstance(model, str) else model
    device = replace(H100.device, memory_bytes=int(capacity_bytes) + RUNTIME_BYTES)
    card = replace(H100.card().at_ceilings, device=device)
    return Forecast(loaded.model, style_of(loaded), setup, card, usual_link(card.sheet))


@pytest.mark.parametrize(
    ("gpu", "precision", "falls_back"),
    [("t4", "autocast", True), ("a10", "autocast", False), ("h100-sxm", "fp32", True)],
)
def test_grouped_queries_store_scores_where_no_fused_backend_takes_them(gpu, precision, falls_back):
    loaded, card = load.from_preset("llama-3.2-1b"), sources.predicted(gpu).card()
    short, long = (
        Forecast(loaded.model, style_of(loaded), Setup(batch, 4096 // batch, precision), card, 1e9)
        for batch in (2, 1)
    )
    more_bytes = long.memory.total_bytes - short.memory.total_bytes
    saved_score_bytes = 16 * 32 * 4 * 4096**2 / 2  # 16 layers of 32 heads, less the short ones'
    assert more_bytes == pytest.approx(falls_back * saved_score_bytes, abs=0.2 * saved_score_bytes)


def test_70b_on_15t_tokens_takes_143_9_days():
    run = Run(70e9, 15e12, 1024, H100.sheet.peak_flops_per_s["bf16"], 0.5, 2.0, 70e9, 80e9, 16)
    assert run.flops == pytest.approx(6.3e24)
    assert round(run.days, 1) == 143.9
    assert run.cost == pytest.approx(2 * 1024 * 24 * run.days)
    assert replace(run, gpus=8).gpu_hours == pytest.approx(run.gpu_hours)


def test_eight_80_gb_cards_hold_40b():
    assert Run(1, 1, 8, 1, 1, 1, 1, 80e9, Setup(1, 1).stored.state_bytes).largest_model == 40e9


@pytest.mark.parametrize("family", families())
def test_the_trace_reaches_every_weight_and_every_product(family):
    for seed in range(6):
        loaded = describe(random_config(family, seed), family)
        model, setup = loaded.model, Setup(3, 16, attention="eager", checkpointing=seed % 2 == 1)
        traced = sum(s.gradient_bytes for s in segments(model, style_of(loaded), setup)) // 4
        sinks = sum(a.heads for a in model.attentions if getattr(a, "sinks", False))
        unused = 0  # the output bias of a shared expert of no width
        for layer in model.layers:
            if (shared := getattr(layer.mlp, "shared", None)) and not shared.hidden:
                unused += shared.width
        assert traced == counts.parameters(model) - sinks - unused
        costs = forecast(loaded, setup).step.costs
        forward = sum(cost.flops for group, cost in costs.items() if group.phase == "forward")
        whole_squares = sum(block.flops_per_pair() * 16**2 for block in model.attentions)
        assert forward == 3 * (16 * counts.weight_flops_per_token(model) + whole_squares)


def test_the_peak_moves_from_the_gradients_to_the_logits():
    small, large = (forecast("llama-3.2-1b", Setup(*shape)) for shape in ((1, 16), (4, 2048)))
    assert (small.peak.phase, small.peak.segment) == ("backward", 0)
    assert small.memory.gradients >= small.memory.weights
    assert (large.peak.segment, large.memory.gradients) == (17, 0)
    # The log-probabilities, their gradient and the logits' gradient, in fp32.
    assert large.memory.logits == pytest.approx(3 * 4 * 4 * 2048 * 128256, rel=1e-6)


@pytest.mark.parametrize("name", ["gpt2", "qwen3-0.6b", "llama-3.2-3b"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_largest_batch_fits_and_one_more_does_not(name, checkpointing):
    first = forecast(name, Setup(1, 1024, checkpointing=checkpointing))
    at, beyond = (first.under(batch=first.largest_batch + n) for n in (0, 1))
    assert at.fits and not beyond.fits


def test_a_model_that_outgrows_the_card_is_told_how_many_it_needs():
    big = forecast("llama-3.1-70b", Setup(1, 2048))
    assert big.largest_batch == 0
    assert big.fewest_gpus() == 32  # 16 hold its 1,129 GB of state, but not a step too
    assert forecast("llama-3.1-70b", Setup(1, 2**20)).fewest_gpus() is None


def test_checkpointing_trades_time_for_memory():
    plain = forecast("llama-3.1-8b", Setup(2, 4096, "half"))
    checkpointed = plain.under(checkpointing=True)
    assert checkpointed.memory.total_bytes < plain.memory.total_bytes
    assert 1.15 < checkpointed.step.time_s / plain.step.time_s < 4 / 3
    assert checkpointed.step.useful_flops == plain.step.useful_flops


def test_each_stage_of_sharding_divides_one_more_part():
    count = load.from_preset("llama-3.1-8b").parameters
    held = [
        forecast("llama-3.1-8b", Setup(1, 512, "master", gpus=8, sharding=name)).timeline.resident
        for name in SHARDINGS
    ]
    assert [memory.optimizer for memory in held] == [12 * count, *[12 * count // 8] * 3]
    assert [memory.gradients for memory in held] == [2 * count] * 2 + [2 * count // 8] * 2
    assert [memory.weights for memory in held[:3]] == [2 * count] * 3
    assert 2 * count / 8 < held[3].weights < 2 * count / 3


def test_fsdp_beats_one_gpu_only_by_work_that_it_does_not_do():
    def step(precision, **settings):
        return forecast("llama-3.2-1b", Setup(4, 2048, precision, **settings)).step

    alone, copied = step("half"), step("half", gpus=8)
    sharded = step("half", gpus=8, sharding="weights")
    saved_s = alone.operators_s["optimizer"] - sharded.operators_s["optimizer"]
    added_s = sharded.operators_s["FSDP copies"] + sharded.exposed_s
    assert saved_s == pytest.approx(7 / 8 * alone.operators_s["optimizer"], rel=0.02)
    assert sharded.time_s == pytest.approx(alone.time_s - saved_s + added_s)
    assert alone.time_s < copied.time_s == pytest.approx(alone.time_s + copied.link_s / 16)
    # Under autocast it gathers bf16 weights, so it runs the bf16 model's kernels and casts nothing.
    mixed = step("autocast", gpus=8, sharding="weights")
    assert "autocast copies" not in mixed.operators_s
    assert alone.time_s < mixed.time_s < step("autocast").time_s


def test_an_all_reduce_sends_twice_the_other_gpus_share():
    gpt2 = load.from_preset("gpt2")

    def sent_bytes(**settings):
        return exchange(gpt2.model, style_of(gpt2), Setup(1, 128, "half", **settings)).sent_bytes

    whole_bytes, adapter_bytes = 2 * gpt2.parameters, 4 * 12 * 8 * (768 + 3 * 768)
    assert sent_bytes(gpus=4) == 2 * 3 / 4 * whole_bytes
    assert sent_bytes(gpus=4, sharding="weights") == 3 * 3 / 4 * whole_bytes
    assert sent_bytes(gpus=4, lora_rank=8, lora_targets="qv") == 2 * 3 / 4 * adapter_bytes
    assert sent_bytes() == 0


def test_an_activation_that_is_not_traced_makes_a_model_approximate():
    config = json.loads(load.from_preset("llama-2-7b").config_json)
    assert is_checked(describe(config, "plain"))
    assert not is_checked(describe(config | {"hidden_act": "quick_gelu"}, "other"))
    assert not is_checked(load.from_preset("mixtral-8x7b"))
