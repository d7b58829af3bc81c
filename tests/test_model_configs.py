"""Reading configs: as people save them, with mistakes in them, and of other families."""

import json
import sys

import pytest

from perfcore.errors import InputError, PerfcoreError
from perfcore.llm.configs import load, unknown
from perfcore.llm.configs.text import MAX_BYTES

LLAMA = load.presets()["llama-3.2-1b"]
CLEAN = json.dumps(LLAMA | {"note": "naïve, } // kept", "rope_scaling": None}, indent=2)
GONE = ...


def changed(preset, **changes):
    config = json.loads(load.from_preset(preset).config_json) | changes
    return json.dumps({key: value for key, value in config.items() if value is not GONE})


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\\u00ef", "ï").encode("cp1252"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        f"Here's the config:\n```json\n{CLEAN}\n```\nThat's all.",
        f"LlamaConfig {CLEAN}",
        f"// {'long enough to be read in a child ' * 4000}\n{CLEAN}",
        repr(json.loads(CLEAN)),
        "// mine\r" + CLEAN.replace(",\n", ", /* a */ # b\r").replace("\n}", ",\r}"),
        CLEAN.replace(' "', " “").replace('":', "”:").replace("  ", "\u00a0"),
        CLEAN.replace("2048", "2048.0").replace("8192", '"8192"'),
    ],
    ids=lambda data: repr(data[:16]),
)
def test_a_config_reads_alike_however_it_was_saved(data):
    assert load.from_text(data).model == load.from_preset("llama-3.2-1b").model


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "empty"),
        (CLEAN[:-2], "ends before its closing brace"),
        (CLEAN.replace('"llama",', '"llama"'), "line 3"),
        (CLEAN + CLEAN, "more follows"),
        (f"[{CLEAN}]", "one JSON object"),
        ("model_type: llama", "one JSON object"),
        (CLEAN.replace("{", '{"hidden_size": 1,', 1), "'hidden_size' is given twice"),
        ("<!DOCTYPE html><style>a {}</style>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (b" " * (MAX_BYTES + 1), "larger than"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"a":' * 5000 + " " * 100_000 + "1" + "}" * 5000, "nested too deeply"),
        ("{" + "True " * 300_000, "not valid JSON at line 1"),
        ('{"a":' * 100 + "1" + "}" * 100, "nested too deeply"),
        ('{"hidden_size": ' + "9" * 5000 + "}", "thousands of digits"),
        ('{"peft_type": "LORA"}', "adapter"),
        ('{"model_type": "gemma3"}', "text_config is missing"),
        ('{"model_type": "gemma3", "text_config": {"head_dim": 0}}', "text_config.head_dim"),
        ('{"model_type": "olmo2", "num_hidden_layers": 1e9}', "num_hidden_layers"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_what_is_not_a_config_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        load.from_text(data)


@pytest.mark.parametrize(
    ("preset", "field", "value"),
    [
        *(("llama-3.1-8b", field, GONE) for field in ("model_type", "hidden_size", "vocab_size")),
        *(("qwen3-8b", field, GONE) for field in ("num_hidden_layers", "intermediate_size")),
        *(("llama-3.1-8b", "hidden_size", v) for v in (None, 0, -1, 1.5, True, "big", [1], 4097)),
        *(("llama-3.1-8b", "vocab_size", v) for v in (10**30, float("inf"), float("nan"))),
        ("llama-3.1-8b", "model_type", ["llama"]),
        ("llama-3.1-8b", "num_hidden_layers", 10**9),
        ("llama-3.1-8b", "num_key_value_heads", 5),
        ("llama-3.1-8b", "num_key_value_heads", 64),
        ("llama-3.1-8b", "tie_word_embeddings", "no"),
        ("llama-3.1-405b", "hidden_size", 2**24),
        ("qwen2.5-7b", "num_key_value_heads", GONE),  # the default, 32, is more than its heads
        ("qwen2.5-7b", "layer_types", ["sliding_attention"] * 28),
        ("qwen3-8b", "head_dim", None),
        ("gpt2", "n_embd", GONE),
        ("gpt2", "hidden_size", 1024),
        ("gpt2", "add_cross_attention", True),
        ("gemma-3-27b", "use_bidirectional_attention", True),
        ("gpt-oss-20b", "layer_types", ["full_attention"] * 23),
        ("gpt-oss-20b", "layer_types", ["chunked_attention"] * 24),
        ("gpt-oss-20b", "layer_types", "full_attention"),
        ("phi-3-mini-128k", "layer_types", ["full_attention"] * 32),
        ("mixtral-8x7b", "num_experts_per_tok", 9),
        ("mixtral-8x7b", "num_local_experts", 2**24),
        ("qwen3-30b-a3b", "mlp_only_layers", "0,1"),
        ("deepseek-v2-lite", "num_experts_per_tok", GONE),
        ("falcon-40b", "num_kv_heads", 7),
        ("nemotron-3-nano-30b", "hybrid_override_pattern", GONE),
        ("nemotron-3-nano-30b", "hybrid_override_pattern", "M*X"),
        ("nemotron-3-nano-30b", "hybrid_override_pattern", "E-"),
        ("nemotron-3-nano-30b", "layers_block_type", ["mamba"]),
        ("nemotron-3-nano-30b", "num_hidden_layers", 51),
        ("qwen3.5-27b", "linear_num_key_heads", 5),
        ("qwen3.5-27b", "mamba_ssm_dtype", "int3"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named_in_one_line(preset, field, value):
    with pytest.raises(InputError, match=field) as refusal:
        load.from_text(changed(preset, **{field: value}))
    assert "\n" not in str(refusal.value)


def test_defaults_depend_on_the_family_and_are_reported():
    gemma = load.from_text(changed("gemma-2-9b", tie_word_embeddings=GONE, sliding_window=GONE))
    assert gemma.model == load.from_preset("gemma-2-9b").model
    assert "sliding_window=4096, tie_word_embeddings=true" in gemma.notices[0]
    assert not load.from_text(changed("llama-3.2-1b", tie_word_embeddings=GONE)).model.tied
    unused = load.from_text(changed("qwen2.5-7b", sliding_window=16, max_window_layers=0))
    assert {layer.window for layer in unused.cache.layers} == {None}


def test_a_nested_config_is_abridged_and_its_tower_is_left_out():
    text = changed("gemma-3-27b", vocab_size=GONE, model_type=GONE, tie_word_embeddings=GONE)
    loaded = load.from_text(
        f'{{"model_type": "gemma3", "text_config": {text}, "vision_config": {{}}}}'
    )
    assert loaded.exact and loaded.model == load.from_preset("gemma-3-27b").model
    assert "vocab_size=262208" in loaded.notices[0] and "vision tower" in loaded.notices[1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (changed("llama-3.2-1b", architectures=["LlamaForTokenClassification"]), "architectures"),
        (changed("deepseek-v3", moe_layer_freq=2), "moe_layer_freq"),
        (changed("nemotron-3-nano-30b", tie_word_embeddings=True), "tie_word_embeddings"),
        (json.dumps({"model_type": "llava", "text_config": LLAMA}), "llava"),
        (json.dumps({"model_type": "qwen3_5", "text_config": LLAMA}), "tie_word_embeddings"),
    ],
    ids=lambda value: value[:20],
)
def test_a_count_that_may_not_be_the_checkpoints_is_marked(data, cause):
    loaded = load.from_text(data)
    assert not loaded.exact and cause in loaded.notices[0]


def test_nothing_that_names_code_is_passed_on():
    code = {"auto_map": {"AutoModel": "a.B"}, "attn_implementation": "some/kernel"}
    quantized = {"quantization_config": {"quant_method": "awq"}}
    loaded = load.from_text(json.dumps(LLAMA | code | quantized))
    assert json.loads(loaded.config_json) == LLAMA
    assert "quantized as 'awq'" in loaded.notices[0]


def test_an_unknown_family_is_refused_by_name_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"model_type 'olmo' .* install the transformers"):
        load.from_text(changed("llama-2-7b", model_type="olmo"))


def test_an_unknown_family_is_counted_in_a_child():
    pytest.importorskip("transformers")
    olmo = load.from_text(changed("llama-2-7b", model_type="olmo"), "mine")
    llama = load.from_preset("llama-2-7b")
    assert olmo.parameters == llama.parameters - 65 * 4096  # its norms have no weights
    assert (olmo.name, olmo.cache, olmo.model, olmo.exact) == ("mine", llama.cache, None, False)


def test_a_count_that_takes_too_long_is_stopped(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(unknown, "_TIME_LIMIT_S", 0.3)
    with pytest.raises(PerfcoreError, match=r"'olmo2' failed: .* hung"):
        load.from_text(changed("llama-2-7b", model_type="olmo2"))


def test_what_transformers_cannot_tell_stays_unknown():
    pytest.importorskip("transformers")
    from perfcore.llm.configs import meta_device

    def count(text):
        return meta_device.count(None, text)

    sizes = LLAMA | {"num_hidden_layers": 2}
    routed = {"model_type": "olmoe", "num_experts": 8, "num_experts_per_tok": 3}
    olmoe = count(json.dumps(sizes | routed))
    assert olmoe.parameters - olmoe.active_parameters == 2 * 5 * 3 * 2048 * 8192
    assert count(json.dumps(sizes | {"model_type": "mamba"})).cache is None
    for config, cause in (
        (sizes | {"model_type": "bert"}, "decoder-only"),
        (sizes | {"model_type": "homemade"}, "never run"),
        ({"model_type": "olmo"}, "^hidden_size is missing$"),
    ):
        with pytest.raises(InputError, match=cause):
            count(json.dumps(config))
