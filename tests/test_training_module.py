"""A plan against `perfcore module` on transformers' own model, which follows every ATen call.

PERFCORE_TEST_SEEDS sets how many configs each case gets.
"""

import copy
import os
import random

import pytest
import torch

from perfcore import sources
from perfcore.analysis.training import forecast_of
from perfcore.llm.configs.describe import describe
from perfcore.llm.training.adapters import target_modules
from perfcore.modules import setup as modules
from perfcore.modules.advice import predict_step
from perfcore.modules.following import follow_model
from perfcore.modules.step import Model
from perfcore.workloads.train_step import build

pytest.importorskip("transformers")
SEEDS = int(os.environ.get("PERFCORE_TEST_SEEDS", "1"))
CASES = {
    "whole": ("h100-sxm", {}),
    "fp32": ("h100-sxm", {"precision": "fp32"}),
    "checkpointed": ("a100-sxm-80gb", {"checkpointing": True}),
    "no fused grouped queries": ("t4", {}),
    "fp32 on Ada": ("rtx-4090", {"precision": "fp32"}),
    "eager": ("b200", {"attention": "eager"}),
    "LoRA": ("h100-sxm", {"lora_rank": 16, "precision": "autocast"}),
    "LoRA, checkpointed": (
        "a10",
        {"lora_rank": 32, "precision": "autocast", "checkpointing": True},
    ),
    "LoRA on two": ("l40s", {"lora_rank": 8, "lora_targets": "qv", "precision": "fp32"}),
}


def draw(case, seed):
    rng = random.Random(f"{case} {seed}")
    heads, head_dim = rng.choice([8, 16, 32]), rng.choice([64, 128])
    config = {
        "model_type": rng.choice(["llama", "mistral", "qwen2", "qwen3"]),
        "num_hidden_layers": 2,
        "hidden_size": heads * head_dim,
        "head_dim": head_dim,
        "num_attention_heads": heads,
        "num_key_value_heads": rng.choice([2, 4, 8]),
        "intermediate_size": 512 * rng.randint(6, 20),
        "vocab_size": rng.choice([8192, 32000, 128256]),
        "tie_word_embeddings": rng.random() < 0.5,
        "sliding_window": None,
    }
    return config, {"batch": rng.randint(1, 4), "seq": rng.choice([1024, 2048, 4096])}


def errors(case, seed):
    """The plan's peak memory and kernel time, over the module's."""
    (gpu, settings), (config, sizes) = CASES[case], draw(case, seed)
    card = sources.predicted(gpu).card()
    plan = forecast_of(describe(config, "drawn"), sizes | settings, card, None)
    setup = plan.setup

    def model():
        module = build(copy.deepcopy(config), setup, target_modules(plan.model, plan.style, setup))
        tokens = torch.zeros(setup.batch, setup.seq, dtype=torch.long)
        return Model(module, {"input_ids": tokens, "labels": tokens, "use_cache": False})

    followed = modules.Setup(True, setup.matmul_dtype)
    row = predict_step(lambda _, each: follow_model(model, each), {}, followed, card)
    return (
        plan.memory.total_bytes / row.predicted_memory_bytes - 1,
        plan.step.kernels_s / sum(each.gpu.time_s for each in row.operations if each.gpu) - 1,
    )


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.long] * (n > 3)) for n, case in enumerate(CASES)],
)
def test_a_plan_agrees_with_the_followed_model(case, seed):
    if "LoRA" in case:
        pytest.importorskip("peft")
    memory_error, time_error = errors(case, seed)
    assert abs(memory_error) < 0.03 and abs(time_error) < 0.2
