import gc
import os
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import warm_start
from gpu_passes import run_in_two_passes, wait_for_the_first_pass
from pretend_gpu import PretendGpu

from perfcore import sources
from perfcore.hardware import local
from perfcore.processes import child
from perfcore.runner import lock

if not local.gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, on the other tests' core
    gc.set_threshold(50_000)  # on a card, a cycle that lingers may hold gigabytes
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares torch.compile its trial builds

# These start first, so that no process is left with a long one while the other idles.
LONGEST = ("tests/browser", "tests/test_kernel_", "tests/test_proxy", "tests/test_pages")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    return run_in_two_passes(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """`--dist loadfile`, but a folder's files stay together, to share a server and a browser."""
    from xdist.scheduler import LoadFileScheduling

    class ByFileOrFolder(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "/".join(super()._split_scope(nodeid).split("/")[:2])

    return ByFileOrFolder(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every later collection would walk through torch's modules
    wait_for_the_first_pass()


def left_for_the_long_run(items):
    seen = Counter()
    for item in items:
        if item.get_closest_marker("grid") and not (local.gpus() or item.get_closest_marker("gpu")):
            seen[item.function] += 1
            if seen[item.function] % 2 == 0:
                yield item
        elif item.get_closest_marker("long"):
            yield item


def pytest_collection_modifyitems(items):
    if not os.environ.get("PERFCORE_LONG_TESTS"):
        for item in left_for_the_long_run(items):
            item.add_marker(pytest.mark.skip(reason="`make test-long` runs it"))
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))
    for item in items:
        if item.get_closest_marker("gpu") and not local.gpus():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the user's own store out of reach, here and in child processes."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFCORE_HOME", str(folder))
        if not local.gpus() or "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(lock, "_FOLDER", folder)  # or each would wait for the others' compiles
        yield folder
    sources.shut_down()


@pytest.fixture(autouse=True, scope="module")
def nothing_left_on_the_card():
    yield
    if local.gpus():
        sources.shut_down()


def pytest_runtest_protocol(item):
    """Ahead of the test's fixtures, whatever their scope."""
    cold = item.get_closest_marker("cold")
    child.subprocess = subprocess if cold else warm_start.Subprocess()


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
