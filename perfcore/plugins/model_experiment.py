"""A model's steps as the points of an experiment, with the setup as one more parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.steps.operations import Recording, held_bytes, total_bytes
from perfcore.costmodel.steps.timing import kernels_of
from perfcore.errors import InputError
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.modules.setup import SETUP_PARAM, Setup
from perfcore.plugins.outline import REQUIRED, Outline
from perfcore.plugins.snapshot import Snapshot
from perfcore.results.types import Params, Point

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


class ModelExperiment(ABC):
    snapshot: Snapshot
    outlines: Sequence[Outline]
    build: Callable[[], Any] | None = None  # for a model that is in no file
    function: str
    experiment: Experiment  # with the function's own parameters only

    @abstractmethod
    def follow(self, params: Params, setup: Setup) -> Recording: ...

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
            code=(
                "workloads/module.py",
                "modules/step.py",
                "modules/changes.py",
                "modules/attention.py",
            ),
            unsupported=_needs_gpu,
            validate=partial(_require_values, outline.place),
            profile="layers",
        )
        timed = replace(self.experiment, params=(*outline.params, _SETUP))
        self.experiments: dict[str, Experiment] = {timed.name: timed}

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
