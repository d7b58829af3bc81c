"""A page, an experiment and a command give the same answer, and a page agrees with itself."""

import json
import random

import pytest
from page_helpers import charts
from page_properties import Screen, random_settings
from pytest import approx

from perfcore import sources, units
from perfcore.cli.experiments import requested_points
from perfcore.cli.main import main
from perfcore.cli.parser import parse

H100 = "predicted-h100-sxm"
CHANGES = "What a change would do"  # a table whose first row is the settings as they are


@pytest.fixture
def screen(monkeypatch):
    return Screen(monkeypatch)


@pytest.fixture
def command(capsys):
    def run(*words):
        main([*words, "--gpu", "h100-sxm", "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def as_set(screen, title):
    return screen.export(title)["rows"][0]


def figures(screen):
    return {metric.label.split("**")[1]: metric.figure for metric in screen.drawn.metrics}


@pytest.mark.parametrize(("model", "batch"), [("llama-3.1-8b", 1), ("qwen3-0.6b", 8)])
def test_ttft_and_tpot(screen, command, model, batch):
    row = as_set(screen.visit("inference", source=H100, model=model, batch=batch), CHANGES)
    load = (f"model={model}", f"batch={batch}", "phase=prefill,decode")
    answer = command("predict", "generate", *load, "--variants", "cublas")
    times_s = [each["predicted_s"] for each in answer["rows"]]
    assert [row["ttft_s"], row["tpot_s"]] == approx(times_s, rel=1e-9)


def test_the_8b_prefill_is_near_its_measurement(command):
    (graph, _) = command("predict", "generate", "phase=prefill")["rows"]
    assert graph["predicted_s"] == approx(49.6e-3, rel=0.04)


@pytest.mark.parametrize("experiment", ["generate", "train_step"])
def test_a_whole_model_keeps_the_load_of_released_runs_and_so_pairs_with_them(experiment):
    device = sources.predicted("h100-sxm").device
    (point,) = requested_points(parse(["run", experiment]), device)
    assert point.load == "burst"


@pytest.mark.parametrize("settings", [{}, {"batch": 1, "seq": 512, "checkpointing": True}])
def test_a_training_step(screen, command, settings):
    row = as_set(screen.visit("training", source=H100, **settings), CHANGES)
    (other,) = command("predict", "train_step", *(f"{k}={v}" for k, v in settings.items()))["rows"]
    assert row["step_s"] == approx(other["predicted_s"], rel=1e-9)


@pytest.mark.parametrize(("model", "context"), [("llama-3.1-8b", 128), ("qwen3.5-27b", 65536)])
def test_the_largest_batch_and_context(screen, command, model, context):
    answer = command("model", model, f"context={context}", "batch=32")
    expected = [
        answer[name] for name in ("largest_batch", "largest_context", "predicted_peak_bytes")
    ]
    names = ("largest_batch_at_this_context", "longest_context_at_this_batch", "peak_memory_bytes")
    for page, title in (("inference", CHANGES), ("kv_cache", "Memory of one card")):
        row = as_set(screen.visit(page, source=H100, model=model, context=context, batch=32), title)
        assert [row[name] for name in names] == expected


LARGEST = {
    "Largest batch": "largest_batch_at_this_context",
    "Longest context": "longest_context_at_this_batch",
}
INFERENCE = {"TTFT": "ttft_s", "TPOT": "tpot_s", "Tokens/s": "tokens_per_s", **LARGEST}
TRAINING = {"Peak memory": "peak_memory_bytes", "Step time": "step_s", "MFU": "mfu_share"}


@pytest.mark.parametrize(
    ("page", "view", "title", "fields"),
    [
        ("inference", {"view": "speed"}, CHANGES, INFERENCE),
        ("training", {"view": "step"}, CHANGES, TRAINING | {"Largest batch": "largest_batch"}),
        ("kv_cache", {"model": "gemma-3-27b"}, "Memory of one card", LARGEST),
    ],
)
def test_the_headline_is_the_selected_row_and_lies_on_the_line(screen, page, view, title, fields):
    usual, rng = screen.visit(page, source=H100, **view).app, random.Random(page)
    for _ in range(3):
        link = random_settings(usual, rng, keep={"chart", "cards", *view}) | view
        screen.visit(page, source=rng.choice([H100, "predicted-rtx-4090"]), **link)
        row, shown = as_set(screen, title), figures(screen)
        assert {k: shown[k] for k in fields} == {
            k: units.by_name(f, row[f]) for k, f in fields.items()
        }
        assert screen.faults() == []
        data = next(iter(charts(screen.app).values()))
        if page != "training":
            (x,) = data[data.kind == "selected"].x
            y = data[(data.kind == "line") & (data.x == x)].y.iloc[0]
            assert y == approx(row["tpot_s" if page == "inference" else "kv_cache_bytes"])
