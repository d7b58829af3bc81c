"""Checkpoints as they are published: quantized, stretched by YaRN, nested, or no model at all."""

import json

import pytest

from perfcore.errors import InputError
from perfcore.llm.configs import load
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.linears import linears_of
from perfcore.llm.configs.report import report

SMALL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 5000,
}
ATTENTION, MLP, TABLE = 2 * 4 * 256 * 256, 2 * 3 * 256 * 512, 1000 * 256
LINEAR, PLAIN_BYTES = ATTENTION + MLP, 2 * (2 * TABLE + 5 * 256)
INPUTS, OUTPUTS = 2 * (6 * 256 + 512), 2 * (5 * 256 + 2 * 512)
FP8 = {"quant_method": "fp8"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def figures(quantization, memory_bytes=2**34):
    loaded = describe(SMALL | {"quantization_config": quantization}, "small")
    return report(loaded, 16, 1, memory_bytes)


def compressed(ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "linear_bytes"),
    [
        ({"quant_method": "AWQ", "bits": 4, "group_size": 64}, LINEAR * (0.5 + 2.5 / 64)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, LINEAR + 3 * OUTPUTS + 4 * INPUTS),
        (FP8, LINEAR + 14 * 4),
        (FP8 | {"weight_block_size": [128, 128]}, LINEAR * (1 + 4 / 128**2)),
        (NF4, LINEAR * (0.5 + 4 / 64)),
        (NF4 | {"bnb_4bit_use_double_quant": True}, LINEAR * (0.5 + (1 + 4 / 256) / 64)),
        ({"load_in_8bit": True}, LINEAR + 4 * OUTPUTS),
        (compressed(num_bits=8, strategy="channel"), LINEAR + 2 * OUTPUTS),
        (compressed((), num_bits=8, strategy="channel"), LINEAR + 2 * OUTPUTS - TABLE + 2000),
        (compressed(num_bits=4, group_size=32, symmetric=False), LINEAR * (0.5 + 2.5 / 32)),
        (compressed(num_bits=4, type="float", group_size=16), LINEAR * (0.5 + 1 / 16)),
        ({"quant_method": "modelopt", "quant_algo": None}, 2 * LINEAR),
    ],
)
def test_weights_are_sized_as_stored(quantization, linear_bytes):
    stored = figures(quantization)
    assert stored.exact and stored.weight_bytes == linear_bytes + PLAIN_BYTES
    assert stored.predicted_memory_bytes == stored.weight_bytes + stored.kv_cache_bytes
    assert stored.decode_weight_bytes == stored.weight_bytes - 2 * (TABLE - 256)


@pytest.mark.parametrize(
    "names",
    [
        ["self_attn"],
        ["model.layers.*.self_attn"],
        ["*self_attn*", "mlp.gate", "visual"],
        [r"re:model\.layers\.\d+\.self_attn\.(q|k|v|o)_proj$"],
        ["language_model.model.layers.0.self_attn", "model.language_model.layers.1.self_attn."],
    ],
)
def test_listed_modules_stay_in_16_bits(names):
    stored = figures(FP8 | {"modules_to_not_convert": names})
    assert stored.weight_bytes == 2 * ATTENTION + MLP + 6 * 4 + PLAIN_BYTES


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "aqlm"},
        {"quant_method": "awq", "bits": "four"},
        {"quant_algo": "FP3"},
        FP8 | {"ignore": ["re:(.*)*x"]},
        FP8 | {"weight_block_size": [0, 1]},
        "awq",
    ],
)
def test_a_format_that_is_not_understood_does_not_pass_for_bf16(quantization):
    stored = figures(quantization, memory_bytes=1000)
    assert (stored.exact, stored.weight_format, stored.fits) == (False, None, None)


def test_the_file_beside_the_config_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    for path in (tmp_path, tmp_path / "config.json"):
        stored = report(load.from_path(path), 16, 1, 2**34)
        assert stored.weight_bytes == LINEAR * (0.5 + 1 / 16) + PLAIN_BYTES


@pytest.mark.parametrize("preset", load.presets())
def test_the_named_layers_hold_every_matrix_but_the_routers(preset):
    loaded = load.from_preset(preset)
    named = (m for m in linears_of(loaded.model, loaded.family) if m.name != "lm_head")
    fused = (m for m in loaded.model.layer_matrices if m.name not in ("router", "shared gate"))
    assert sum(m.inputs * m.outputs * m.stored for m in named) == sum(
        m.inputs * m.outputs * m.stored for m in fused
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "longest"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4000}, 16_000),
        ({"type": "yarn", "factor": 5, "original_max_position_embeddings": 1000}, 5000),
        ({"type": "yarn", "factor": 2}, 10_000),
        ({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 4000}, 5000),
    ],
)
def test_yarn_stretches_the_context_once(key, rope, longest):
    assert describe(SMALL | {key: rope}, "small").max_context == longest


@pytest.mark.parametrize(
    ("kind", "key", "tied"),
    [
        ("llava", "text_config", True),
        ("internvl_chat", "llm_config", True),
        ("idefics3", "text_config", False),
    ],
)
def test_who_decides_on_tied_embeddings(kind, key, tied):
    text = SMALL | {"tie_word_embeddings": True}
    config = {"model_type": kind, "tie_word_embeddings": False, key: text}
    assert describe(config, kind).model.tied == tied


def test_kimi_k2_is_built_as_deepseek_v3():
    deepseek = load.from_preset("deepseek-v3")
    kimi = json.loads(deepseek.config_json) | {"model_type": "kimi_k2"}
    for config in (kimi, {"model_type": "kimi_k25", "text_config": kimi}):
        assert describe(config, "kimi").model == deepseek.model


@pytest.mark.parametrize(
    ("file", "config", "instead"),
    [
        ("adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "a/b"}, "a/b"),
        ("params.json", {"dim": 8, "n_layers": 1, "n_heads": 1}, "transformers version"),
    ],
)
def test_what_is_no_config_says_what_to_give(tmp_path, file, config, instead):
    (tmp_path / file).write_text(json.dumps(config))
    for path in (tmp_path, tmp_path / file):
        with pytest.raises(InputError, match=instead):
            load.from_path(path)


def test_caches_that_cannot_be_probed():
    pytest.importorskip("transformers")
    from perfcore.llm.configs import meta_device

    def cached(**changes):
        cache = meta_device.count(None, json.dumps(SMALL | changes)).cache
        return [(layer.elements_per_token, layer.window) for layer in cache.layers]

    gemma = {
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    assert cached(model_type="gemma3n_text", **gemma) == [(512, 512), (512, None)]
    assert cached(model_type="gemma4_text", **gemma) == [(512, 512), (1024, None)]
    for family in ("deepseek_v32", "glm_moe_dsa"):
        assert cached(model_type=family, num_key_value_heads=2) == [(512 + 64 + 128, None)] * 2
