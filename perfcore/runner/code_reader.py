"""Reading variants' code in one child process, which all viewers share, and keeping the results."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from perfcore.analysis.code import profiled
from perfcore.analysis.code.listing import Code, Kernel
from perfcore.analysis.rows import Row
from perfcore.errors import PerfcoreError
from perfcore.experiments import registry
from perfcore.hardware import catalogue
from perfcore.processes import time_limits
from perfcore.processes.child import Child, ChildDiedError

_KEPT = 64
_LIMIT_S = 180.0

# With no card in sight it holds no context, and works the same on every machine.
_child = Child("perfcore.measure.code.worker", {"CUDA_VISIBLE_DEVICES": ""})
_thread = ThreadPoolExecutor(max_workers=1)  # long-lived, as `Child` needs
_lock = threading.Lock()
_known: dict[tuple[object, ...], "Future[Code]"] = {}
_idle: list[threading.Timer] = []


def _rest() -> None:
    with suppress(RuntimeError):  # Python is exiting
        _thread.submit(_child.stop)


def _read(row: Row, seen: list[Kernel], key: tuple[object, ...]) -> Code:
    while _idle:
        _idle.pop().cancel()
    request = row.experiment.name, row.case, {kernel.name: kernel.grid for kernel in seen}
    try:
        code: Code = _child.call("read", *request, None, silence_s=_LIMIT_S)
    except ChildDiedError as error:  # an extension may crash on tensors without data
        if key not in _known:  # it was closed
            raise
        code = _child.call("read", *request, str(error), silence_s=_LIMIT_S)
    finally:
        _idle.append(threading.Timer(time_limits.idle_s(), _rest))
        _idle[-1].daemon = True
        _idle[-1].start()
    return profiled.added_to(code, seen)


def request(row: Row, *, start: bool = True) -> "Future[Code] | None":
    """Without `start`, only what was asked for before. A request that waits may be cancelled."""
    name, device = row.experiment.name, row.case.device
    key = (str(name), registry.revision(name), row.key[:2], device, row.profile is not None)
    with _lock:
        future = _known.pop(key, None)
        if future is None or future.cancelled():
            if not start:
                return None
            future = _thread.submit(_read, row, profiled.kernels(row.profile), key)
        _known[key] = future
        for oldest in list(_known)[:-_KEPT]:
            _known.pop(oldest).cancel()
    return future


def forget(future: "Future[Code]") -> None:
    with _lock:
        for key in [key for key, known in _known.items() if known is future]:
            del _known[key]


def _unsupported(row: Row) -> Code:
    """On a CPU, a variant that needs a GPU still has a source."""
    code = Code(why_no_script=row.reason, notes=[f"It does not run: {row.reason}."])
    card = catalogue.by_key(catalogue.DEFAULT_GPU)
    case = row.case._replace(device=card.as_device())
    if not (row.case.device.is_gpu or row.experiment.why_unsupported(case)):
        code.excerpts = read(replace(row, case=case, status="ok", profile=None)).excerpts
        code.notes += [
            f"This source is what would run on {card.label}, and `perfcore predict --gpu "
            f"{card.key} --code` also compiles it."
        ]
    return code


def read(row: Row) -> Code:
    """Waits for it. A failure is one of its notes."""
    if row.status == "unsupported":
        return _unsupported(row)
    future = request(row)
    assert future
    try:
        return future.result()
    except PerfcoreError as error:
        forget(future)
        return Code(why_no_script=str(error), notes=[f"It could not be read: {error}."])


def close() -> None:
    with _lock:
        while _known:
            _known.popitem()[1].cancel()
    _child.kill()
    _rest()
