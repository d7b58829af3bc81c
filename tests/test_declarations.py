"""A declaration is all that commands, pages and recordings need to know of an experiment."""

import ast
import importlib.util
import random
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
from helpers import point, predicted
from page_helpers import charts, labels, visit
from topic_helpers import takeaway

from perfcore import sources
from perfcore.cli.main import main
from perfcore.errors import InputError
from perfcore.experiments import registry, timed_code
from perfcore.experiments.attention import longest_sequence
from perfcore.experiments.sweeps import opening_points
from perfcore.findings import words
from perfcore.hardware import local
from perfcore.measure.point import measure
from perfcore.results import recorded
from perfcore.results.types import optional_params, result_key
from perfcore.ui.frame.tables import result_records

ROOT = Path(__file__).parents[1]
H100 = sources.predicted("h100-sxm")


@pytest.fixture
def negate(monkeypatch):
    """The manual's example, as its two modules and its line in the registry."""
    manual = (ROOT / "docs/development.md").read_text().partition("Adding a built-in experiment")[2]
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    for package, code in zip(("experiments", "workloads"), blocks, strict=True):
        module = ModuleType(f"perfcore.{package}.negate")
        exec(textwrap.dedent(code), module.__dict__)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(registry.EXPERIMENTS, "negate", registry.declared("negate:NEGATE"))
    monkeypatch.setattr(registry, "_hashed", lambda *code: "example")  # it has no file to hash
    return registry.find("negate")


@pytest.fixture
def record():
    spec = importlib.util.spec_from_file_location("record", ROOT / "scripts/record.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_new_experiment_is_predicted_measured_drawn_and_recorded(negate, record, capsys):
    assert not main(["predict", "negate", "elements=1Mi", "--gpu", "h100-sxm", "--json"])
    assert f'"traffic_bytes": {8 * 2**20}' in capsys.readouterr().out

    (result,) = measure(point("negate", local.cpu()), local.cpu(), lambda stage: None)
    assert result.status == "ok" and result.time_s > 0

    app = visit("memory", experiment="negate", source="predicted-h100-sxm")
    assert labels(app)[0] == "**torch**, predicted"
    assert set(charts(app)["Time per call"].x) == {2**20, 2**24, 2**26, 2**28}

    (points,) = record.planned_runs(negate, H100).values()
    assert [each["elements"] for each in points] == [2**26, 2**20, 2**24, 2**28]


@pytest.mark.parametrize("name", [n for n, each in registry.EXPERIMENTS.items() if each.recorded])
def test_a_new_recording_would_hold_all_that_the_shipped_one_does(name, record):
    runs = record.planned_runs(registry.find(name), sources.RecordedSource("h200-sxm"))
    planned = {
        result_key(variant, params, "sustained" if "--sustained" in options else "burst")
        for options, points in runs.items()
        for variant in options[1].split(",")
        for params in points
    }
    assert recorded.load("h200-sxm", name).measurements.keys() - planned == set()


def test_declarations_import_neither_the_analysis_nor_plugins():
    for path in (ROOT / "perfcore/experiments").glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not [m for m in modules if m.startswith(("perfcore.analysis", "perfcore.plugins"))]


def test_attention_states_the_longest_sequence_that_fits():
    fits, _, scores = takeaway(H100, "attention")
    assert (fits.subject, fits.figures["tokens"]) == ("naive", 17_980)
    assert (scores.figures["level"], scores.figures["passes"]) == ("DRAM", 4)
    assert takeaway(H100, "attention", seq=65536)[0] == fits  # also where naive does not fit
    nothing_fits = takeaway(H100, "attention", batch=4096, heads=256, head_dim=256)[0]
    assert 0 < nothing_fits.figures["tokens"] <= nothing_fits.figures["most"] < 256


@pytest.mark.parametrize("given", [{"causal": True}, {"direction": "backward"}, {"batch": 64}])
@pytest.mark.parametrize("variant", ["naive", "flash"])
def test_one_token_more_than_the_longest_sequence_does_not_fit(variant, given):
    given = {"batch": 8} | given
    longest = longest_sequence(predicted("attention", variant, **given).case)
    assert predicted("attention", variant, seq=longest, **given).fits
    assert not predicted("attention", variant, seq=longest + 1, **given).fits


def test_tiling_tells_a_threads_intensity_from_the_rooflines():
    (found,) = takeaway(H100, "tiling")
    assert found.figures["thread_intensity"] == pytest.approx(2, rel=0.01)
    assert found.figures["dram_intensity"] == pytest.approx(2048 / 3)


@pytest.mark.parametrize(("dtype", "cited"), [("fp32", True), ("fp64", False)])
def test_the_fp32_peak_is_not_cited_for_fp64(dtype, cited):
    assert ("ridge" in takeaway(H100, "elementwise", dtype=dtype)[0].figures) == cited


@pytest.mark.parametrize(("tokens", "formats"), [(4096, [["int8", "int4"]]), (1, [])])
def test_integer_weights_that_lose_say_why(tokens, formats):
    found = takeaway(sources.RecordedSource("h200-sxm"), "precision", m=tokens)
    assert [each.figures["formats"] for each in found if each.cause == "widening"] == formats


def random_settings(experiment, chance):
    given = {}
    for param in chance.sample(experiment.params, min(2, len(experiment.params))):
        if param.is_number:
            given[param.name] = min(max(param.low, 2 ** chance.randint(0, 30) + 1), param.high)
        else:
            given[param.name] = chance.choice(param.choices or (True, False))
    return given


@pytest.mark.parametrize("name", [n for n, each in registry.EXPERIMENTS.items() if each.page])
def test_at_random_settings_a_takeaway_has_words_and_a_true_origin(name):
    experiment, chance = registry.find(name), random.Random(name)
    for source in (sources.RecordedSource("h100-sxm"), sources.predicted("t4")) * 3:
        try:
            found = takeaway(source, name, **random_settings(experiment, chance))
        except InputError:  # such as KV heads that do not divide the heads
            continue
        assert not re.search(r"[{}]|\b(nan|inf|None)\b", words(*found))
        assert source.kind == "recorded" or "recorded" not in {each.origin for each in found}


@pytest.mark.parametrize("name", [n for n, each in registry.EXPERIMENTS.items() if each.page])
def test_a_takeaways_times_and_readings_are_the_tables(name):
    source = sources.RecordedSource("h100-sxm")
    rows = source.rows(opening_points(registry.find(name), source.device))
    cells = [cell for record in result_records(rows) for cell in record.values()]
    for found in takeaway(source, name):
        for figure, value in found.figures.items():
            if figure.endswith(("_s", "_cycles", "error")) or found.cause == "peak":
                assert value in cells, figure


def test_the_timed_code_is_found_from_the_workloads_imports():
    def files(name):
        return set(timed_code.reached_from(registry.find(name).timed_files))

    assert files("tiling") >= {
        "workloads/threads.py",
        "workloads/matmul.py",  # its base class
        "workloads/base.py",
        "kernels/_tiling.cu",
        "kernels/_formats.cuh",
        "kernels/_nvrtc.py",
    }
    assert "kernels/_online_softmax.py" in files("decode")
    assert files("copies") == {"workloads/transfers.py", "workloads/base.py"}
    assert "kernels/_formats.cuh" in timed_code.reached_from(["kernels/_hopper.cuh"])  # indirectly


def test_run_files_know_every_parameter_that_a_point_leaves_out():
    device = sources.predicted("h100-sxm").device
    for name, experiment in registry.EXPERIMENTS.items():
        declared = {param.name for param in experiment.params}
        assert declared - experiment.resolve({}, device).keys() == declared & optional_params(name)
