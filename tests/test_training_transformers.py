"""Predicted peak memory against real steps of transformers' models, on seeded random sizes.

PERFCORE_TEST_SEEDS sets how many configs and setups each family gets.
"""

import os
import random
from dataclasses import replace

import pytest

from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.style import CHECKED, style_of
from perfcore.llm.training.adapters import target_modules
from perfcore.llm.training.memory import timeline
from perfcore.llm.training.setup import Setup

pytest.importorskip("transformers")
from training_steps import peak_bytes

SEEDS = int(os.environ.get("PERFCORE_TEST_SEEDS", "2"))


def draw(family, seed):
    rng = random.Random(f"{family} {seed}")
    heads, head_dim = rng.choice([2, 4]), 32
    config = {
        "model_type": family,
        "num_hidden_layers": rng.randint(2, 3),
        "hidden_size": heads * head_dim,
        "num_attention_heads": heads,
        "intermediate_size": 32 * rng.randint(4, 10),
        "vocab_size": rng.choice([100, 400, 1500]),
        "tie_word_embeddings": rng.random() < 0.5,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    }
    if family == "gpt_neox":
        config["hidden_act"] = rng.choice(["gelu", "gelu_fast"])
        config["use_parallel_residual"] = rng.random() < 0.5
    elif family != "gpt2":
        config |= {"num_key_value_heads": rng.choice([1, 2, heads]), "head_dim": head_dim}
    if family in ("mistral", "gemma2", "gemma3_text"):
        config["sliding_window"] = rng.choice([24, 4096])
    setup = Setup(
        batch=rng.randint(1, 3),
        seq=rng.choice([32, 64, 96]),
        precision=rng.choice(["autocast", "autocast", "half", "fp32"]),
        attention="eager" if family == "gemma2" or seed % 2 else "fused",
        checkpointing=rng.random() < 0.4,
        accumulation=rng.choice([1, 1, 2]),
    )
    return config, setup


def fine_tuning(family, seed):
    config, setup = draw(family, seed)
    rng = random.Random(f"{family} {seed} tuned")
    return config, replace(
        setup,
        lora_rank=(rank := rng.choice([0, 4, 8, 32])),
        lora_targets=rng.choice(["qv", "attention", "all"]),
        base=rng.choice(["bf16", "nf4"]) if rank else "bf16",
        precision=rng.choice(["half", setup.precision]),
        optimizer=rng.choice(["adamw", "adamw_8bit"]),
        fused_loss=rng.random() < 0.5,
    )


def error(config, setup):
    loaded = describe(config, "drawn")
    step = loaded.model, style_of(loaded), replace(setup, capability=(0, 0))
    predicted_bytes = timeline(*step).peak(setup.batch).total_bytes(setup.batch)
    return predicted_bytes / peak_bytes(config, setup, target_modules(*step)) - 1


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", CHECKED)
@pytest.mark.grid
def test_peak_memory_is_within_3_percent_of_a_real_step(family, seed):
    assert abs(error(*draw(family, seed))) < 0.03
