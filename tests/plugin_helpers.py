"""Plugins for tests. Their child is this process, which saves importing torch for each."""

import textwrap
from concurrent.futures import Future
from pathlib import Path

import pytest

from perfcore.hardware import local
from perfcore.measure.point import measure
from perfcore.plugins import counter, files, loading, plugin
from perfcore.results.types import Point

EXAMPLE = Path(__file__).parents[1] / "examples" / "swiglu.py"
HEAD = "import perfcore, torch, torch.nn.functional as F\n"  # so a test's code starts on line 2


class InProcess:
    """Both the child and the thread that owns it: only the main thread can be interrupted."""

    running = True

    def __init__(self, *_, **__):
        self.start = self.stop = self.kill = lambda: None

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future

    def call(self, function, *arguments, on_stage, why_stop):
        try:
            return getattr(counter, function)(on_stage, *arguments)
        finally:
            loading.deactivate()


@pytest.fixture
def write(tmp_path):
    def write(code, name="mine.py"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(HEAD + textwrap.dedent(code).lstrip("\n"))
        return path

    yield write
    loading.deactivate()
    files.close()


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(plugin, "Child", InProcess)
    monkeypatch.setattr(plugin, "ThreadPoolExecutor", InProcess)


def loaded(path):
    """The file's first experiment."""
    plugins, faults = files.refresh([path])
    assert not faults
    return next(iter(plugins[0].experiments.values()))


def one(inputs, reference, *variants, options=""):
    """An experiment named mine, from expressions. Its variants are v0, v1 and so on."""
    lines = [
        f"@perfcore.experiment({options})",
        f"def mine(n=64, dtype=torch.bfloat16): return {inputs}",
        f"mine.reference({reference}, name='plain')",
        *(f"mine.variant({each}, name='v{index}')" for index, each in enumerate(variants)),
    ]
    return "\n".join(lines)


def timed(experiment, device=None, **given):
    device = device or local.find("cpu")
    point = Point(experiment.name, experiment.resolve(given, device), experiment.choose_variants())
    return measure(point, device, lambda stage: None)
