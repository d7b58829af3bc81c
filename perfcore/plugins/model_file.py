"""A function in a user's file that returns a model, followed by a child process."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.steps.operations import Recording, held_bytes, total_bytes
from perfcore.costmodel.steps.timing import kernels_of
from perfcore.errors import InputError, quoted
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.modules.setup import SETUP_PARAM, Setup
from perfcore.plugins import snapshot
from perfcore.plugins.outline import REQUIRED, Outline
from perfcore.plugins.plugin import LOADING_LIMIT_S, Plugin
from perfcore.plugins.snapshot import PluginError
from perfcore.processes.child import ChildDiedError
from perfcore.results.types import Params, Point

FOLLOWING_LIMIT_S = 180.0

_SETUP = Param(SETUP_PARAM, "Step", Setup().text, "How the step is run", high=1000)
_VARIANTS = (
    Variant("eager", "Launched from Python", "eager", setup_s=3.0),
    Variant("compiled", "Under torch.compile", "eager", compiles=True, setup_s=120.0),
    Variant("graph", "Replayed as a CUDA graph", "graph", setup_s=120.0),
)


def _require_values(where: str, params: Params) -> None:
    if missing := [name for name, value in params.items() if value == REQUIRED]:
        raise InputError(f"{where}: {missing[0]} has no default, so give it as {missing[0]}=VALUE")


def _needs_gpu(case: Case) -> str | None:
    return "CUDA graphs need a GPU" if case.variant == "graph" and not case.device.is_gpu else None


class ModelFile(Plugin):
    """Its steps are measured as the points of an experiment, with the setup as one parameter."""

    function: str
    experiment: Experiment  # with the function's own parameters only

    def follow(self, params: Params, setup: Setup) -> Recording:
        recording: Recording = self._answer(self.function, (*params.items(),), setup)
        return recording

    def point(self, params: Params, setup: Setup) -> Point:
        variant = "compiled" if "compile" in setup.changes else "eager"
        variant = "graph" if "cuda_graphs" in setup.changes else variant
        return Point(self.experiment.name, params | {SETUP_PARAM: setup.text}, (variant,))

    def _declare(self, outlines: Sequence[Outline]) -> None:
        self.outlines, (outline,) = outlines, outlines
        self.function = outline.name
        self.experiment = Experiment(
            name=PluginName(f"module_{outline.name.lower()}", self),
            summary=outline.summary,
            params=outline.params,
            variants=_VARIANTS,
            cost=self._cost,
            formula=lambda case: [],
            code=("workloads/module.py", "modules/step.py", "modules/changes.py"),
            unsupported=_needs_gpu,
            validate=partial(_require_values, outline.place),
            profile="layers",
        )
        timed = replace(self.experiment, params=(*outline.params, _SETUP))
        self.experiments[timed.name] = timed

    def _cost(self, case: Case) -> Cost:
        params = dict(case.params)
        setup = Setup.from_text(params.pop(SETUP_PARAM))
        recording = self.follow(params, setup)
        kernels = [k for each in recording.operations for k in kernels_of(each, case.device)]
        before_bytes = held_bytes(recording)
        peak_bytes = max(total_bytes(recording), default=before_bytes)
        flops = sum(kernel.flops for kernel in kernels)
        return Cost(
            flops, setup.compute_dtype, (*kernels,), before_bytes, peak_bytes - before_bytes
        )

    def _load(self) -> Any:
        return self._ask("model_outline", LOADING_LIMIT_S, self.function)

    def _count(self, name: str, params: dict[str, Any], setup: Any, /) -> Any:
        try:
            return self._ask("follow_step", FOLLOWING_LIMIT_S, name, params, setup)
        except ChildDiedError as error:
            raise PluginError(f"{self.outlines[0].place}: following {name}, {error}") from None


_lock = threading.Lock()
_latest: dict[tuple[str, str], ModelFile] = {}


def open_model(address: str) -> ModelFile:
    """FILE.py:FUNCTION, at the file's latest version."""
    path, _, function = address.rpartition(":")
    if not (path and function.isidentifier()):
        raise InputError(f"name a model as FILE.py:FUNCTION, got {quoted(address)}")
    taken, key = snapshot.take(Path(path)), (os.path.realpath(path), function)
    with _lock:
        if (old := _latest.get(key)) and old.digest == taken.digest and not old.closed:
            return old
        if old:
            old.rest()
        model = ModelFile(taken)
        model.function = function
        try:
            model.load()
        except BaseException:
            model.close()
            raise
        _latest[key] = model
        return model
