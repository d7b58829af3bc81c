"""One version of a user's file as ordinary experiments, whose costs a child process counts."""

import hashlib
import pickle
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from perfcore import files
from perfcore.errors import InputError, PerfcoreError
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Case, Experiment
from perfcore.hardware.device import Device
from perfcore.plugins.experiment import as_experiment
from perfcore.plugins.outline import CountedCost, Outline
from perfcore.plugins.snapshot import PluginError, Snapshot
from perfcore.processes import time_limits
from perfcore.processes.child import Child, ChildDiedError

LOADING_LIMIT_S = 60.0
COUNTING_LIMIT_S = 10.0
GRACE_S = 5.0  # for the child to interrupt itself, and name the line
_KEPT_POINTS = 64

_by_folder: "weakref.WeakValueDictionary[Path, Plugin]" = weakref.WeakValueDictionary()


class Plugin:
    """It travels to workers inside its experiments' names, and they find its counts in `folder`.

    So a process that times never runs the user's code on meta tensors, one of which might stay
    behind in a cache.
    """

    def __init__(self, snapshot: Snapshot, folder: Path | None = None) -> None:
        self.snapshot, self.printed = snapshot, ""
        self.outlines: Sequence[Outline] = ()
        self.experiments: dict[str, Experiment] = {}
        self._child = Child("perfcore.plugins.counter")
        self._thread = ThreadPoolExecutor(max_workers=1)  # long-lived, as `Child` needs
        self._idle = threading.Timer(0, self.rest)
        self._running = ""  # the variant that the child is following
        self._fatal: set[tuple[str, str]] = set()
        self._costs = lru_cache(_KEPT_POINTS)(self._shared_costs)
        try:
            self._folder = folder or Path(tempfile.mkdtemp(prefix="perfcore-"))
        except OSError as error:
            raise PluginError(f"cannot make a temporary folder: {error.strerror}") from None
        _by_folder[self._folder] = self
        weakref.finalize(self, self._child.kill)
        if folder is None:
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (type(self), self.snapshot, self._folder, self.outlines)

    @property
    def digest(self) -> str:
        return self.snapshot.digest

    def load(self) -> None:
        outlines, self.printed = self._thread.submit(self._outline).result()
        self._declare(outlines)

    def _declare(self, outlines: Sequence[Outline]) -> None:
        self.outlines = outlines
        for outline in outlines:
            name = PluginName(outline.name, self)
            self.experiments[outline.name] = as_experiment(name, outline, self.cost)

    def cost(self, name: str, case: Case) -> CountedCost:
        costs: dict[str, CountedCost] = self._answer(name, (*case.params.items(),), case.device)
        return costs[case.variant]

    def _answer(self, *question: Any) -> Any:
        if isinstance(answer := self._costs(*question), PluginError):
            raise PluginError(*answer.args)
        return answer

    @property
    def closed(self) -> bool:
        return self._folder not in _by_folder

    def rest(self) -> None:
        """End the child, which may hold a CUDA context. Another starts when one is needed."""
        with suppress(RuntimeError):  # Python is exiting
            self._thread.submit(self._child.stop)

    def close(self) -> None:
        """For a process that is about to end, or to become another program."""
        self._child.kill()
        self._thread.submit(self._child.stop).result()
        self._idle.cancel()
        _by_folder.pop(self._folder, None)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _shared_costs(self, name: str, params: tuple[Any, ...], how: Any) -> Any:
        """`how` is the device that it is counted for, or a model's setup."""
        path = self._folder / hashlib.sha256(ascii((name, params, how)).encode()).hexdigest()
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(path.read_bytes())
        try:
            costs = self._thread.submit(self._count, name, dict(params), how).result()
        except PluginError as error:
            return error
        with suppress(PerfcoreError):  # a worker that finds no file counts for itself
            files.write(path, pickle.dumps(costs))
        return costs

    def _load(self) -> Any:
        return self._ask("outline", LOADING_LIMIT_S)

    def _outline(self) -> Any:
        try:
            return self._load()
        except ChildDiedError as error:
            raise PluginError(f"{self.snapshot.path.name} ended its process: {error}") from None

    def _count(self, name: str, params: dict[str, Any], device: Device, /) -> Any:
        """An extension may crash on tensors without data. It is then taken for one kernel."""
        while True:
            if not self._child.running:
                self._outline()
            self._running, fatal = "", [v for experiment, v in self._fatal if experiment == name]
            try:
                return self._ask("count", COUNTING_LIMIT_S, name, params, device, fatal)
            except ChildDiedError as error:
                if self._running in ("", *fatal):
                    file = self.snapshot.path.name
                    raise PluginError(f"{file}: building inputs for {name}, {error}") from None
                self._fatal.add((name, self._running))

    def _ask(self, function: str, limit_s: float, *arguments: object) -> Any:
        self._idle.cancel()
        self._child.start()
        hung_at_s = time.monotonic() + limit_s + GRACE_S
        try:
            return self._child.call(
                function,
                self.snapshot,
                *arguments,
                limit_s,
                on_stage=lambda variant: setattr(self, "_running", variant),
                why_stop=lambda: "hung" if time.monotonic() > hung_at_s else None,
            )
        except InputError as error:
            raise PluginError(*error.args) from None
        except ChildDiedError:
            if time.monotonic() > hung_at_s:
                raise PluginError(f"{self.snapshot.path.name} hung for {limit_s:g} s") from None
            raise
        finally:
            self._idle = threading.Timer(time_limits.idle_s(), self.rest)
            self._idle.daemon = True
            self._idle.start()


def close_all() -> None:
    for plugin in list(_by_folder.values()):
        plugin.close()


def _arrive(
    kind: type[Plugin], snapshot: Snapshot, folder: Path, outlines: Sequence[Outline]
) -> Plugin:
    if (plugin := _by_folder.get(folder)) is None:
        plugin = kind(snapshot, folder)
        plugin._declare(outlines)
    return plugin
