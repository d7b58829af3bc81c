"""`perfcore train`, and the same answers from Python and on the page."""

import json
import sys

import pytest
from page_helpers import visit

import perfcore
from perfcore import sources, units
from perfcore.cli.main import main
from perfcore.experiments.train_step import TRAIN_STEP
from perfcore.llm.training import ranking
from perfcore.results import run_tables
from perfcore.results.types import Measurement

GPU = ("--gpu", "h100-sxm")
QLORA = {"lora_rank": 8, "base": "nf4", "optimizer": "adamw_8bit", "fused_loss": True, "batch": 2}


@pytest.fixture
def rows(capsys):
    def run(*words):
        assert main(["train", *map(str, words), *GPU, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    return run


def figures(app):
    return {metric.label.strip("*"): metric.value for metric in app.metric}


def test_the_command_python_and_the_page_agree(rows):
    (row,) = rows("llama-3.1-8b", *(f"{name}={value}" for name, value in QLORA.items()))
    assert (row["trainable_parameters"], row["fits"]) == (20_971_520, True)
    assert row["params"]["precision"] == "half" and row["time_s"] is None
    assert row["predicted_low_s"] < row["predicted_s"] < row["predicted_high_s"]
    assert perfcore.train("llama-3.1-8b", gpu="h100-sxm", **QLORA).rows == [row]
    app = visit(
        "training", unfold=False, source="predicted-h100-sxm", model="llama-3.1-8b", **QLORA
    )
    shown = figures(app)
    assert shown["Peak memory"] == units.size(row["predicted_memory_bytes"])
    assert shown["Step time"] == units.duration(row["predicted_s"])
    assert not any("not checked on a GPU" in line.value for line in app.caption)
    app = visit("training", unfold=False, source="predicted-h100-sxm", precision="master")
    assert any("not checked on a GPU" in line.value for line in app.caption)


def test_in_a_grid_a_conflict_costs_only_its_row(rows):
    found = rows("gpt2", "lora_rank=0,4", "base=bf16,nf4", "optimizer=adamw8bit")
    assert [row["fits"] for row in found] == [True, None, True, True]
    assert found[1]["status"] == "unsupported"


def test_each_remedy_fits_when_it_is_run(rows):
    (row,) = rows("llama-3.1-8b")
    assert row["excess_bytes"] == row["predicted_memory_bytes"] - row["usable_bytes"] > 0
    assert len(row["remedies"]) == 3
    for remedy in row["remedies"]:
        (after,) = rows("llama-3.1-8b", *(f"{n}={v}" for n, v in remedy["params"].items()))
        assert after["fits"] and after["predicted_s"] == remedy["predicted_s"]


def test_a_points_file_may_name_models_and_keep_its_results(rows, tmp_path):
    (path := tmp_path / "steps.csv").write_text(
        "Model;LoRA_rank;batch;time_s\ngpt2;8;1;0.1\nllama-3.2-1b;;2;0.2\n"
    )
    found = rows("--points", path, "lora_targets=qv")
    assert [row["trainable_parameters"] for row in found] == [294_912, 1_235_814_400]


def test_an_export_of_several_cards_does_not_credit_them_all_to_the_first(tmp_path):
    (tmp_path / "points.csv").write_text("gpu,batch\nl4,1\nt4,1\n")
    out = tmp_path / "rows.json"
    assert main(["train", "gpt2", "--points", str(tmp_path / "points.csv"), "--out", str(out)]) == 0
    about = json.loads(out.read_text())
    assert (about["gpu"], about["device"]) == (None, {"name": "L4, T4"})


def test_a_point_names_only_the_fine_tuning_settings_that_it_uses():
    """So that it pairs with stored runs that have none."""
    device = sources.predicted("h100-sxm").device
    usual = TRAIN_STEP.resolve({"lora_rank": 0, "optimizer": "adamw", "compiled": False}, device)
    assert [*usual] == [
        *("model", "layers", "batch", "seq", "precision"),
        *("attention", "checkpointing", "accumulation", "dtype"),
    ]
    adapted = TRAIN_STEP.resolve({"lora_rank": 8, "base": "nf4"}, device)
    assert adapted == usual | {"lora_rank": 8, "base": "nf4", "precision": "half"}


def test_a_table_keeps_apart_points_with_and_without_an_optional_setting(capsys):
    assert (
        main(["predict", "train_step", "lora_rank=8,0", "model=gpt2", "seq=64", "--gpu", "l4"]) == 0
    )
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[5:7]] == ["8", "0"]
    given = [{"seq": 64, "lora_rank": 8}, {"seq": 64, "remark": "mine"}]
    found = [Measurement("train_step", "transformers", params, "burst", "ok") for params in given]
    run_tables.drop_remarks(found, [], {"train_step": ("seq", "lora_rank", "base")})
    assert [each.params for each in found] == [{"seq": 64, "lora_rank": 8}, {"seq": 64}]


def test_a_quantized_checkpoint_is_kept_under_adapters(rows, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "vocab_size": 64}
    config |= {"num_attention_heads": 2, "intermediate_size": 512}
    (path := tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    )
    whole, adapted = rows(path, "lora_rank=0,1")
    assert (whole["params"]["base"], adapted["params"]["base"]) == ("bf16", "stored")
    assert all(any("gptq" in note for note in row["notes"]) for row in (whole, adapted))


def test_a_ranking_holds_what_is_given_and_opens_as_a_step(rows):
    found = rows("gpt2", "--rank", "lora_rank=4", "compiled=false")
    assert [row["place"] for row in found] == [*range(1, 17)]
    assert {(row["params"]["lora_rank"], row["params"]["compiled"]) for row in found} == {
        (4, False)
    }
    app = visit("training", source="predicted-h100-sxm", model="gpt2", view="fit")
    best = rows("gpt2", "view=fit")[0]
    assert app.metric[0].value == f"{units.number(best['tokens_per_s'])} tokens/s"
    next(button for button in app.button if button.label.startswith("See")).click().run()
    assert figures(app)["Step time"] == units.duration(best["predicted_s"]) and not app.warning


@pytest.mark.parametrize("settings", [{}, {"gpus": 2, "hop_us": 3}])
def test_a_redraw_does_not_repeat_the_ranking(settings, monkeypatch):
    searches = []
    monkeypatch.setattr(ranking, "ranked", lambda start, *_: searches.append(start) or [start])
    link = {"source": "predicted-h100-sxm", "model": "gpt2", "view": "fit"}
    assert not visit("training", unfold=False, **link, **settings).run().exception
    assert len(searches) == 1


def test_a_whole_run_takes_its_links_settings(rows):
    (row,) = rows("llama-3.1-70b", "view=run", "tokens=15000", "gpus=1024", "mfu=50")
    assert row["days"] == pytest.approx(6 * 70.554e9 * 15e12 / (512 * 989.4e12) / 86400, rel=1e-4)


def test_on_the_page_a_stand_in_settles_a_conflict():
    app = visit("training", unfold=False, source="predicted-h100-sxm", base="nf4")
    assert len(app.info) == 1 and len(app.metric) == 4


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("gpt2 base=nf4", "lora_rank=0"),
        ("gpt2 precision=master lora_rank=4 --rank", "precision=master"),
        ("gpt2 lora_rank=-1", "lora_rank"),
        ("gpt2 lora_targets=mlp", "qv, attention, all"),
        ("gpt2 tokens=5", "view=step"),
        ("gpt2 view=step,run", "one view"),
        ("gpt2 --rank --measure", "--measure"),
        ("lora_rank=4", "name a model"),
    ],
)
def test_bad_input_is_one_line(words, named, capsys):
    assert main(["train", *words.split(), *GPU]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_a_missing_extra_is_named(monkeypatch, capsys):
    for name in ("peft", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["train", "gpt2", "lora_rank=4", "base=nf4", "--measure"]) == 2
    assert "pip install peft bitsandbytes" in capsys.readouterr().err
