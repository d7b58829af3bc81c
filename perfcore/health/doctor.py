"""Whether this machine has what measuring needs, and what to do where it does not."""

import re
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from perfcore.errors import PerfcoreError
from perfcore.hardware import driver, local, modes, nvml, toolchain, torch_build
from perfcore.hardware.device import Device
from perfcore.health import setting_checks
from perfcore.health.check import Check, answer, sentence
from perfcore.processes.child import Child
from perfcore.results import schema, store
from perfcore.runner.lock import device_lock

_OLDEST = {"torch": (2, 11), "Triton": (3, 6)}
_FULL_BYTES, _LOW_BYTES = 50e6, 1e9
_COMPILE_LIMIT_S = 60
_MOVE_STORE = "PERFCORE_HOME names another folder."


class _BusyError(Exception):
    pass


def _refuse_to_wait() -> None:
    raise _BusyError


def _failed(name: str, cause: str, reason: object, remedy: str, status: str = "fault") -> Check:
    return answer(name, status, cause, "{reason}", remedy, reason=sentence(str(reason)))


def _driver() -> Check:
    name = "NVIDIA driver"
    if (gpus := local.gpus()) and (cuda := driver.cuda_version()):
        return answer(name, "ok", "found").with_detail(
            "{version}, for CUDA {cuda}: {cards}.",
            version=nvml.driver_version() or "Found",
            cuda="{}.{}".format(*cuda),
            cards=[f"{gpu.address} is {gpu.name} ({gpu.uuid})" for gpu in gpus],
        )
    if unused := local.unused_gpu():
        reason = f"this machine's {unused.card} cannot be used: {unused.cause}"
        return _failed(name, unused.kind, reason, f"{unused.remedy}.")
    remedy = "Install NVIDIA's driver, or start the container with `--gpus all`. "
    remedy += "Without a GPU, the CPU, the recordings and the predictions still work."
    return _failed(name, "no_gpu", f"no GPU: {local.why_no_gpu()}", remedy)


def _nvml() -> Check:
    silent = nvml.why_unavailable() or next(filter(None, map(nvml.why_silent, local.gpus())), None)
    if silent:
        cost = "Timings work without it, but clocks, power, throttling and errors are unknown."
        return _failed("NVML", "unavailable", silent, cost, "warning")
    detail = "It knows {gpus:visible GPU} by UUID."
    return answer("NVML", "ok", "found", detail, gpus=len(local.gpus()))


def _trial(child: Child, name: str, remedy: str, function: str, *arguments: object) -> Check:
    try:
        outcome = sentence(child.call(function, *arguments))
    except PerfcoreError as error:
        return _failed(name, "failed", error, remedy)
    return answer(name, "ok", "works", "{outcome}", outcome=outcome)


def _library(child: Child, name: str) -> Check:
    oldest = "{}.{}".format(*_OLDEST[name])
    remedy = f"Install it with `pip install '{name.lower()}>={oldest}'`."
    check = _trial(child, name, remedy, f"{name.lower()}_loads")
    version = re.match(r"(\d+)\.(\d+)", check.text)
    if check.status == "ok" and version and tuple(map(int, version.groups())) < _OLDEST[name]:
        check = replace(check, status="fault", cause="too_old", remedy=remedy)
        return check.with_detail("The oldest that works is {oldest}.", oldest=oldest)
    return check


def _torch_on(child: Child, gpu: Device, lock_is_free: bool) -> Check:
    name = "torch on the GPU"
    if found := local.obstacle(gpu):
        reason = f"the {found.card} cannot be used: {found.cause}"
        return _failed(name, found.kind, reason, f"{found.remedy}.")
    remedy = f"{torch_build.remedy(gpu, driver.cuda_version() or (0, 0))}."
    if modes.read(gpu).one_process_only:
        lock_is_free = False  # a context would lock the workers out, and one of theirs this trial
    return _trial(child, name, remedy, "torch_computes", gpu, lock_is_free)


def _lock(device: Device, held: ExitStack) -> Check:
    """Where the lock is free, it stays in `held`."""
    name = "Device lock"
    try:
        held.enter_context(device_lock(device.uuid, _refuse_to_wait))
    except _BusyError:
        detail = "Someone is timing on {device}; others take turns."
        return answer(name, "note", "busy", detail, device=device.address)
    except PerfcoreError as error:
        remedy = "/tmp must be writable, and the lock files there readable by every user."
        return _failed(name, "unwritable", error, remedy)
    return answer(name, "ok", "free", "The lock for {device} is free.", device=device.address)


def _compiler(name: str, tool: toolchain.Tool, who: str, header: str, *flags: str) -> Check:
    if tool.path is None:
        return _failed(name, "missing", f"{tool.lack}. {who} needs one", f"{tool.remedy}.")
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
        reason = f"{tool.path} cannot build a library, which {who} needs: {said}"
        return _failed(name, "failed", reason, "Reinstall it: `apt install build-essential`.")
    detail = "{path} builds a library, as {who} needs."
    return answer(name, "ok", "works", detail, path=tool.path, who=who)


def _headers() -> Check:
    name, header = "Python's headers", toolchain.python_header()
    if header.path is None:
        reason = f"{header.lack}. Triton and torch.compile need them"
        return _failed(name, "missing", reason, f"{header.remedy}.")
    return answer(name, "ok", "found", "Found {path}.", path=header.path)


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
        yield answer("Free disk", status, "free_space", remedy=remedy).with_detail(
            "{free_bytes} at {folder}.", free_bytes=free_bytes, folder=str(folder)
        )
        tempfile.TemporaryFile(dir=folder).close()
        if path.exists():
            path.open("r+b").close()
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                database.execute("SELECT count(*) FROM sqlite_master")
            if version > schema.VERSION:
                remedy = f"Upgrade perfcore. {_MOVE_STORE}"
                yield _failed("Store", "newer", f"a newer version wrote {path}", remedy)
                return
    except OSError as error:
        yield _failed("Store", "unwritable", f"cannot write {path}: {error.strerror}", _MOVE_STORE)
    except sqlite3.Error as error:
        remedy = "If it is damaged, the next run sets it aside and keeps what can be read."
        yield _failed("Store", "unreadable", f"cannot read {path}: {error}", remedy, "warning")
    else:
        detail = f"{{path}} can be {'written' if path.exists() else 'created'}."
        yield answer("Store", "ok", "writable", detail, path=str(path))


def _as_warning(check: Check) -> Check:
    return replace(check, status="warning") if check.status == "fault" else check


def _settings(gpu: Device | None) -> Iterator[Check]:
    yield setting_checks.dependencies()
    if gpu:
        yield from setting_checks.card_modes(modes.read(gpu))
    yield from setting_checks.variables()
    yield from setting_checks.host_limits()
    yield from setting_checks.proxies()
    yield from setting_checks.network()


def examine(device: Device, *, for_gpu: bool) -> list[Check]:
    """A fault is a lack that makes measurements fail: those on a GPU or, if not, on the CPU."""
    # The CPU stands in for a card that torch cannot use, and that card is what needs explaining.
    gpu = device if device.is_gpu else next(iter(local.gpus()), None) if for_gpu else None
    with Child("perfcore.runner.trials") as child:
        checks = [_driver(), _nvml()] if for_gpu else []
        checks.append(torch := _library(child, "torch"))
        with ExitStack() as held:
            lock = _lock(gpu or device, held)
            if gpu and (torch.status == "ok" or local.obstacle(gpu)):
                checks.append(_torch_on(child, gpu, lock.status == "ok"))
        if for_gpu:
            remedy = "The CUDA C++ variants need it, and a CUDA build of torch that suits the card "
            remedy += "brings it. Or run `pip install cuda-core cuda-bindings nvidia-cuda-nvrtc`."
            checks += [
                _library(child, "Triton"),
                _trial(child, "NVRTC", remedy, "nvrtc_compiles", gpu or device),
            ]
            checks.append(
                _compiler("C compiler", toolchain.c_compiler(), "Triton", "stdio.h", "-xc")
            )
    who, flags = "torch.compile on a CPU", ("-xc++", "-fopenmp")
    cpp = _compiler("C++ compiler", toolchain.cpp_compiler(), who, "omp.h", *flags)
    checks += [_headers(), _as_warning(cpp) if device.is_gpu else cpp, *_store(), lock]
    return [*checks, *_settings(gpu)]
