"""The Your model page: its views, Measure and Try it, and what it says of a faulty function."""

import json
import os
from dataclasses import replace

import pytest
from helpers import settle
from page_helpers import charts, control, enter, press
from page_properties import Screen
from pretend_gpu import PretendGpu

from perfcore.cli.main import main
from perfcore.errors import InputError
from perfcore.modules.results import Part
from perfcore.plugins import offered_models
from perfcore.ui.your_model.layer_groups import OUTSIDE, OWN, layer_groups

H100 = "predicted-h100-sxm"
MARKUP = "**<b>`x`:smile:"
# One function with several faults on offer, since each function takes a process.
SOURCE = f'''import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width, branch):
        super().__init__()
        self.add_module("{MARKUP}", nn.Linear(width, 8 * width + 1))
        self.last, self.branch = nn.Linear(8 * width + 1, 8), branch

    def forward(self, x):
        y = getattr(self, "{MARKUP}")(x)
        return self.last(y.relu() if self.branch and y.sum() > 0 else y)


def net(batch=4096, width=512, branch=False, mode=1, scale=0.5, name="mine"):
    """Two layers."""
    assert width != 13, "unlucky"
    return Net(width, branch), scale * torch.randn(batch, width)


def _helper(): ...
def needs(argument): ...
'''


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "mine.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def screen(file, monkeypatch):
    monkeypatch.setenv(offered_models.LAUNCH_VARIABLE, json.dumps([str(file)]))
    return Screen(monkeypatch)


def rows(screen, title):
    return screen.export(title)["rows"]


def step(screen):
    (row,) = rows(screen, "The whole step")
    return row


def test_layers_add_up_and_their_names_stay_text(screen):
    screen.visit("your_model", source=H100, show="flops")
    layers = {row["layers"]: row for row in rows(screen, "Layers")}
    assert layers[MARKUP]["work_flops"] == 2 * 4096 * 512 * 4097
    assert sum(row["predicted_s"] for row in layers.values()) == pytest.approx(
        step(screen)["predicted_kernel_time_s"]
    )
    assert "`**<b>'x':smile: (Linear)`" in screen.drawn.takeaways[0]


def test_only_numbers_reach_the_function_from_a_link(screen, file):
    app = screen.visit("your_model", source=H100, scale="0.25", name="theirs").app
    settings = screen.export("Layers")["settings"]
    assert (settings["scale"], settings["name"]) == (0.25, "mine")
    assert len(screen.visit("your_model", function=f"{file}:needs", source=H100).app.warning) == 1
    assert enter(app, "module_net.scale", "open").error


def test_an_error_has_its_file_and_line_and_keeps_the_controls(screen):
    app = screen.visit("your_model", source=H100, width=13).app
    line = 1 + SOURCE.splitlines().index('    assert width != 13, "unlucky"')
    assert f"mine.py line {line}" in app.error[0].value
    assert not enter(app, "module_net.width", 16).error


def test_a_branch_on_data_makes_the_totals_partial(screen):
    screen.visit("your_model", source=H100, branch="true")
    assert step(screen)["partial"] and len(rows(screen, "Unpriced")) == 1
    assert all("partial" in metric.label for metric in screen.drawn.metrics)


def test_applying_a_change_gives_its_prediction(screen):
    app = screen.visit("your_model", source=H100, view="advice", width=2048).app
    padding = next(row for row in rows(screen, "Changes") if row["change"] == "padding")
    assert padding["verdict"] == "faster" and app.button(key="try padding").disabled
    app.button(key="apply padding").click().run()
    assert app.query_params["with"] in ("padding", ["padding"])
    assert step(screen)["predicted_s"] == padding["predicted_s"]


def test_a_step_too_large_is_predicted_and_not_measured(screen, pretend):
    pretend()
    app = screen.visit("your_model", batch=2**22, width=4096).app
    assert app.button(key="measure").disabled and len(app.warning) == 1
    assert not step(screen)["fits"] and 0 < step(screen)["largest_batch"] < 2**22


@pytest.mark.parametrize("card", ["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def test_measure_and_try_it(screen, card, pretend, monkeypatch):
    """A real card may be shared with other tests, so no time is held to a figure."""
    if card == "pretend":
        pretend()
    answer = PretendGpu._answer
    kernels = [(MARKUP, 3e-4), ("last", 1e-4)]
    profiled = [{"layer": name, "callers": ["aten::addmm"], "time_s": s} for name, s in kernels]

    def with_layers(gpu, lane, job, point):
        more = {"key_averages": profiled} if lane == "profile_point" else {"check_error": 1e-3}
        return [replace(each, **more) for each in answer(gpu, lane, job, point)]

    monkeypatch.setattr(PretendGpu, "_answer", with_layers)
    app = screen.visit("your_model").app
    assert "time_s" not in step(screen)
    settle(press(app, "Measure"))
    whole, layers = step(screen), {row["layers"]: row for row in rows(screen, "Layers")}
    assert whole["source"] == screen.export("Layers")["source"] == "live"
    assert whole["time_s"] > whole["predicted_s"] / 5
    assert layers[MARKUP]["measured_s"] > 0 and layers["last"]["measured_s"] > 0
    drawn = charts(app)["Kernel time, by layer"]
    assert drawn[drawn.kind == "measured"].x.sum() == pytest.approx(whole["kernel_time_s"])

    control(app.get("button_group"), "module_net.view").set_value("advice").run()
    app.button(key="try padding").click().run()
    settle(app)
    tried = [row for row in rows(screen, "Changes") if row.get("measured_s")]
    assert [(row["change"], row["status"]) for row in tried] == [("padding", "ok")]
    assert tried[0]["output_deviation"] < 0.05
    assert tried[0]["measured_speedup_ratio"] == step(screen)["time_s"] / tried[0]["measured_s"]


def test_a_change_with_a_wrong_output_is_no_gain(screen, pretend):
    gpu = pretend()
    app = screen.visit("your_model", view="advice").app
    gpu.changes = {"status": "wrong_result", "reason": "off by 0.4", "time_s": None}
    app.button(key="try padding").click().run()
    settle(app)
    padding = next(row for row in rows(screen, "Changes") if row["change"] == "padding")
    assert (padding["status"], padding.get("measured_s")) == ("wrong_result", None)


def test_a_file_offers_its_public_functions_before_the_examples(screen, file, monkeypatch):
    models, faults = offered_models.offered()
    assert (list(models), faults) == (["net", "vision", "encoder", "diffusion", "decoder"], [])
    offered_models.launch_with([f"{os.path.relpath(file)}:vision"])
    assert list(offered_models.offered()[0])[:2] == ["vision", "models.vision"]
    with pytest.raises(InputError):
        offered_models.launch_with([str(file.with_name("missing.py"))])


def test_a_broken_file_is_named_with_its_line(screen, tmp_path, monkeypatch):
    (broken := tmp_path / "broken.py").write_text("import torch\ndef net(:\n")
    monkeypatch.setenv(offered_models.LAUNCH_VARIABLE, json.dumps([f"{broken}:net"]))
    app = screen.visit("your_model", function="net").app
    assert "broken.py line 2" in app.error[0].value and not app.metric


def test_a_profile_without_layers_is_not_laid_beside_them():
    layers = [Part("", calls=2, predicted_s=3, time_s=4), Part("last", calls=1, predicted_s=2)]
    assert [group.time_s for group in layer_groups(layers, "predicted_s")] == [None, None]
    layers[1].time_s = 3
    assert [group.time_s for group in layer_groups(layers, "predicted_s")] == [3, 1]


def test_repeated_layers_are_merged_and_heavy_ones_opened():
    tree = {"": 100, "stem": 5, "blocks": 90}
    for block in ("blocks.0", "blocks.1"):
        tree |= {block: 45, f"{block}.attention": 7, f"{block}.attention.qkv": 6}
        tree |= {f"{block}.mlp": 30, f"{block}.mlp.up": 20, f"{block}.mlp.down": 10}
    layers = [Part(name, "Type", calls=size, predicted_s=size) for name, size in tree.items()]
    assert [(g.name, g.type, g.predicted_s) for g in layer_groups(layers, "predicted_s")] == [
        ("stem", "Type", 5),
        ("blocks.*.attention", "Type", 14),
        ("blocks.*.mlp.up", "Type", 40),
        ("blocks.*.mlp.down", "Type", 20),
        ("blocks.*", OWN, 16),
        (OUTSIDE, "", 5),
    ]


def test_the_page_shows_the_commands_answer(screen, file, capsys):
    """It comes last, because a command ends the process that the tests above share."""
    link = {"batch": 512, "step.mode": "training", "with": "compile", "source": H100}
    screen.visit("your_model", view="memory", **link)
    words = [f"{file}:net", "batch=512", "--train", "--with", "compile", "--gpu", "h100-sxm"]
    assert main(["module", *words, "--json"]) == 0
    (command,) = json.loads(capsys.readouterr().out)["rows"]
    for name in ("predicted_s", "predicted_memory_bytes", "largest_batch"):
        assert step(screen)[name] == command[name]
    areas = charts(screen.app)["Memory through the step"]
    assert areas.y.max() == command["predicted_memory_bytes"]
    assert screen.export("The whole step")["source"] == "predicted"
    assert screen.faults() == [] and not screen.app.warning
