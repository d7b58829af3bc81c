"""Whether this machine has what measuring needs, and what to do where it does not."""

import re
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from perfcore import units
from perfcore.errors import PerfcoreError
from perfcore.hardware import driver, local, nvml, toolchain
from perfcore.hardware.device import Device
from perfcore.health.check import Check, sentence
from perfcore.results import store
from perfcore.runner.lock import device_lock
from perfcore.runner.process import Child

_OLDEST = {"torch": (2, 11), "Triton": (3, 6)}
_FULL_BYTES, _LOW_BYTES = 50e6, 1e9
_COMPILE_LIMIT_S = 60
_MOVE_STORE = "PERFCORE_HOME names another folder."


class _BusyError(Exception):
    pass


def _refuse_to_wait() -> None:
    raise _BusyError


def _driver() -> Check:
    name, cuda = "NVIDIA driver", driver.cuda_version()
    if gpus := local.gpus():
        cards = "; ".join(f"{gpu.address} is {gpu.name}, {gpu.uuid}" for gpu in gpus)
        return Check(name, "ok", f"{nvml.driver_version() or 'Found'}, for CUDA {cuda}: {cards}.")
    remedy = "Install NVIDIA's driver, or start the container with `--gpus all`."
    if cuda:
        remedy = "See whether `nvidia-smi` lists a card, and that CUDA_VISIBLE_DEVICES allows it."
    remedy += " Without a GPU, the CPU, the recordings and the predictions still work."
    return Check(name, "fault", f"No GPU: {local.why_no_gpu()}.", remedy)


def _nvml() -> Check:
    silent = nvml.why_unavailable() or next(filter(None, map(nvml.why_silent, local.gpus())), None)
    if silent:
        cost = "Timings work without it, but clocks, power, throttling and errors are unknown."
        return Check("NVML", "warning", sentence(silent), cost)
    return Check("NVML", "ok", f"It knows {units.count(len(local.gpus()), 'visible GPU')} by UUID.")


def _trial(child: Child, name: str, remedy: str, function: str, *arguments: object) -> Check:
    try:
        return Check(name, "ok", sentence(child.call(function, *arguments)))
    except PerfcoreError as error:
        return Check(name, "fault", sentence(str(error)), remedy)


def _library(child: Child, name: str) -> Check:
    oldest = "{}.{}".format(*_OLDEST[name])
    remedy = f"Install it with `pip install '{name.lower()}>={oldest}'`."
    check = _trial(child, name, remedy, f"{name.lower()}_loads")
    version = re.match(r"(\d+)\.(\d+)", check.detail)
    if check.status == "ok" and version and tuple(map(int, version.groups())) < _OLDEST[name]:
        return Check(name, "fault", f"{check.detail} The oldest that works is {oldest}.", remedy)
    return check


def _triton(child: Child) -> Check:
    check = _library(child, "Triton")
    with suppress(metadata.PackageNotFoundError):
        pin = re.search(r"^triton ?==([\d.]*\d)", "\n".join(metadata.requires("torch") or ()), re.M)
        if pin and check.status == "ok" and not check.detail.startswith(pin[1]):
            detail = f"{check.detail} This torch was built for {pin[1]}, so torch.compile may fail."
            return Check(check.name, "warning", detail, f"Run `pip install triton=={pin[1]}`.")
    return check


def _lock(device: Device, held: ExitStack) -> Check:
    """Where the lock is free, it stays in `held`."""
    name = "Device lock"
    try:
        held.enter_context(device_lock(device.uuid, _refuse_to_wait))
    except _BusyError:
        return Check(name, "note", f"Someone is timing on {device.address}; others take turns.")
    except PerfcoreError as error:
        remedy = "/tmp must be writable, and the lock files there readable by every user."
        return Check(name, "fault", sentence(str(error)), remedy)
    return Check(name, "ok", f"The lock for {device.address} is free.")


def _compiler(name: str, tool: toolchain.Tool, who: str, header: str, *flags: str) -> Check:
    if tool.path is None:
        return Check(name, "fault", f"{sentence(tool.lack)} {who} needs one.", f"{tool.remedy}.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(
                [tool.path, *flags, "-", "-shared", "-fPIC", "-o", str(Path(scratch, "trial.so"))],
                input=f"#include <{header}>\nint trial;\n",
                capture_output=True,
                errors="replace",
                timeout=_COMPILE_LIMIT_S,
                check=True,
            )
    except (OSError, subprocess.SubprocessError) as error:
        said = str(getattr(error, "stderr", "") or error).strip().partition("\n")[0]
        detail = f"{tool.path} cannot build a library, which {who} needs: {said}"
        return Check(name, "fault", detail, "Reinstall it: `apt install build-essential`.")
    return Check(name, "ok", f"{tool.path} builds a library, as {who} needs.")


def _headers() -> Check:
    name, header = "Python's headers", toolchain.python_header()
    if header.path is None:
        detail = f"{header.lack}. Triton and torch.compile need them."
        return Check(name, "fault", detail, f"{header.remedy}.")
    return Check(name, "ok", f"Found {header.path}.")


def _store() -> Iterator[Check]:
    """It creates and changes nothing."""
    path = store.default_path().absolute()
    try:
        folder = next(folder for folder in path.parents if folder.exists())
        free_bytes = shutil.disk_usage(folder).free
        status = (
            "fault" if free_bytes < _FULL_BYTES else "warning" if free_bytes < _LOW_BYTES else "ok"
        )
        remedy = None if status == "ok" else f"Free some space. {_MOVE_STORE}"
        yield Check("Free disk", status, f"{units.size(free_bytes)} at {folder}.", remedy)
        tempfile.TemporaryFile(dir=folder).close()
        if path.exists():
            path.open("r+b").close()
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                database.execute("SELECT count(*) FROM sqlite_master")
            if version > store.SCHEMA_VERSION:
                remedy = f"Upgrade perfcore. {_MOVE_STORE}"
                yield Check("Store", "fault", f"A newer version wrote {path}.", remedy)
                return
    except OSError as error:
        yield Check("Store", "fault", f"Cannot write {path}: {error.strerror}.", _MOVE_STORE)
    except sqlite3.Error as error:
        remedy = "If it is damaged, the next run sets it aside and keeps what can be read."
        yield Check("Store", "warning", f"Cannot read {path}: {error}.", remedy)
    else:
        yield Check("Store", "ok", f"{path} can be {'written' if path.exists() else 'created'}.")


def _as_warning(check: Check) -> Check:
    return replace(check, status="warning") if check.status == "fault" else check


def examine(device: Device, *, for_gpu: bool) -> list[Check]:
    """A fault is a lack that makes measurements fail: those on a GPU or, if not, on the CPU."""
    with ExitStack() as stack:
        child = Child("perfcore.runner.trials")
        stack.callback(child.stop)
        checks = [_driver(), _nvml()] if for_gpu else []
        checks.append(torch := _library(child, "torch"))
        with ExitStack() as held:
            lock = _lock(device, held)
            if device.is_gpu and torch.status == "ok":
                cuda = driver.cuda_version()
                remedy = f"Install a torch built for this card and CUDA {cuda} or older."
                free = lock.status == "ok"
                checks.append(
                    _trial(child, "torch on the GPU", remedy, "torch_computes", device, free)
                )
        if for_gpu:
            remedy = "The `cuda` variant needs it. A CUDA build of torch brings it, as does "
            remedy += "`pip install cuda-bindings nvidia-cuda-nvrtc`."
            checks += [_triton(child), _trial(child, "NVRTC", remedy, "nvrtc_compiles", device)]
            checks.append(
                _compiler("C compiler", toolchain.c_compiler(), "Triton", "stdio.h", "-xc")
            )
    who, flags = "torch.compile on a CPU", ("-xc++", "-fopenmp")
    cpp = _compiler("C++ compiler", toolchain.cpp_compiler(), who, "omp.h", *flags)
    return [*checks, _headers(), _as_warning(cpp) if device.is_gpu else cpp, *_store(), lock]
