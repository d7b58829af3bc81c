"""Adapters, nf4 and 8-bit AdamW against peft and bitsandbytes themselves, where installed.

PERFCORE_TEST_SEEDS sets how many configs each family gets.
"""

import copy
import json
import os

import pytest
import torch
from random_configs import random_config

from perfcore.cli.main import main
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.families import WRAPPERS, families
from perfcore.llm.configs.style import CHECKED, style_of
from perfcore.llm.training.adapters import target_modules, trainable_parameters
from perfcore.llm.training.memory import weight_bytes
from perfcore.llm.training.setup import Setup
from perfcore.workloads.train_step import build

transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "bitsandbytes"))
from test_training_transformers import error, fine_tuning  # noqa: E402
from training_steps import tensor_bytes  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("PERFCORE_TEST_SEEDS", "2"))
TINY = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 96}
TINY |= {"num_attention_heads": 2, "intermediate_size": 160}


def trained(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("targets", ["qv", "attention", "all"])
@pytest.mark.parametrize("family", families())
def test_trainable_parameters_are_pefts(family, targets):
    for seed in range(SEEDS):
        loaded = describe(config := random_config(family, seed), family)
        setup = Setup(1, 8, "half", "eager", lora_rank=3 + seed, lora_targets=targets)
        step = loaded.model, style_of(loaded), setup
        if expected := trainable_parameters(*step):
            with torch.device("meta"):
                model = build(copy.deepcopy(config), setup, target_modules(*step))
            assert trained(model) == expected, seed


@pytest.mark.parametrize(
    ("outer", "inner"),
    [*((name, f"{name}_text") for name in WRAPPERS), ("llava", "llama"), ("mistral3", "mistral")],
)
def test_a_multimodal_models_adapters_are_its_language_models(outer, inner):
    config = {"model_type": outer, "text_config": random_config(inner, 0)}
    loaded = describe(config, outer)
    with torch.device("meta"):
        built = transformers.CONFIG_MAPPING[outer].from_dict(copy.deepcopy(config))
        model = transformers.AutoModelForImageTextToText.from_config(built)
        others = r"(?!.*language_model).*"
        lora = peft.LoraConfig(r=8, target_modules="all-linear", exclude_modules=others)
        peft.get_peft_model(model, lora)
    assert trained(model) == trainable_parameters(
        loaded.model, style_of(loaded), Setup(1, 8, lora_rank=8)
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3"])
def test_nf4_weights_are_as_large_as_transformers_loads_them(family, tmp_path):
    config = random_config(family, 1)
    build(copy.deepcopy(config), Setup(1, 8, "half", "eager")).save_pretrained(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu"
    )
    loaded = describe(config, family)
    predicted_bytes = weight_bytes(loaded.model, style_of(loaded), Setup(1, 8, "half", base="nf4"))
    assert predicted_bytes == tensor_bytes(list(model.parameters()))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", CHECKED)
def test_peak_memory_is_near_a_real_steps(family, seed):
    assert abs(error(*fine_tuning(family, seed))) < 0.1


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        "lora_rank=16",
        "lora_rank=16 base=nf4",
        "optimizer=adamw_8bit",
        "fused_loss=true",
        "lora_rank=16 compiled=true",
    ],
)
def test_a_step_on_a_card_is_as_predicted(settings, capsys):
    assert main(["train", "llama-3.2-1b", "batch=4", *settings.split(), "--measure", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    peak_bytes = row["peak_memory_bytes"] or row["extrapolated_peak_bytes"]
    memory, time = (0.08, 0.15) if "compiled" in settings else (0.03, 0.1)
    assert row["predicted_memory_bytes"] == pytest.approx(peak_bytes, rel=memory)
    assert row["predicted_s"] == pytest.approx(row["time_s"] or row["extrapolated_s"], rel=time)


def test_the_command_measures_qlora_with_every_saving(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(TINY))
    settings = "batch=2 seq=16 lora_rank=4 base=bf16,nf4 optimizer=adamw_8bit checkpointing=true"
    assert main(["train", str(path), *settings.split(), "fused_loss=1", "--measure", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["status"], row["layers_run"]) for row in rows] == [("ok", 2)] * 2
    assert all(row["time_s"] > 0 for row in rows)
