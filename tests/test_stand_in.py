"""Layers that stand in for a family that only transformers could count."""

import json
from dataclasses import replace

import pytest
from pytest import approx

import perfcore
from perfcore.cli import plans
from perfcore.errors import InputError
from perfcore.llm.configs import load, meta_device
from perfcore.llm.configs.linears import linears_of
from perfcore.llm.configs.stand_in import with_layers
from perfcore.llm.model import parameters


def undescribed(name):
    known = load.from_preset(name)
    linears = tuple(linears_of(known.model, known.family))
    return replace(known, model=None, family="other", linears=linears, notices=("unknown",))


@pytest.mark.parametrize("name", ["llama-3.2-1b", "gemma-2-9b", "qwen3-30b-a3b", "deepseek-v3"])
def test_a_known_model_is_planned_alike_from_its_linear_layers_alone(name, monkeypatch):
    def planned():
        served = perfcore.infer(name, gpu="b200", tp=8, weights="fp8").rows[0]
        return served, perfcore.train(name, gpu="b200", batch=1).rows[0]

    served, trained = planned()
    monkeypatch.setattr(plans, "find_model", undescribed)
    like_served, like_trained = planned()
    for field in ("tpot_s", "ttft_s", "weight_bytes", "cache_requests"):
        assert like_served[field] == approx(served[field], rel=0.1)
    for field in ("predicted_s", "predicted_memory_bytes"):
        assert like_trained[field] == approx(trained[field], rel=0.2)
    assert like_trained["trainable_parameters"] == trained["trainable_parameters"]
    assert with_layers(undescribed(name)).stand_in in {*like_served["notes"]} & {
        *like_trained["notes"]
    }
    assert (
        like_served["tpot_high_s"] / like_served["tpot_s"]
        > served["tpot_high_s"] / served["tpot_s"]
    )


def test_layers_that_transformers_builds_are_read():
    config = {"model_type": "qwen2_moe", "num_hidden_layers": 2, "hidden_size": 256}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100}
    config |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    counted = meta_device.count(None, json.dumps(config | {"shared_expert_intermediate_size": 96}))
    model = with_layers(counted).model
    attention, experts = model.layers[1].mixer, model.layers[1].mlp
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (4, 2, 64)
    sizes = experts.count, experts.per_token, experts.expert.hidden, experts.shared.hidden
    assert sizes == (8, 3, 64, 96)
    assert parameters(model) == approx(counted.parameters, rel=0.005)


def test_nothing_stands_in_for_other_kinds_of_layer_or_for_weights_elsewhere(monkeypatch):
    dense = undescribed("llama-3.2-1b")
    assert with_layers(replace(dense, parameters=2 * dense.parameters)).model is None
    monkeypatch.setattr(plans, "find_model", undescribed)
    with pytest.raises(InputError, match="not described"):
        perfcore.infer("qwen3.5-27b", gpu="b200")
