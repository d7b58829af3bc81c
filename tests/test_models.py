"""Counts against worked and published figures."""

import json
from pathlib import Path

import pytest

from perfcore.errors import InputError
from perfcore.llm import model as counts
from perfcore.llm.configs import load
from perfcore.llm.configs.report import report

CONFIGS = Path(__file__).parents[2] / "shared" / "data" / "configs"
REFERENCE = {}
if CONFIGS.is_dir():
    REFERENCE = json.loads((CONFIGS / "expected.json").read_text())["configs"]
TINY = {"layers": 2, "width": 8, "heads": 4, "kv_heads": 2, "mlp_width": 12, "vocabulary": 10}


@pytest.mark.parametrize("file", REFERENCE)
def test_reference_configs(file):
    expected, loaded = REFERENCE[file], load.from_path(CONFIGS / file)
    parameters, cache = (
        expected.get("parameters_text_model", expected["parameters"]),
        expected["kv_cache_bf16"],
    )
    assert loaded.exact and loaded.parameters == parameters
    assert loaded.active_parameters == expected.get(
        "active_parameters_including_embeddings", parameters
    )
    assert loaded.model.tied == expected["tied_embeddings"]
    assert loaded.max_context == expected["max_positions"]
    assert loaded.cache.kv_bytes(1024) == cache["bytes_1024"]
    assert loaded.cache.kv_bytes(32768) == cache["bytes_32768"]
    assert loaded.cache.kv_bytes(32768, capped=False) == cache.get(
        "bytes_32768_if_windows_not_capped", cache["bytes_32768"]
    )
    assert loaded.cache.state_bytes == cache.get("recurrent_state_bytes_not_included", 0)
    assert any("vision" in n for n in loaded.notices) == ("parameters_text_model" in expected)

    name = file.removesuffix(".json").removesuffix("-hybrid").removesuffix("-fp8")
    if "cut" not in name:
        preset = load.from_preset(name)
        assert (preset.model, preset.max_context) == (loaded.model, loaded.max_context)


@pytest.mark.parametrize("name", load.presets())
def test_presets_are_exact_and_leave_nothing_to_defaults(name):
    loaded = load.from_preset(name)
    assert loaded.exact and loaded.notices == ()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-xl", 1_557_611_200),
        ("gpt-neox-20b", 20_554_567_680),
        ("llama-3.2-3b", 3_212_749_824),
        ("gpt-oss-120b", 116_829_156_672),
        ("gemma-3-27b", 27_009_346_304),
        ("gemma-2-9b", 9_241_705_984),
        ("falcon-40b", 41_303_293_952),
        ("qwen2.5-7b", 7_615_616_512),
    ],
)
def test_published_parameters(name, parameters):
    assert load.from_preset(name).parameters == parameters


@pytest.mark.parametrize(
    ("name", "context", "capped_bytes", "uncapped_bytes"),
    [
        ("llama-3.1-8b", 1024, 134_217_728, 134_217_728),  # by KV heads, not query heads
        ("qwen3-0.6b", 1024, 117_440_512, 117_440_512),  # by the stated head size
        ("deepseek-v3", 1024, 71_958_528, 71_958_528),  # latent
        ("gpt-oss-20b", 32768, 808_452_096, 1_610_612_736),  # half of the layers windowed
        ("qwen3.5-27b", 262_144, 16 * 2**30, 16 * 2**30),  # a quarter of the layers attend
    ],
)
def test_cache(name, context, capped_bytes, uncapped_bytes):
    cache = load.from_preset(name).cache
    assert cache.kv_bytes(context) == capped_bytes
    assert cache.kv_bytes(context, capped=False) == uncapped_bytes
    assert cache.kv_bytes(context, batch=6, dtype="fp8") == 3 * capped_bytes


def test_recurrent_state_grows_with_the_batch_and_not_the_context():
    loaded = load.from_preset("qwen3.5-27b")
    state_bytes = 48 * (48 * 128 * 128 * 4 + (2 * 16 * 128 + 48 * 128) * 3 * 2)
    for context in (1, 100_000):
        assert report(loaded, context, 3, 10**12).recurrent_state_bytes == 3 * state_bytes
    halved = json.loads(loaded.config_json) | {"mamba_ssm_dtype": "bfloat16"}
    saved_bytes = 48 * 48 * 128 * 128 * 2
    assert load.from_text(json.dumps(halved)).cache.state_bytes == state_bytes - saved_bytes


def test_flops_include_both_of_attentions_products():
    model = load.from_preset("gpt2").model
    assert counts.attention_flops(model, 1024, causal=False) == 38_654_705_664
    assert counts.attention_flops(model, 1024) == 38_654_705_664 // 2
    linear = 2 * (12 * 12 * 768**2 + 50257 * 768)
    assert counts.forward_flops(model, 1024, causal=False) == 1024 * linear + 38_654_705_664
    assert counts.decode_flops(model, 1024) == linear + 38_654_705_664 // 1024


def test_a_window_bounds_the_work_per_token():
    model = load.from_preset("mistral-7b-v0.1").model
    pair_flops = 32 * 4 * 4096
    assert counts.attention_flops(model, 8192) == pair_flops * (4096**2 // 2 + 4096 * 4096)
    assert counts.decode_flops(model, 30_000) == counts.decode_flops(model, 4096)


def test_latent_attention_decodes_on_the_cached_vector():
    model = load.from_preset("deepseek-v3").model
    per_position = counts.decode_flops(model, 11) - counts.decode_flops(model, 10)
    assert per_position == 61 * 2 * 128 * ((512 + 64) + 512)


def test_recurrences_cost_the_same_for_every_token():
    (mamba, *_) = load.from_preset("nemotron-3-nano-30b").model.recurrences
    assert mamba.flops_per_token == 2 * 6144 * 4 + 4 * 64 * 64 * 128
    (delta_net, *_) = load.from_preset("qwen3.5-27b").model.recurrences
    assert delta_net.flops_per_token == 2 * 10240 * 4 + 6 * 48 * 128 * 128


def test_all_experts_are_in_memory_and_two_are_in_the_flops():
    mixtral, mistral = load.from_preset("mixtral-8x7b"), load.from_preset("mistral-7b-v0.1")
    mlps, routers = 32 * 3 * 4096 * 14336, 32 * 4096 * 8
    assert mixtral.parameters == mistral.parameters + 7 * mlps + routers
    assert mixtral.active_parameters == mistral.parameters + mlps + routers
    flops = [counts.weight_flops_per_token(each.model) for each in (mixtral, mistral)]
    assert flops[0] - flops[1] == 2 * (mlps + routers)
    # A second token's two experts are new with probability 3/4 each.
    read = [counts.parameters_read(mixtral.model, batch) for batch in (1, 2)]
    assert read[1] - read[0] == 1.5 * mlps + 4096


def test_a_decode_step_reads_only_the_embedding_rows_that_it_looks_up():
    untied, tied = load.from_preset("llama-3.1-8b"), load.from_preset("llama-3.2-1b")
    assert counts.parameters_read(untied.model, 5) == untied.parameters - (128_256 - 5) * 4096
    assert counts.parameters_read(tied.model) == tied.parameters + 2048  # the logits read it all


def test_a_model_from_sizes():
    layer = 8 * (8 + 4 + 4) + 8 * 8 + 3 * 8 * 12 + 2 * 8
    assert load.from_sizes(**TINY).parameters == 2 * layer + 2 * 10 * 8 + 8
    assert load.from_sizes(**TINY, tied=True).parameters == 2 * layer + 10 * 8 + 8
    assert load.from_sizes(**TINY, head_dim=16).cache.kv_bytes(1) == 2 * 2 * 2 * 16 * 2
    with pytest.raises(InputError, match=r"num_key_value_heads \(3\)"):
        load.from_sizes(**TINY | {"kv_heads": 3})


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gemma-3-27b", "nemotron-3-nano-30b"])
def test_the_largest_batch_and_context_fit_and_one_more_does_not(name):
    loaded = load.from_preset(name)
    card_bytes = 2 * loaded.parameters + 10**10

    def fits(context, batch):
        return report(loaded, context, batch, card_bytes).fits

    batch = report(loaded, 5000, 1, card_bytes).largest_batch
    assert fits(5000, batch) and not fits(5000, batch + 1)
    context = report(loaded, 1, 20, card_bytes).largest_context
    assert context and fits(context, 20) and not fits(context + 1, 20)
    full = report(loaded, 1, 1, 2 * loaded.parameters)
    assert (full.fits, full.largest_batch, full.largest_context) == (False, 0, 0)
