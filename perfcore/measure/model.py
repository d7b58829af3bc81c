"""Measuring a model that lives in this process, and so cannot be sent to a worker."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from perfcore.costmodel.steps.operations import Recording
from perfcore.hardware.device import Device
from perfcore.measure import point, profiler
from perfcore.modules.following import follow_model
from perfcore.modules.setup import Setup
from perfcore.plugins.model_experiment import ModelExperiment
from perfcore.plugins.outline import Outline
from perfcore.plugins.snapshot import MAIN, Module, Snapshot
from perfcore.results.types import Measurement, Params, Profile


class _LiveModel(ModelExperiment):
    def __init__(self, build: Callable[[], Any]) -> None:
        self.build, self.snapshot = build, Snapshot({MAIN: Module(Path("the model"), "")})
        self._declare([Outline("live", "", (), (), "the model")])

    def follow(self, params: Params, setup: Setup) -> Recording:
        assert self.build is not None
        return follow_model(self.build, setup)


def measure_here(
    build: Callable[[], Any], setup: Setup, device: Device, profile: bool = False
) -> tuple[Measurement, Profile | None]:
    """`build` returns a module, which may be changed, and its inputs."""
    wanted = _LiveModel(build).point({}, setup)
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
