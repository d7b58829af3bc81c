"""Prefill and decode against the model's own counts and worked figures."""

from dataclasses import replace

import pytest
from inference_helpers import deploy, named_steps
from pytest import approx

from perfcore.errors import InputError
from perfcore.llm import model as counts
from perfcore.llm.blocks import Matrix
from perfcore.llm.configs import load
from perfcore.llm.inference.forward import ForwardPass, decode, prefill
from perfcore.llm.inference.precision import Precision
from perfcore.llm.inference.sharding import possible_ranks, shard

LLAMA = "llama-3.1-8b"


@pytest.mark.parametrize("name", load.presets())
def test_steps_add_up_to_the_counts_of_every_preset(name):
    deployment = deploy(name)
    model, step = deployment.model, deployment.time(decode(3, 5000))
    assert step.cost.flops == 3 * counts.decode_flops(model, 5000)
    # The count for training has logits at every position, and half of the mask's diagonal.
    unscored = 4999 * model.head.flops_per_token
    prompt = deployment.time(prefill(1, 5000))
    assert prompt.cost.flops == approx(counts.forward_flops(model, 5000) - unscored, rel=2e-4)
    assert deployment.memory.weight_bytes == 2 * counts.parameters(model)
    cache = deployment.memory.cache
    weight_bytes = 2 * counts.parameters_read(model, 3)
    least_bytes = weight_bytes + cache.kv_bytes(5000, 3) + 2 * 3 * cache.state_bytes
    assert least_bytes < step.cost.traffic_bytes < 1.015 * least_bytes
    assert deployment.kernels.weight_bytes_read(step.forward) == approx(weight_bytes, rel=2e-3)
    assert step.roofline_s < step.time_s and prompt.roofline_s < prompt.time_s


@pytest.mark.parametrize("window", [None, 1, 4, 7, 50])
@pytest.mark.parametrize(("fed", "context"), [(1, 1), (1, 9), (3, 9), (9, 9)])
def test_pairs_and_keys_match_an_explicit_mask(window, fed, context):
    queries = range(context - fed, context)
    pairs = [(q, k) for q in queries for k in range(q + 1) if window is None or q - k < window]
    forward = ForwardPass(2, fed, context, decoding=True)
    assert forward.pairs(window) == 2 * len(pairs)
    assert forward.keys_read(window) == 2 * len({key for _, key in pairs})


def test_one_llama_step_in_closed_form():
    step = deploy(LLAMA).time(decode(1, 1024))
    read_bytes = 2 * (8_030_261_248 - 128_256 * 4096) + 134_217_728  # no embedding table
    assert step.roofline_s == approx(read_bytes / 3350e9, rel=2e-3)
    assert step.cost.launches == 32 * 9 + 4
    assert step.time_s == approx(step.roofline_s + 292 * 2e-6)
    assert step.limit == "memory"
    assert deploy(LLAMA).time(prefill(1, 4096)).limit == "compute"
    assert deploy("gpt2").time(decode(1, 16)).limit == "launch"


def test_a_batch_reads_the_experts_that_it_reaches():
    mixtral, expert_bytes = deploy("mixtral-8x7b"), 2 * 4096 * 14336
    for batch, reached in ((1, 2), (2, 3.5), (64, 8)):
        step = named_steps(mixtral, decode(batch, 1))["expert MLP down"]
        assert step.traffic_bytes == approx(reached * expert_bytes, rel=0.01)
        assert step.flops == batch * 2 * expert_bytes


def test_windows_and_recurrences_stop_growing_with_the_context():
    for name, kernel in (("gpt-oss-20b", "attention, window 128"), ("qwen3.5-27b", "recurrence")):
        short, long = (named_steps(deploy(name), decode(1, n)) for n in (1000, 100_000))
        assert short[kernel] == long[kernel]
        assert long["attention"].flops == 100 * short["attention"].flops


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("bf16", 256 * 10 * 2),
        ("fp8", 256 * 10 + 10 * 4),
        ("int8", 256 * 10 + 10 * 2),
        ("int4", 256 * 10 // 2 + 2 * 10 * 2.5),
    ],
)
def test_scales_are_counted(weights, expected):
    precision = Precision(weights)
    assert precision.matrix_bytes(Matrix("MLP up", 256, 10)) == expected
    assert precision.matrix_bytes(Matrix("MLP up", 256, 10, bias=True)) == expected + 20
    assert precision.matrix_bytes(Matrix("logits", 256, 10)) == 256 * 10 * 2


def test_integer_weights_speed_up_decode_and_only_fp8_speeds_up_prefill():
    def time_s(weights, forward):
        return deploy(LLAMA, weights=weights).time(forward).time_s

    assert time_s("int4", decode(1, 128)) < 0.45 * time_s("bf16", decode(1, 128))
    assert time_s("int4", prefill(1, 4096)) == approx(time_s("bf16", prefill(1, 4096)))
    assert time_s("fp8", prefill(1, 4096)) < 0.7 * time_s("bf16", prefill(1, 4096))


def test_a_card_says_what_it_lacks():
    assert deploy(LLAMA, weights="fp8", cache="fp8").precision.substitutions == ()
    ampere = deploy(LLAMA, "a100-sxm-80gb", weights="fp8")
    assert "lacks fp8" in ampere.precision.substitutions[0]
    assert named_steps(ampere, prefill(1, 8))["MLP up"].unit == "bf16"
    assert "lacks bf16" in deploy(LLAMA, "t4").precision.substitutions[0]
    ceilings = replace(ampere.card.ceilings, peak_flops_per_s={"fp32": 1e12})
    with pytest.raises(InputError, match="no ceiling for bf16"):
        replace(ampere, card=replace(ampere.card, ceilings=ceilings)).time(decode(1, 1))


@pytest.mark.parametrize("name", [LLAMA, "gemma-3-27b", "deepseek-v2-lite", "qwen3.5-27b"])
def test_the_largest_batch_and_context_are_the_last_that_fit(name):
    memory = deploy(name).memory
    batch, context = memory.largest_batch(4096), memory.largest_context(32, 2**31)
    assert memory.fits(batch, 4096) and not memory.fits(batch + 1, 4096)
    assert memory.fits(32, context) and not memory.fits(32, context + 1)
    assert deploy(name, cache="fp8").memory.largest_batch(4096) > batch
    assert memory.largest_context(1, 100) == 100


def test_a_model_that_outgrows_the_card_has_no_batch_until_it_is_split_or_narrowed():
    memory = deploy("llama-3.1-70b").memory
    assert (memory.largest_batch(1), memory.largest_context(1, 4096)) == (0, 0)
    assert deploy("llama-3.1-70b", ranks=2).memory.fits(1, 4096)
    assert deploy("llama-3.1-70b", weights="int4").memory.fits(1, 4096)


@pytest.mark.parametrize("name", load.presets())
def test_two_cards_share_the_work_of_every_preset(name):
    whole = deploy(name)
    ranks = possible_ranks(whole.model)[1]
    part = replace(whole, ranks=ranks)
    assert 1 <= ranks * part.memory.weight_bytes / whole.memory.weight_bytes < 1.05
    flops = [one.time(decode(1, 512)).cost.flops for one in (whole, part)]
    assert 1 <= ranks * flops[1] / flops[0] < 1.05


def test_caches_are_copied_when_there_are_fewer_heads_than_cards():
    def cache_bytes(name, ranks):
        return deploy(name, ranks=ranks).memory.footprint(1, 1024).cache_bytes

    assert [134_217_728 // cache_bytes(LLAMA, n) for n in (1, 2, 8, 16, 32)] == [1, 2, 8, 8, 8]
    assert cache_bytes("deepseek-v3", 8) == 71_958_528


def test_heads_that_do_not_divide_are_refused():
    qwen = load.from_preset("qwen2.5-7b").model  # 28 heads, 4 KV heads
    assert possible_ranks(qwen) == [1, 2, 4, 28]
    for ranks, complaint in ((8, "28 heads"), (7, "4 KV heads")):
        with pytest.raises(InputError, match=complaint):
            shard(qwen, ranks)


def test_the_ring_in_closed_form():
    step = deploy(LLAMA, ranks=4).time(decode(2, 100))
    sent_bytes = 65 * 2 * 3 / 4 * (2 * 4096 * 2) + 3 / 4 * (2 * 128_256 * 2)
    assert step.exchange.sent_bytes == sent_bytes
    assert step.link_s == approx(66 * 2e-6 + (65 * 6 + 3) * 1e-6 + sent_bytes / 450e9)
    assert deploy(LLAMA).time(decode(2, 100)).link_s == 0
