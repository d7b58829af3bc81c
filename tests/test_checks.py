"""Checking a plan: real training steps on this device, and the pages' buttons on a pretend card."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from helpers import point, predicted, settle
from page_helpers import text, visit
from random_configs import random_config

from perfcore import sources, units
from perfcore.analysis import checks
from perfcore.analysis.explain import explain
from perfcore.cli.main import main
from perfcore.errors import InputError, PerfcoreError
from perfcore.experiments.spec import Case
from perfcore.experiments.train_step import TRAIN_STEP
from perfcore.experiments.whole_model import loaded_model, model_text, running_model
from perfcore.hardware import local
from perfcore.llm.configs import load
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.families import families
from perfcore.measure.point import measure
from perfcore.ui.frame import downloads
from perfcore.workloads import train_step

pytest.importorskip("transformers")
HYBRIDS = ("nemotron_h", "qwen3_5", "qwen3_next")
H100 = sources.predicted("h100-sxm")
TINY = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 32, "vocab_size": 64}
TINY |= {"num_attention_heads": 2, "intermediate_size": 48}


def tiny_point(config=TINY, **given):
    given = {"model": json.dumps(config), "layers": 0, "batch": 2, "seq": 8, **given}
    return point("train_step", local.find(), **given)


def stepped(**given):
    return measure(tiny_point(**given), local.find(), lambda stage: None)[0]


@pytest.mark.parametrize(
    "given",
    [
        {"precision": "autocast", "layers": 2},
        {"precision": "half", "checkpointing": True},
        {"precision": "fp32", "attention": "eager", "accumulation": 2},
    ],
)
@pytest.mark.grid
def test_a_real_step_is_timed(given):
    result = stepped(**given)
    assert (result.status, result.reason) == ("ok", None) and result.time_s > 0


def test_a_step_trains_every_weight_and_keeps_no_gradient():
    workload = train_step.TrainStep(Case(tiny_point().params, "transformers", local.find()))
    inputs = workload.inputs()
    before = [weight.detach().clone() for weight in inputs[1:]]
    workload.bind(inputs)()
    assert not any(map(torch.equal, before, inputs[1:]))
    assert all(weight.grad is None for weight in inputs[1:])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("family", [f for f in families() if not f.startswith(HYBRIDS)])
def test_transformers_builds_the_first_layers_of_every_family(family):
    configs = (random_config(family, seed) for seed in range(99))
    config = next(config for config in configs if len(describe(config, "").model.layers) > 3)
    params = tiny_point(config, layers=2, attention="eager").params
    weights = train_step.TrainStep(Case(params, "transformers", local.find())).inputs()[1:]
    assert sum(w.numel() for w in weights) == train_step.parameters(running_model(params))


def test_without_transformers_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = stepped()
    assert result.status == "unsupported" and "needs the transformers package" in result.reason


def test_what_the_card_has_no_room_for_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (20 * 10**9, 80 * 10**9))
    case = Case(point("train_step", H100.device).params, "transformers", H100.device)
    with pytest.raises(torch.OutOfMemoryError, match=r"need 47 GB, and the card has 20 GB free"):
        train_step.TrainStep(case)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": "llama-9"}, "unknown preset"),
        ({"model": "/etc/hostname"}, "unknown preset"),
        ({"model": '{"model_type": "olmo"}'}, "not described"),
        ({"model": json.dumps(TINY | {"hidden_size": -1})}, "hidden_size"),
        ({"model": "{" * 10**5}, "longer than"),
        ({"layers": 17}, "the model has 16"),
    ],
)
def test_a_bad_model_names_the_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        point("train_step", H100.device, **given)


@pytest.mark.parametrize("name", load.presets())
def test_a_config_reaches_the_worker_as_the_same_model(name):
    loaded = load.from_preset(name)
    assert loaded_model(model_text(loaded)).model == loaded.model


def test_the_command_line_takes_a_config_file(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(TINY))
    assert main(["predict", "train_step", f"model={path}", "--gpu", "h100-sxm", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert running_model(row["params"]) == describe(TINY, "").model


def planned(model):
    return checks.plan_point(TRAIN_STEP, {"model": model}, H100.device, H100.predict)


def test_it_runs_the_most_layers_that_fit():
    assert planned("llama-3.2-1b").params["layers"] == 0
    cut = planned("llama-3.1-8b")
    more = point("train_step", H100.device, **cut.params | {"layers": cut.params["layers"] + 1})
    ran, larger = (row.cost.footprint_bytes for row in H100.predict([cut, more]))
    assert ran <= 0.9 * (H100.device.memory_bytes - 2**30) < larger


def test_dense_first_layers_never_stand_for_experts():
    with pytest.raises(InputError, match="even a run of 4 layers needs"):
        planned("deepseek-v3")


def test_a_step_that_waits_for_python_is_said_to():
    finding = explain(row := predicted("train_step", "transformers", batch=1, seq=1024))
    assert finding.cause == "launch" and finding.figures["kernels"] == row.cost.launches


def test_an_extrapolation_carries_the_measured_error_to_all_layers():
    assert checks.Figure(predicted=90, measured=100, whole=360).extrapolated == pytest.approx(400)
    assert checks.Figure(90, 100).extrapolated is checks.Figure(90, None, 360).extrapolated is None


def figures(app):
    return {metric.label.replace("*", ""): metric.value for metric in app.metric}


def check(app):
    assert "measured" not in " ".join(figures(app))
    app.button("check").click()
    return settle(app)


def test_the_training_page_checks_its_own_prediction(pretend, monkeypatch):
    card, exports = pretend(), {}
    card.changes = {"time_s": 0.25, "peak_memory_bytes": 10**10, "details": {"held_bytes": 10**10}}
    monkeypatch.setattr(downloads, "table_menu", lambda title, *both: exports.update({title: both}))
    shown = figures(check(visit("training")))
    assert (shown["Step time, measured"], shown["Peak memory, measured"]) == ("250 ms", "20 GB")
    records, provenance, *_ = exports["Measured against predicted"]
    (record,) = records()
    assert units.duration(record["predicted_s"]) == shown["Step time"]
    assert units.size(record["predicted_peak_bytes"]) == shown["Peak memory"]
    assert (provenance()["source"], record.get("extrapolated_s")) == ("live", None)
    assert exports["Operators"][1]()["source"] == "predicted"
    assert "Step time, measured" in figures(visit("training"))  # another viewer, from the store


def test_a_check_that_stops_says_why(pretend):
    def fail(job):
        raise PerfcoreError("torch cannot use this driver")

    pretend().before = fail
    assert "cannot use this driver" in check(visit("training")).error[0].value


def test_a_check_stays_with_its_card(pretend, monkeypatch):
    first = pretend().device
    monkeypatch.setattr(local, "gpus", lambda: (first, replace(first, uuid="GPU-other", index=1)))
    app = check(visit("training"))
    assert "Step time, measured" in figures(app)
    assert "Step time, measured" not in figures(
        app.selectbox("source.box").set_value("cuda:1").run()
    )


def test_fewer_layers_are_labelled(pretend):
    pretend()
    app = check(visit("training", model="llama-3.1-8b"))
    assert "of 32 layers can be run" in text(app) and ", extrapolated" in text(app)


def test_the_inference_page_checks_both_phases_in_both_modes(pretend):
    card = pretend()
    app = check(visit("inference", model="sliders", batch=1))
    table = app.dataframe[0].value
    assert list(zip(table["phase"], table["variant"], strict=True)) == [
        (phase, variant) for phase in ("prefill", "decode") for variant in ("graph", "eager")
    ] + [("decode", "cublas")]
    assert units.duration(table["predicted (ms)"][4] / 1e3) == figures(app)["TPOT"]
    assert table["predicted (ms)"][2] < table["predicted (ms)"][4]
    assert "% of the datasheet's" in text(app)
    assert not card.source.measurements("generate")  # a viewer's own model is not stored


@pytest.mark.parametrize(
    ("page", "query", "reason"),
    [
        ("inference", {"model": "mixtral-8x7b"}, "mixtral is predicted only"),
        ("inference", {"model": "mistral-7b-v0.1", "context": 8192}, "beyond 4,096 tokens"),
        ("inference", {"weights": "fp8"}, "predicted only"),
        ("inference", {"cache": "fp8"}, "predicted only"),
        ("inference", {"cards": 2}, "predicted only"),
        ("inference", {"batch": 4096, "context": 8192}, "even a run of 1 layer needs"),
        ("training", {"model": "gpt-oss-20b"}, "choose eager attention"),
        ("training", {"model": "qwen3.5-27b"}, "recurrent layers are predicted only"),
        ("training", {"seq": 1}, "no next token"),
        ("training", {"precision": "master"}, "no master copy"),
        ("training", {"model": "gpt2", "seq": 2048}, "only 1,024 positions"),
        ("training", {"source": "recorded-h200-sxm"}, "Pick a live GPU"),
    ],
)
def test_what_cannot_be_checked_says_why(pretend, page, query, reason):
    pretend()
    app = visit(page, **query)
    (button,) = [button for button in app.button if button.label.startswith("Run it")]
    assert button.disabled and reason in text(app)


@pytest.mark.gpu
@pytest.mark.parametrize("page", ["training", "inference"])
def test_a_check_on_the_card(page):
    app = check(visit(page, model="qwen3-0.6b"))
    table = app.dataframe[0].value
    assert set(table["status"]) == {"ok"} and table["measured (ms)"].min() > 0
    assert page == "inference" or table["peak error (%)"][0] < 3
