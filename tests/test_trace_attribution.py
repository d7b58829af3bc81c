"""Whose kernels they are: a layer's, forward and backward, and an operator's in a CUDA graph."""

import json

from pytest import approx
from trace_helpers import document, event, kernel, launch, report_of, shapes

from perfcore.cli.main import main
from perfcore.traces.module_tree import OUTSIDE, by_type
from perfcore.traces.work import BORROWED

SIZES = (1024, 2048, 4096)


def frame(name, at, dur):
    return event("python_function", name, at, dur)


def test_a_layer_has_its_inner_layers_and_its_backward_pass():
    node = "autograd::engine::evaluate_function: MmBackward0"
    backward = [
        event("cpu_op", node, 200, 20, **{"Sequence number": 7}),
        *launch("aten::mm", 205, 400, 40),
    ]
    for each in backward[:3]:
        each["tid"] = 2
    layers = report_of(
        [
            frame("nn.Module: Block_0", 0, 100),
            frame("nn.Module: Linear_0", 10, 20),
            frame("nn.Module: Linear_1", 40, 20),
            event("cpu_op", "aten::view", 12, 1, **{"Sequence number": 7}),
            *launch("aten::mm", 15, 300, 10),
            *launch("aten::mm", 45, 310, 20, args={"Sequence number": 7}),
            *launch("aten::add", 70, 330, 5),
            *backward,
            *launch("aten::_fused_adamw_", 250, 440, 25),
        ]
    ).layers
    columns = ("gpu_s", "backward_s", "self_gpu_s")
    assert {row["path"]: [round(1e6 * (row[c] or 0)) for c in columns] for row in layers} == {
        "Block_0": [75, 40, 5],
        "Block_0 / Linear_0": [10, 0, 10],
        "Block_0 / Linear_1": [60, 40, 60],
        OUTSIDE: [25, 0, 25],
    }
    assert by_type(layers) == approx({"Linear": 70e-6, OUTSIDE: 25e-6, "Block": 5e-6})


def test_without_modules_the_users_functions_are_the_layers():
    frames = [frame("train.py(3): mlp", 0, 50), frame("torch/nn/functional.py(9): gelu", 5, 20)]
    work = launch("aten::gelu", 10, 100, 10)
    assert [row["path"] for row in report_of(frames + work).layers] == ["train.py(3): mlp"]
    assert report_of(work).layers == []


def eager(dur=100):
    return [
        each
        for n, size in enumerate(SIZES)
        for each in launch("aten::neg", 10 * n, 50 + dur * n, dur, "neg", shapes([size]))
    ]


def replays():
    events = []
    for at in (2000, 3000):
        events.append(event("cuda_runtime", "cudaGraphLaunch", at, 5, correlation=at * 10**6))
        events += [kernel(at + 10 + 100 * n, 100, "neg", correlation=at * 10**6) for n in range(3)]
    return events


def borrowed(rows):
    return {row["shapes"]: row["calls"] for row in rows if row["assumed"] == BORROWED}


EACH_TWICE = {f"bf16[{size}]": 2 for size in SIZES}


def test_a_graph_takes_its_shapes_from_an_eager_run_of_the_same_kernels():
    report = report_of(eager() + replays())
    assert borrowed(report.roofline.rows) == EACH_TWICE
    assert (report.roofline.covered_share, report.projection.priced_share) == (1, 1)


def test_kernels_of_the_same_names_and_other_times_lend_nothing():
    report = report_of(eager(dur=400) + replays())
    assert borrowed(report.roofline.rows) == {}
    assert report.roofline.covered_share == approx(2 / 3) and "--eager" in report.roofline_note


def test_a_graph_takes_its_shapes_from_its_capture():
    capture = [each for each in eager() if each["cat"] != "kernel"]
    capture.append(event("cuda_runtime", "cudaStreamBeginCapture", -10, 1))
    capture.append(event("cuda_runtime", "cudaStreamEndCapture", 90, 1))
    assert borrowed(report_of(capture + replays()).roofline.rows) == EACH_TWICE


def test_the_eager_run_can_be_another_file(tmp_path, capsys):
    graphed, other = tmp_path / "graphed.json", tmp_path / "eager.json"
    graphed.write_bytes(document(replays()))
    other.write_bytes(document(eager()))
    main(["trace", str(graphed), "--eager", str(other), "--json"])
    assert borrowed(json.loads(capsys.readouterr().out)["roofline"]["rows"]) == EACH_TWICE
