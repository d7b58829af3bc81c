import os
import sys
from functools import partial

import pytest
from gpu_passes import run_in_two_passes
from pretend_gpu import PretendGpu

from perfcore import sources
from perfcore.hardware import local
from perfcore.runner import lock

if not local.gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares torch.compile its trial builds


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    return run_in_two_passes(config)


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
        if local.gpus() and "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(lock, "_FOLDER", folder)  # or each would wait for the others' compiles
        yield folder
    sources.shut_down()


@pytest.fixture(autouse=True, scope="module")
def nothing_left_on_the_card():
    yield
    if local.gpus():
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


@pytest.fixture(
    params=["pretend", pytest.param("card", marks=[pytest.mark.gpu, pytest.mark.alone])]
)
def source(request, pretend):
    """The live source of a pretend GPU and then, where there is one, of the real card."""
    return sources.live(local.find()) if request.param == "card" else pretend().source
