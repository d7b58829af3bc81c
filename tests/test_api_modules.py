"""`perfcore.analyse` on live modules, the example notebook, and the budget in the docs."""

import copy
import inspect
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import perfcore
from perfcore import sources
from perfcore.costmodel.card import Ceilings
from perfcore.hardware import local
from perfcore.modules.tensors import as_arguments

ROOT = Path(__file__).parents[1]
H100 = "h100-sxm"


def small_model():
    stages = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(2)]
    return nn.Sequential(nn.Sequential(*stages), nn.Dropout(), nn.Flatten(), nn.Linear(512, 33))


def without_data(rows=4096, width=1024):
    with torch.device("meta"):
        return nn.Linear(width, 4097, bias=False), torch.empty(rows, width)


@pytest.fixture
def known_cpu(monkeypatch):
    """Spares a machine without a GPU the measuring of its ceilings."""
    if not local.gpus():
        ceilings = Ceilings(2e10, {"fp32": 1e11, "bf16": 1e11}, 1e-6, 5e-6)
        monkeypatch.setattr(sources.LiveSource, "_ceilings", lambda source, measured: ceilings)


def test_a_linear_layer_by_hand():
    step = perfcore.analyse(*without_data(), gpu=H100)
    assert (step.parameters, step.flops) == (1024 * 4097, 2 * 4096 * 1024 * 4097)
    held_bytes = 2 * (1024 * 4097 + 4096 * 1024 + 4096 * 4097)
    assert 0 <= step.predicted_memory_bytes - held_bytes <= 2**26  # workspace
    assert step.predicted_range_s[0] < step.predicted_s < step.predicted_range_s[1]
    assert (step.time_s, step.partial, step.fits) == (None, False, True)
    (row,) = step.to_dict()["rows"]
    assert (row["params"], row["predicted_s"]) == ({"batch": 4096}, step.predicted_s)
    assert step.to_frame().predicted_s[0] == step.predicted_kernel_time_s
    assert perfcore.analyse(*without_data(), gpu="t4").to_dict()["settings"]["dtype"] == "fp16"
    assert step.on("l4").predicted_s > 2 * step.predicted_s


def test_the_largest_batch_fits_and_a_larger_one_does_not():
    def fits(rows):
        return perfcore.analyse(*without_data(rows), gpu="l4", train=True).fits

    largest = perfcore.analyse(*without_data(), gpu="l4", train=True).largest_batch
    assert fits(largest) and not fits(largest + 8)
    assert perfcore.analyse(*without_data(), gpu="l4", batch_dim=None).largest_batch is None


def test_advice_is_the_prediction_with_each_change():
    step = perfcore.analyse(*without_data(), gpu=H100)
    advice = step.advise().to_frame().set_index("change")
    assert advice.predicted_s["padding"] == step.with_changes("padding").predicted_s
    assert step.with_changes("larger_batch").flops == 2 * step.flops
    assert "advice" not in step.tables


def test_a_module_and_its_inputs_are_left_as_they_were(known_cpu):
    model, images = small_model(), torch.randn(4, 8, 8, 8, requires_grad=True)
    model[1].eval()

    def state():
        tensors = [*model.state_dict(keep_vars=True).values(), images]
        return (
            [(id(t), t.dtype, t.stride(), t.grad, t.requires_grad, t.tolist()) for t in tensors],
            [{name: copy.copy(v) for name, v in vars(m).items()} for m in model.modules()],
            torch.get_rng_state().tolist(),
            (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()),
        )

    before = state()
    step = perfcore.analyse(model, images, train=True, dtype=torch.float32)
    assert step.advise().largest_batch and perfcore.analyse(model, images).predicted_s
    measured = step.measure()
    tried = step.try_changes("channels_last,checkpointing").to_frame("advice")
    assert state() == before

    layers = measured.to_frame("layers").set_index("name")
    assert 0 < layers.time_s["0.0.0"] < layers.time_s[""] == pytest.approx(measured.kernel_time_s)
    assert measured.time_s > 0 and measured.to_dict()["source"] == "live"
    assert list(tried.status) == ["ok"] and tried.check_error[0] < 1e-2 and tried.speedup[0] > 0
    assert all(measured.chart(name).to_dict()["data"]["values"] for name in measured.charts)


@pytest.mark.gpu
def test_a_module_on_the_card_is_measured_and_left_as_it_was():
    model, images = small_model().cuda(), torch.randn(64, 8, 8, 8, device="cuda")
    before = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    tried = perfcore.analyse(model, images, train=True).try_changes("cuda_graphs")
    assert list(tried.to_frame("advice").status) == ["ok"]
    assert tried.time_s > 0 and tried.peak_memory_bytes > images.nbytes
    after = model.state_dict(), torch.cuda.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_module_s_own_error_keeps_its_traceback():
    with pytest.raises(RuntimeError):
        perfcore.analyse(nn.Linear(4, 4), torch.empty(2, 5), gpu=H100)


@pytest.mark.parametrize(
    "call",
    [
        lambda: perfcore.analyse(torch.relu, torch.empty(2)),
        lambda: perfcore.analyse(*without_data(), changes="no such"),
        lambda: perfcore.analyse(*without_data(), changes="checkpointing"),
        lambda: perfcore.analyse(*without_data(), dtype=torch.int8),
        lambda: perfcore.analyse(*without_data(), gpu="no such"),
        lambda: perfcore.analyse(*without_data(8)).measure(),
        lambda: perfcore.analyse(nn.Linear(8, 8), torch.zeros(1, 8).expand(2**36, 8)).measure(),
        lambda: perfcore.analyse(*without_data()).try_changes(),
    ],
)
def test_bad_input_raises_one_kind_of_error(call, known_cpu):
    with pytest.raises(perfcore.InputError):
        call()


def test_a_layer_s_name_stays_text():
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>", nn.Linear(8, 8))
    drawn = perfcore.analyse(model, torch.empty(2, 8), gpu=H100)._repr_html_()
    assert "<script" not in drawn and "&lt;script&gt;" in drawn


@pytest.mark.parametrize("name", ["vision", "encoder", "diffusion", "decoder"])
def test_an_example_runs_small_and_is_priced_whole(name):
    function = runpy.run_path(str(ROOT / "examples" / "models.py"))[name]
    arguments = inspect.signature(function).parameters.values()
    model, inputs = function(*(each.default.cpu_default for each in arguments))
    output = model(**inputs) if isinstance(inputs, dict) else model(*as_arguments(inputs))
    assert output[0].isfinite().all()
    assert not perfcore.analyse(model, inputs, train=True, gpu=H100).partial


def test_the_budget_in_the_docs_holds_and_can_fail():
    (page,) = (ROOT / "docs").rglob("python.md")
    (code,) = re.findall(r"```python\n(import torch\n.*?def test_.*?)```", page.read_text(), re.S)

    def run(text):
        exec(text, names := {})
        names["test_a_training_step_stays_within_its_budget"]()

    run(code)
    with pytest.raises(AssertionError):
        run(code.replace("torch.empty(32,", "torch.empty(64,"))


def test_the_example_notebook_runs_and_draws(known_cpu, tmp_path):
    cells = json.loads((ROOT / "examples" / "your_model.ipynb").read_text())["cells"]
    ipython = pytest.importorskip("IPython")
    shell, pictures = ipython.InteractiveShell(ipython_dir=str(tmp_path)), 0
    try:
        for cell in filter(lambda cell: cell["cell_type"] == "code", cells):
            ran = shell.run_cell("".join(cell["source"]))
            ran.raise_error()
            shown, _ = shell.display_formatter.format(ran.result, include=["text/html"])
            pictures += shown.get("text/html", "").count("<img ")
    finally:
        shell.restore_sys_module_state()
    assert pictures == 5
