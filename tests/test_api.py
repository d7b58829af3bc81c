"""The Python API for experiments and traces: the commands' answers, as frames and charts."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from trace_helpers import back_to_back, document

import perfcore
from perfcore.cli.main import main

ROOT = Path(__file__).parents[1]
MARKUP = "<img src=x onerror=alert(1)></script>"


def printed(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def picture(result):
    """The SVG that a notebook shows."""
    return base64.b64decode(re.search(r'base64,([^"]*)"', result._repr_html_())[1]).decode()


def test_importing_loads_nothing_heavy_and_predicting_loads_no_torch():
    script = (
        "import sys, perfcore\n"
        "print(sorted({'torch', 'pandas', 'numpy', 'streamlit'} & {*sys.modules}))\n"
        "perfcore.predict('matmul', gpu='t4').to_frame(), perfcore.read_trace\n"
        "print(sorted({'torch', 'streamlit'} & {*sys.modules}))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n[]\n", "")


def test_type_checkers_see_every_name():
    stub = (ROOT / "perfcore" / "__init__.pyi").read_text()
    assert {*re.findall(r" as (\w+)", stub), "__version__"} == set(perfcore.__all__)
    assert all(getattr(perfcore, name) for name in perfcore.__all__)
    assert not hasattr(perfcore, "analyze_this")


def test_a_prediction_is_the_commands(capsys):
    rows = perfcore.predict("matmul", gpu="l4", m=range(512, 1025, 512), dtype=torch.float16)
    command = printed(capsys, "predict", "matmul", "m=512,1024", "dtype=fp16", "--gpu", "l4")
    assert rows.to_dict()["rows"] == command["rows"]
    frame = rows.to_frame()
    assert len(rows) == len(frame) == len(command["rows"])
    assert list(frame.m.unique()) == [512, 1024] and set(frame.source) == {"predicted"}
    assert frame.predicted_s[0] == command["rows"][0]["predicted_s"]


@pytest.mark.parametrize(
    ("params", "charts", "kind"),
    [
        ({}, ("time",), "bar"),
        ({"m": [64, 4096]}, ("time", "rate", "bandwidth"), "predicted"),
        ({"m": [64, 4096], "dtype": ["bf16", "fp32"]}, ("time",), "bar"),
    ],
)
def test_a_chart_holds_every_prediction(params, charts, kind):
    rows = perfcore.predict("matmul", gpu="h100-sxm", variants="torch", **params)
    assert rows.charts == charts
    marks = [mark for mark in rows.chart().to_dict()["data"]["values"] if mark["kind"] == kind]
    drawn = [mark["x2" if kind == "bar" else "y"] for mark in marks]
    assert drawn == pytest.approx(list(rows.to_frame().predicted_s))


@pytest.mark.parametrize(
    "call",
    [
        lambda: perfcore.predict("no such"),
        lambda: perfcore.predict("matmul", size=1),
        lambda: perfcore.predict("matmul", m=0),
        lambda: perfcore.predict("matmul", m=[]),
        lambda: perfcore.predict("matmul", m=range(1, 10**12)),
        lambda: perfcore.predict("matmul", gpu="no such"),
        lambda: perfcore.predict("matmul").to_frame("no such"),
        lambda: perfcore.predict("matmul").chart("no such"),
        lambda: perfcore.predict("matmul").chart().save("chart.bmp"),
        lambda: perfcore.run("matmul", device="cuda:99"),
        lambda: perfcore.read_trace("no such.json"),
    ],
)
def test_bad_input_raises_one_kind_of_error(call):
    with pytest.raises(perfcore.InputError):
        call()


def test_a_run_is_measured_and_stored(pretend):
    source = pretend().source
    rows = perfcore.run("matmul", m=[256, 512], n=256, k=256, variants=["torch"])
    frame = rows.to_frame()
    assert list(frame.source) == ["live", "live"] and list(frame.status) == ["ok", "ok"]
    assert set(frame.time_s) <= {each.time_s for each in source.measurements("matmul").values()}
    marks = rows.chart().to_dict()["data"]["values"]
    assert [m["y"] for m in marks if m["kind"] == "measured"] == pytest.approx(list(frame.time_s))


def test_a_trace_is_the_commands_and_its_names_stay_text(tmp_path, capsys):
    path = tmp_path / "step.json"
    path.write_bytes(document(back_to_back(("aten::mm", {}, "gemm", 30), (MARKUP, {}, "k", 10))))
    trace, command = perfcore.read_trace(path), printed(capsys, "trace", str(path))
    assert trace.kernel_time_s == pytest.approx(40e-6)
    own = json.loads(json.dumps(trace.to_dict()))
    assert all(own[name] == command[name] for name in own.keys() - {"created_at"})
    assert list(trace.to_frame().name[:2]) == ["aten::mm", MARKUP]
    assert all(trace.to_frame(name) is not None for name in trace.tables)
    assert "<img src=x" not in trace._repr_html_() and "&lt;img src=x" in trace._repr_html_()
    assert "&lt;img src=x" in picture(trace)
    trace.chart("kernels").save(tmp_path / "kernels.png")
    assert (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")
