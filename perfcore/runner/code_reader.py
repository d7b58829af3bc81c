"""Reading variants' code in child processes, which all viewers share, and keeping the results."""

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

_lock = threading.Lock()
_known: dict[tuple[object, ...], "Future[Code]"] = {}


class _Reader:
    """A child, which ends when it has been idle."""

    def __init__(self) -> None:
        # With no card in sight it holds no context, and works the same on every machine.
        self.child = Child("perfcore.measure.code.worker", {"CUDA_VISIBLE_DEVICES": ""})
        self.thread = ThreadPoolExecutor(max_workers=1)  # long-lived, as `Child` needs
        self._idle: threading.Timer | None = None

    def rest(self) -> None:
        """What failed is tried again after this."""
        with _lock:
            for key, future in list(_known.items()):
                if future.done() and (future.cancelled() or future.exception()):
                    del _known[key]
        with suppress(RuntimeError):  # Python is exiting
            self.thread.submit(self.child.stop)

    def read(self, row: Row, seen: list[Kernel], key: tuple[object, ...]) -> Code:
        if self._idle:
            self._idle.cancel()
        request = row.experiment.name, row.case, {kernel.name: kernel.grid for kernel in seen}
        try:
            code: Code = self.child.call("read", *request, None, silence_s=_LIMIT_S)
        except ChildDiedError as error:  # an extension may crash on tensors without data
            if key not in _known:  # it was closed
                raise
            code = self.child.call("read", *request, str(error), silence_s=_LIMIT_S)
        finally:
            self._idle = threading.Timer(time_limits.idle_s(), self.rest)
            self._idle.daemon = True
            self._idle.start()
        return profiled.added_to(code, seen)


# A plugin may hang, or change torch's settings, and neither may reach the built-in experiments.
_BUILT_IN, _PLUGINS = _Reader(), _Reader()


def request(row: Row, *, start: bool = True) -> "Future[Code] | None":
    """Without `start`, only what was asked for before. A request that waits may be cancelled."""
    name, seen = row.experiment.name, profiled.kernels(row.profile)
    key = (str(name), registry.revision(name), row.key[:2], row.case.device, *seen)
    reader = _PLUGINS if isinstance(name, registry.PluginName) else _BUILT_IN
    with _lock:
        future = _known.pop(key, None)
        if future is None or future.cancelled():
            if not start:
                return None
            future = reader.thread.submit(reader.read, row, seen, key)
        _known[key] = future
        for oldest in list(_known)[:-_KEPT]:
            _known.pop(oldest).cancel()
    return future


def result(future: "Future[Code]") -> Code:
    """Waits for it. A failure is one of its notes."""
    try:
        return future.result()
    except PerfcoreError as error:
        return Code(why_no_script=str(error), notes=[f"It could not be read: {error}."])


def _unsupported(row: Row) -> Code:
    """On a CPU, a variant that needs a GPU still has a source."""
    code = Code(why_no_script=row.reason, notes=[f"It does not run: {row.reason}."])
    if row.case.device.is_gpu:
        return code
    card, experiment = catalogue.by_key(catalogue.DEFAULT_GPU), row.experiment
    case, where = row.case._replace(device=card.as_device()), card.label
    if experiment.why_unsupported(case):  # such as a tile for 16-bit types, and the CPU's fp32
        case = case._replace(params=experiment.resolve({}, case.device))
        where += " at the default point"
    if not experiment.why_unsupported(case):
        code.excerpts = read(replace(row, case=case, status="ok", profile=None)).excerpts
    if code.excerpts:
        code.notes += [
            f"This source is what would run on {where}, and `perfcore predict --gpu "
            f"{card.key} --code` also compiles it."
        ]
    return code


def read(row: Row) -> Code:
    if row.status == "unsupported":
        return _unsupported(row)
    future = request(row)
    assert future
    return result(future)


def close() -> None:
    with _lock:
        while _known:
            _known.popitem()[1].cancel()
    for reader in (_BUILT_IN, _PLUGINS):
        reader.child.kill()
        reader.rest()
