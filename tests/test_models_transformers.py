"""Counts against transformers' own models. PERFCORE_TEST_SEEDS sets the configs per family."""

import copy
import itertools
import os
import random

import pytest
import torch
from random_configs import ABSENT, FLAG, random_config
from torch.utils.flop_counter import FlopCounterMode

from perfcore.llm import model as counts
from perfcore.llm.configs import load
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.families import WRAPPERS, families

transformers = pytest.importorskip("transformers")

SEEDS = int(os.environ.get("PERFCORE_TEST_SEEDS", "8"))
TOKENS = 12


def build(config, device="meta", auto="AutoModelForCausalLM", **options):
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    with torch.device(device):
        return getattr(transformers, auto).from_config(parsed, **options).eval()


def to_run(family, suits):
    """Fewer configs than are counted, since these are built for real and run."""
    configs = (random_config(family, seed) for seed in range(100 * SEEDS))
    suitable = (config for config in configs if suits(describe(config, family).model))
    chosen = list(itertools.islice(suitable, max(2, SEEDS // 4)))
    assert chosen
    return chosen


def total(*modules):
    return sum(weight.numel() for weight in torch.nn.ModuleList(modules).parameters())


def idle(model):
    return sum(
        weight[model.config.num_experts_per_tok :].numel()
        for name, weight in model.named_parameters()
        if ".experts." in name
    )


@pytest.mark.parametrize("family", families())
def test_parameters(family):
    for seed in range(SEEDS):
        config = random_config(family, seed)
        ours, theirs = describe(config, family), build(config)
        assert ours.parameters == total(theirs), config
        assert ours.active_parameters == total(theirs) - idle(theirs), config
        assert ours.exact != (family == "nemotron_h" and config.get("tie_word_embeddings", False))


@pytest.mark.parametrize("family", families())
def test_cache_and_state_are_those_of_a_real_forward_pass(family):
    # transformers' cache needs an attention layer, and a first layer that holds something.
    for config in to_run(family, lambda model: model.attentions and model.layers[0].mixer):
        ours = describe(config, family)
        with torch.no_grad():
            tokens = torch.ones(1, TOKENS, dtype=torch.long)
            theirs = build(config, "cpu", experts_implementation="eager")
            cache = theirs(tokens, use_cache=True).past_key_values
        attending = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
        assert [(each.elements_per_token, each.window) for each in ours.cache.layers] == [
            (
                (layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2],
                getattr(layer, "sliding_window", None),
            )
            for layer in attending
        ], config
        # transformers keeps one more column of the convolution's inputs than the next step needs.
        assert ours.cache.state_bytes == sum(
            4 * layer.recurrent_states[0].numel() + 2 * layer.conv_states[0][..., 1:].numel()
            for layer in cache.layers
            if getattr(layer, "recurrent_states", {}).get(0) is not None
        ), config


@pytest.mark.parametrize("family", families())
def test_flops_are_those_that_torch_counts(family):
    """Eager attention multiplies every pair and masks afterwards, so windows are set aside."""
    # A chunked scan spends more than the recurrence that it computes.
    for config in to_run(family, lambda model: not model.recurrences):
        model = describe(config, family).model
        theirs = build(config, "cpu", attn_implementation="eager", experts_implementation="eager")
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            theirs(torch.ones(1, TOKENS, dtype=torch.long), use_cache=False)
        by_module = counter.get_flop_counts()
        angles = sum(sum(n.values()) for key, n in by_module.items() if key.endswith("rotary_emb"))
        pairs = TOKENS**2 * sum(block.flops_per_pair() for block in model.attentions)
        ours = TOKENS * counts.weight_flops_per_token(model) + pairs
        assert ours == counter.get_total_flops() - angles, config


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_language_model_of_a_multimodal_one(kind):
    vision = {"depth": 1, "num_hidden_layers": 1}
    for seed in range(SEEDS):
        text = random_config(WRAPPERS[kind].text_type, seed)
        rng = random.Random(seed)
        del text[rng.choice(["vocab_size", "intermediate_size", "model_type"])]
        config = {"model_type": kind, "text_config": text, "vision_config": vision}
        if (tied := rng.choice(FLAG)) is not ABSENT:
            config["tie_word_embeddings"] = tied
        theirs = build(config, auto="AutoModelForImageTextToText")
        expected = total(theirs.model.language_model, theirs.lm_head)
        assert describe(config, kind).parameters == expected, config


@pytest.mark.parametrize("name", families())
def test_defaults_and_class_names(name):
    family, config = families()[name], transformers.CONFIG_MAPPING[name]()
    assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__ == family.architecture
    # These two are arguments that become `layer_types`; the other tests cover them.
    stored = set(family.defaults) - {"sliding_window_pattern", "full_attention_interval"}
    if name.startswith(("qwen2", "qwen3")) and "sliding_window" in stored:
        config = transformers.CONFIG_MAPPING[name](use_sliding_window=True)
    assert {key: getattr(config, key) for key in stored} == {
        key: family.defaults[key] for key in stored
    }


@pytest.mark.parametrize("family", families())
def test_a_config_reads_alike_once_transformers_has_saved_it(family):
    config = random_config(family, 0)
    saved = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(config))
    expected = describe(config, family).model
    assert load.from_text(saved.to_json_string()).model == expected
    assert load.from_text(repr(saved)).model == expected
