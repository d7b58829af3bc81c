import os
import sys
from functools import partial

import pytest
from pretend_gpu import PretendGpu

from perfcore import sources
from perfcore.hardware import local

if not local.gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not local.gpus():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the user's own store out of reach, here and in child processes."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFCORE_HOME", str(folder))
        yield folder
    sources.shut_down()


@pytest.fixture(autouse=True)
def seeded():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Makes a PretendGpu, with a store of its own."""
    yield partial(PretendGpu, monkeypatch, tmp_path / "home")
    sources.shut_down()
