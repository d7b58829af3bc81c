"""`perfcore module`: its rows, its refusals, and measuring."""
# ruff: noqa: F401, F811

import json

import pytest
import torch
from plugin_helpers import in_process, write

from perfcore.cli import jobs
from perfcore.cli.main import main
from perfcore.hardware import local
from perfcore.measure.model import measure_here
from perfcore.modules import changes
from perfcore.modules.setup import Setup
from perfcore.modules.step import Model

NET = """
from torch import nn
def net(batch=4, width=16, p=0.1, Kind="relu", samples=1, sizes=(1, 2)):
    def block(a, b):
        return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(p), nn.Linear(width, 101)]
    return nn.Sequential(block(3, width), block(width, width), *head), torch.randn(batch, 3, 32, 32)
def needs(n): return nn.Linear(n, n), torch.randn(n, n)
def raises(): return 1 / 0
def mismatched(): return nn.Linear(3, 3), torch.randn(2, 4)
def bare(): return nn.Linear(3, 3)
"""


@pytest.fixture
def module(write, capsys):
    path = write(NET)

    def module(function, *words):
        code = main(["module", f"{path}:{function}", *words, "--json"])
        printed = capsys.readouterr()
        return json.loads(printed.out)["rows"] if code == 0 else (code, printed.err)

    return module


@pytest.mark.usefixtures("in_process")
def test_each_set_of_arguments_gets_a_row(module):
    small, large = module("net", "batch=4,8", "p=0.25", "--train", "--gpu", "a100-sxm-80gb")
    assert small["params"] == {"batch": 4, "width": 16, "p": 0.25, "kind": "relu", "samples": 1}
    assert large["flops"] == 2 * small["flops"] and large["parameters"] == small["parameters"]
    assert small["predicted_low_s"] < small["predicted_s"] < small["predicted_high_s"]
    assert small["limit"] == "host" and small["predicted_kernel_time_s"] < small["predicted_s"]
    assert (small["time_s"], small["peak_memory_bytes"], small["unpriced"]) == (None, None, [])
    assert module("needs", "n=8")[0]["parameters"] == 72


@pytest.mark.usefixtures("in_process")
def test_advice_predicts_what_making_the_change_does(module):
    (row,) = module("net", "--advise", "--gpu", "h100-sxm")
    advice = {each["change"]: each["predicted_s"] for each in row["advice"]}
    assert list(advice.values()) == sorted(advice.values())
    (changed,) = module("net", "--with", "cuda_graphs", "--gpu", "h100-sxm")
    assert advice["cuda_graphs"] == changed["predicted_s"] < row["predicted_s"]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["raises"], "mine.py line 9: ZeroDivisionError"),
        (["mismatched"], "mine.py line 10: RuntimeError"),
        (["bare"], "mine.py line 11: it must return a module and its inputs"),
        (["absent"], "it has net, needs"),
        (["needs"], "n has no default"),
        (["net", "depth=2"], "no parameter 'depth'"),
        (["net", "p=half"], "p must be a number"),
        (["net", "--with", "magic"], "no change named 'magic'"),
        (["net", "--with", "checkpointing"], "this is inference"),
        (["net", "--gpu", "t4", "--dtype", "bf16"], "lacks bf16"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(module, words, cause):
    code, said = module(*words)
    assert code == 2 and cause in said and said.count("\n") == 1


@pytest.mark.usefixtures("in_process")
def test_a_step_is_measured_and_profiled_unless_it_is_too_large(module, monkeypatch):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: None)
    row, huge = module("net", "width=16,1048576", "--train", "--dtype", "fp32", "--measure")
    assert (row["status"], huge["status"], huge["time_s"]) == ("ok", "out_of_memory", None)
    layers = {part["name"]: part["time_s"] for part in row["layers"]}
    assert 0 < layers["1.0"] < layers["1"] < layers[""] == pytest.approx(row["kernel_time_s"])
    assert {part["name"]: part for part in row["operators"]}["convolution_backward"]["time_s"] > 0


def build():
    scope = {"torch": torch}
    exec(NET, scope)
    return Model(*scope["net"]())


def test_a_change_is_checked_against_the_unchanged_model(monkeypatch):
    setup = Setup(True, "fp32", "adamw", ("channels_last", "checkpointing", "padding"))
    sound, _ = measure_here(build(), setup, local.find("cpu"))
    assert sound.ok and sound.check_error < 1e-5
    monkeypatch.setitem(changes.TO_MODEL, "padding", lambda model: model[-1].reset_parameters())
    assert measure_here(build(), setup, local.find("cpu"))[0].status == "wrong_result"


@pytest.mark.gpu
@pytest.mark.parametrize("train", [False, True])
def test_on_a_card_changes_pass_their_check_and_memory_is_as_predicted(module, train):
    words = ["batch=256", "width=128", "--measure", *["--train"] * train]
    (row,) = module("net", *words)
    assert row["peak_memory_bytes"] == pytest.approx(row["predicted_memory_bytes"], rel=0.2)
    assert row["kernel_time_s"] == pytest.approx(row["predicted_kernel_time_s"], rel=0.5)
    assert all(part["time_s"] for part in row["layers"] if part["type"] == "Conv2d")
    shared = ("channels_last", "bf16", "fused_attention", "padding")
    setups = [Setup(train, "fp32", "adamw", (*shared, "cuda_graphs", *["fused_optimizer"] * train))]
    setups += [Setup(True, changes=(*shared, "checkpointing"))] * train
    measured = [measure_here(build(), setup, local.find())[0] for setup in setups]
    assert [(each.status, each.reason) for each in measured] == [("ok", None)] * len(setups)
    assert measured[0].timing == "graph"
