"""Measuring a model that lives in this process, and so cannot be sent to a worker."""

import copy
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from perfcore.costmodel.steps.operations import Recording
from perfcore.hardware.device import Device
from perfcore.measure import point, profiler
from perfcore.modules.following import follow_model
from perfcore.modules.setup import Setup
from perfcore.modules.step import Model
from perfcore.plugins.model_experiment import ModelExperiment
from perfcore.plugins.outline import Outline
from perfcore.plugins.snapshot import MAIN, Module, Snapshot
from perfcore.results.types import Measurement, Params, Profile


class _LiveModel(ModelExperiment):
    def __init__(self, model: Model) -> None:
        self._model, self.build = model, self._copy
        self.snapshot = Snapshot({MAIN: Module(Path("the model"), "")})
        self._declare([Outline("live", "", (), (), "the model")])

    def _copy(self) -> Model:
        """The workload casts, changes and trains what it is given."""
        inputs = tree_map_only(torch.Tensor, _detached, self._model.inputs)
        return Model(*copy.deepcopy((self._model.module, inputs)), self._model.loss)

    def follow(self, params: Params, setup: Setup) -> Recording:
        return follow_model(lambda: self._model, setup)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def measure_here(
    model: Model, setup: Setup, device: Device, profile: bool = False
) -> tuple[Measurement, Profile | None]:
    """A copy is measured, and the model is left as it is."""
    wanted = _LiveModel(model).point({}, setup)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device.index] if device.is_gpu else []))
        if device.is_gpu:  # a graph cannot be captured on the default stream
            stack.enter_context(torch.cuda.device(device.index))
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        (measurement,) = point.measure(wanted, device, lambda stage: None)
        if not (profile and measurement.ok):
            return measurement, None
        return measurement, profiler.profile(wanted, device, lambda stage: None)[0]
