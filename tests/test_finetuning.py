"""LoRA, QLoRA, 8-bit AdamW, a fused loss and torch.compile, against worked figures."""

import json
from dataclasses import replace

import pytest
import torch
from random_configs import random_config

from perfcore import sources
from perfcore.analysis.training import forecast_of
from perfcore.llm.configs import load
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.families import families
from perfcore.llm.training import findings, ranking
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.passes import segments
from perfcore.workloads import fused_loss

LLAMA_8B_LINEARS = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)


def plan(model="llama-3.1-8b", gpu="h100-sxm", **settings):
    loaded = load.from_preset(model) if isinstance(model, str) else model
    settings = {"batch": 1, "seq": 2048, "precision": "half"} | settings
    return forecast_of(loaded, settings, sources.predicted(gpu).card(), None)


MIXTRAL_ATTENTION = 2 * (4096 + 4096) + 2 * (4096 + 1024)
MIXTRAL_EXPERT = 2 * (4096 + 2 * 14336) + (14336 + 4096)  # gate and up are one, of twice the rank
DEEPSEEK_QV = (1536 + 128 * 192) + (512 + 128 * 256)


@pytest.mark.parametrize(
    ("model", "targets", "per_rank"),
    [
        ("llama-3.1-8b", "qv", 32 * ((4096 + 4096) + (4096 + 1024))),
        ("llama-3.1-8b", "attention", 32 * MIXTRAL_ATTENTION),
        ("llama-3.1-8b", "all", 32 * (MIXTRAL_ATTENTION + 3 * (4096 + 14336))),
        ("gpt2", "qv", 12 * (768 + 2304)),
        ("gpt2", "all", 12 * ((768 + 2304) + (768 + 768) + 2 * (768 + 3072))),
        ("mixtral-8x7b", "all", 32 * (MIXTRAL_ATTENTION + (4096 + 8) + 8 * MIXTRAL_EXPERT)),
        ("gpt-oss-20b", "all", 24 * (2 * (2880 + 4096) + 2 * (2880 + 512))),
        ("deepseek-v3", "qv", 61 * DEEPSEEK_QV),
        ("deepseek-v3", "attention", 61 * (DEEPSEEK_QV + 3 * 7168 + 1536 + 576 + 128 * 128)),
        ("gemma-3-27b", "qv", 62 * ((5376 + 4096) + (5376 + 2048))),
    ],
)
def test_trainable_parameters(model, targets, per_rank):
    assert plan(model, lora_rank=8, lora_targets=targets).trainable_parameters == 8 * per_rank


@pytest.mark.parametrize("family", families())
def test_every_adapter_and_nothing_else_gets_a_gradient(family):
    loaded = describe(random_config(family, 0), family)
    for targets, compiled in (("qv", False), ("all", True)):
        step = plan(loaded, seq=16, lora_rank=2, lora_targets=targets, compiled=compiled)
        traced = segments(step.model, step.style, step.setup)
        assert sum(each.gradient_bytes for each in traced) == 4 * step.trainable_parameters


def test_a_frozen_model_costs_its_weights_and_an_adapter_16_bytes():
    step = plan(lora_rank=16, accumulation=2)
    assert step.timeline.resident[:3] == (
        2 * 8_030_261_248 + 4 * 41_943_040,
        *(n * 41_943_040 for n in (4, 8)),
    )


def test_a_frozen_weight_takes_two_products_of_three():
    def gemm_flops(**settings):
        costs = plan(checkpointing=True, **settings).step.costs
        own = (c for group, c in costs.items() if group.operator == "layer GEMMs")
        return sum(cost.flops for cost in own)

    one_pass, down = 2 * 2048 * LLAMA_8B_LINEARS, 2 * 2048 * 32 * 4096 * 14336
    assert gemm_flops() == 4 * one_pass - down  # recomputation stops before the last product
    assert gemm_flops(lora_rank=8, lora_targets="qv") == 3 * one_pass - down
    assert gemm_flops(lora_rank=8) == 3 * one_pass  # that layer's adapter comes after it


def test_nf4_takes_4_127_bits_and_widens_each_weight_for_each_product():
    plain, nf4 = (plan(lora_rank=16, base=base) for base in ("bf16", "nf4"))
    bits = 4 + 8 / 64 + 32 / (64 * 256)
    saved_bytes = plain.memory.weights - nf4.memory.weights
    assert saved_bytes == pytest.approx(LLAMA_8B_LINEARS * (16 - bits) / 8, rel=1e-4)
    moved = [c.traffic_bytes for g, c in nf4.step.costs.items() if g.operator == "dequantization"]
    assert moved == pytest.approx([LLAMA_8B_LINEARS * (2 + bits / 8)] * 2, rel=0.11)


def test_8_bit_moments_have_a_scale_a_block_and_small_tensors_stay_in_fp32():
    step = plan("llama-3.2-1b", optimizer="adamw_8bit")
    norms = 33 * 2048
    assert step.memory.optimizer == (1_235_814_400 - norms) * (2 + 8 / 256) + 8 * norms


def test_a_fused_loss_holds_two_chunks_of_logits_whatever_the_batch():
    step = plan("llama-3.2-1b", batch=8, lora_rank=8, fused_loss=True)
    assert max(m.memory(8).logits for m in step.timeline.moments) == 2 * 2 * 1024 * 128_256
    flops = sum(c.flops for g, c in step.step.costs.items() if g.operator == "logits GEMM")
    assert flops == pytest.approx(2 * 2 * 8 * 2048 * 2048 * 128_256)


@pytest.mark.parametrize("room_gb", [2.8, 3.2, 4.5, 20])
def test_the_largest_batch_is_exact_below_one_chunk_too(room_gb):
    step = plan("llama-3.2-1b", seq=48, lora_rank=8, fused_loss=True)
    largest = step.largest_batch_in(room_bytes := int(room_gb * 1e9))
    at, beyond = (step.under(batch=largest + n).memory.total_bytes for n in (0, 1))
    assert at <= room_bytes < beyond


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_fused_loss_and_its_gradients_are_cross_entropys(cap, monkeypatch):
    monkeypatch.setattr(fused_loss, "LOSS_CHUNK", 4)
    torch.manual_seed(0)
    x, weight = (torch.randn(*shape, requires_grad=True) for shape in ((2, 7, 5), (11, 5)))
    tokens, logits = torch.randint(11, (2, 7)), x @ weight.T
    logits = (logits / cap).tanh() * cap if cap else logits
    right = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:])
    ours = fused_loss.fused_loss(x, weight, tokens, cap)
    found, expected = ((y, *torch.autograd.grad(3 * y, (x, weight))) for y in (ours, right))
    torch.testing.assert_close(found, expected)


def test_a_compiled_layer_saves_what_inductors_partitioner_does():
    step = plan("llama-3.2-1b", precision="autocast", compiled=True)
    layer = segments(step.model, step.style, step.setup)[1]
    # Two fp32 residuals; two normed inputs, Q, repeated K and V, and the output; three in the MLP.
    per_token = 2 * 4 * 2048 + 6 * 2 * 2048 + 3 * 2 * 8192
    assert layer.saved.activations == pytest.approx(2048 * per_token, rel=0.005)


def test_a_checkpoints_hooks_can_make_a_small_batch_wait_for_python():
    step = plan(lora_rank=16, checkpointing=True)
    assert findings.limit(step).cause == "host"
    assert step.under(batch=4).step.idle_s < 0.001 > step.under(compiled=True).step.idle_s


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"base": "nf4"}, ("lora_rank", 16)),
        ({"base": "stored", "lora_rank": 8}, ("base", "bf16")),
        ({"precision": "master", "lora_rank": 8}, ("precision", "half")),
        ({"precision": "master", "optimizer": "adamw_8bit"}, ("precision", "half")),
    ],
)
def test_settings_that_cannot_go_together(settings, change):
    step = plan(**settings)
    assert conflict(step.model, step.style, step.setup)[1:] == change
    assert not conflict(step.model, step.style, replace(step.setup, **dict([change])))


def test_a_quantized_checkpoint_stays_in_its_own_format():
    config = json.loads(load.from_preset("llama-3.1-8b").config_json)
    awq = describe(config | {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq")
    plain, stored = (
        plan(awq, lora_rank=8, base=base).memory.weights for base in ("bf16", "stored")
    )
    assert plain - stored == LLAMA_8B_LINEARS * (16 - 4 - 20 / 128) / 8


def test_what_one_card_cannot_hold_is_offered_qlora_or_more_cards():
    step = plan("llama-3.1-70b", precision="autocast")
    adapted, sharded = step.remedies.values()
    assert (adapted.setup.base, adapted.setup.gpus, sharded.setup.lora_rank) == ("nf4", 1, 0)
    assert adapted.fits and sharded.fits and not sharded.under(gpus=sharded.setup.gpus // 2).fits


def test_the_ranking_has_the_fastest_that_fits_first():
    found = ranking.ranked(plan(gpu="rtx-4090"), {"compiled": [False]})
    fitting = [each for each in found if each.fits]
    assert len(found) == 32 and found[: len(fitting)] == fitting
    assert fitting == sorted(fitting, key=lambda each: -each.ranked_tokens_per_s)
    room_bytes = 0.9 * found[0].capacity_bytes
    assert all(e.under(batch=2 * e.setup.batch).memory.total_bytes > room_bytes for e in fitting)
    verdicts = {each.subject: each.cause for each in ranking.verdicts(found)}
    assert verdicts == {"QLoRA": "fits", "LoRA": "fits", "Full fine-tuning": "does not fit"}


def test_qlora_does_not_win_on_the_casts_that_peft_skips():
    start = plan(gpu="a100-sxm-80gb", batch=2, seq=4096, lora_rank=16, fused_loss=True)
    held = {name: [getattr(start.setup, name)] for name in ("batch", *ranking.SEARCHED)}
    lora, qlora = ranking.ranked(start, held | {"base": ["nf4", "bf16"]})
    assert (lora.setup.base, qlora.setup.base) == ("bf16", "nf4")
    assert qlora.ranked_tokens_per_s < lora.tokens_per_s < qlora.tokens_per_s
    assert qlora.under(precision="autocast").step.time_s > 1.1 * lora.step.time_s
    remedies = start.under(batch=4, seq=2048, fused_loss=False).remedies.values()
    assert [each.setup.base for each in remedies] == ["bf16", "nf4", "bf16"]
