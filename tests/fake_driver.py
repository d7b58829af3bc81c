"""Builds fake_driver.c. Run under that driver, it prints what perfcore makes of the cards."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from helpers import finish

from perfcore import sources
from perfcore.hardware import condition, local, modes, nvml, telemetry
from perfcore.processes.child import Child
from perfcore.results.types import Measurement
from perfcore.runner.lock import device_lock


def build(folder):
    """The environment in which a process finds it."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    shutil.copy(library, folder / "libnvidia-ml.so.1")
    search = os.pathsep.join(map(str, source.parents[:2]))
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": search}


def pretend_torch(folder, version, cuda):
    """A torch that says what it was built for, and cannot be imported. Returns a PYTHONPATH."""
    (folder / "torch").mkdir(exist_ok=True)
    (folder / "torch/__init__.py").write_text("raise ImportError('not a real torch')")
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}")
    return os.pathsep.join(map(str, [folder, *Path(__file__).parents[:2]]))


def uuid_at(report, index):
    """Called in a child process, which numbers the cards for itself as a worker does."""
    return local.gpus()[index].uuid


def _is_locked(uuid):
    def refuse():
        raise BlockingIOError

    try:
        with device_lock(uuid, refuse):
            return False
    except BlockingIOError:
        return True


def _measure_every_card():
    """In place of times, the results hold where the worker ran and which locks were held."""
    child, call = Child("fake_driver"), Child.call
    child.start()

    def work(worker, lane, point, device, **options):
        details = {
            "worker": call(child, "uuid_at", device.index),
            "locked": [gpu.uuid for gpu in local.gpus() if _is_locked(gpu.uuid)],
        }
        return [Measurement("ceilings", "copy", point.params, "burst", "ok", details=details)]

    Child.start, Child.call = lambda worker: None, work
    for source in map(sources.live, local.gpus()):
        finish(source.measure("test", source.rows([source.ceilings_point()])))


def _describe(gpu):
    source, state, settings = sources.live(gpu), telemetry.read(gpu), condition.read(gpu)
    return {
        "uuid": gpu.uuid,
        "address": gpu.address,
        "gpu": source.gpu,
        "state": state and asdict(state),
        "condition": settings and asdict(settings),
        "modes": [name for name, on in asdict(modes.read(gpu)).items() if on],
        "silence": nvml.why_silent(gpu),
        "stored": [each.details for each in source.measurements("ceilings").values()],
    }


if __name__ == "__main__":
    if "measure" in sys.argv:
        _measure_every_card()
    unused = local.unused_gpu()
    found = {"default": local.find().address, "unused": unused and unused._asdict()}
    print(json.dumps({"cards": list(map(_describe, local.gpus())), **found}))
